"""From tensors to numpy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pyutils._core.sharding import is_dtensor

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def as_numpy(obj: Any) -> Any:
    """Convert every leaf of nested sequences and mappings to an array.

    Args:
        obj: Tensors or other values. Strings and bytes are leaves, and a DTensor raises.

    Returns:
        Arrays, in lists and dicts. A CPU tensor shares memory with its array, and floats that
        NumPy lacks, such as bfloat16, become float32.

    Example:
        >>> pyutils.as_numpy({"logits": torch.ones(2, dtype=torch.bfloat16)})
        {'logits': array([1., 1.], dtype=float32)}
    """
    if isinstance(obj, torch.Tensor):
        if type(obj) is not torch.Tensor and is_dtensor(obj):
            raise TypeError("as_numpy cannot join a DTensor: call its full_tensor() on every rank")
        tensor = obj.detach().to_dense()
        if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
            tensor = tensor.float()
        elif tensor.dtype == torch.complex32:
            tensor = tensor.to(torch.complex64)
        return tensor.numpy(force=True)
    if isinstance(obj, Mapping):
        return {key: as_numpy(value) for key, value in obj.items()}
    if isinstance(obj, Sequence) and not isinstance(obj, (str, bytes, bytearray)):
        return [as_numpy(item) for item in obj]
    return np.array(obj)
