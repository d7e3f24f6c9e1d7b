"""Which dtype, device and layout the average of a given weight has."""

import torch
from torch import Tensor, nn

from pyutils._core.checks import check_choice
from pyutils._core.layout import check_strided
from pyutils._core.sharding import is_sharded
from pyutils.ops.ema import AVERAGE_DTYPES


class AverageFormat:
    """An average is laid out and sharded like its weight. ``None`` follows the weight, too."""

    def __init__(self, dtype: torch.dtype | None, device: torch.device | str | None) -> None:
        check_choice("dtype", dtype, (None, *AVERAGE_DTYPES))
        self.dtype = dtype
        self.device = None if device is None else _resolve_device(device)

    # An average made during an evaluation must still be writable afterwards.
    @torch.inference_mode(False)
    def new_average(self, weight: Tensor, name: str) -> Tensor:
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name!r} is not initialised yet: run the lazy module once first")
        check_strided(repr(name), weight)
        return weight.detach().to(self._device_for(weight), self._dtype_for(weight), copy=True)

    def fits(self, average: Tensor, weight: Tensor) -> bool:
        if (average.dtype, average.device) != (self._dtype_for(weight), self._device_for(weight)):
            return False
        if average.requires_grad or is_sharded(average) != is_sharded(weight):
            return False
        if average.stride() == weight.stride():
            return True
        return average.stride() == torch.empty_like(weight, device="meta").stride()

    def _device_for(self, weight: Tensor) -> torch.device:
        return self.device if self.device and not weight.is_meta else weight.device

    def _dtype_for(self, weight: Tensor) -> torch.dtype:
        if not (weight.is_floating_point() or weight.is_complex()):
            return weight.dtype
        is_double = weight.dtype in (torch.float64, torch.complex128)
        real = self.dtype or (torch.float64 if is_double else torch.float32)
        if weight.is_complex():
            return torch.complex128 if real == torch.float64 else torch.complex64
        return real


def _resolve_device(device: torch.device | str) -> torch.device:
    """The device with its index filled in, as tensors report it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from None
