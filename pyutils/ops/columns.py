"""The direct path for collation: bindings that read the samples of one field where they lie.

Call these only where ``native.choose_path`` gives DIRECT. The readers return None for what they do
not support, which the caller then converts.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyutils.ops import native

if TYPE_CHECKING:
    from pyutils._C import Column as Column
    from pyutils._C import _Layout


def try_join(
    samples: object, layout: "_Layout", fills: Mapping[torch.dtype, bytes | None]
) -> Tensor | None:
    """Read, allocate and write in one call, for CPU samples that need no gradient."""
    return native._C.try_join(samples, layout, fills)


def read(samples: object, layout: "_Layout") -> "Column | None":
    column = native._C.read_column(samples, layout)
    if column is None or native.choose_path(column.device) != native.DIRECT:
        return None
    return column


def split_dicts(samples: object) -> dict[Hashable, Sequence[Any]] | None:
    return native._C.try_split_dicts(samples)


def map_pages(storage: torch.UntypedStorage) -> None:
    """Map fresh shared memory at once, which is faster than a fault for each page."""
    native._C.map_pages(storage.data_ptr(), storage.nbytes())
