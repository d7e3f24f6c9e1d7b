"""Which dtype, device and layout the average of a given weight has."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pyutils._core.checks import check_choice
from pyutils._core.sharding import local_shards, sharded_alike
from pyutils.ema._update import check_pair, check_tensor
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
        check_tensor(weight, repr(name))
        return weight.detach().to(self._device_for(weight), self._dtype_for(weight), copy=True)

    def fit(self, average: Tensor, weight: Tensor, name: str) -> Tensor:
        """Return ``average``, or a copy in the format that ``weight`` now calls for."""
        if isinstance(average, Tensor) and average.is_meta and not weight.is_meta:
            return self.new_average(weight, name)
        check_pair(average, weight, repr(name))
        if self._fits(average, weight):
            return average
        moved = self.new_average(weight, name)
        overwrite(({name: moved}, {name: average}))
        return moved

    def _fits(self, average: Tensor, weight: Tensor) -> bool:
        if (average.dtype, average.device) != (self._dtype_for(weight), self._device_for(weight)):
            return False
        if average.requires_grad or not sharded_alike(average, weight):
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


@torch.no_grad()
def overwrite(*copies: tuple[Mapping[str, Tensor], Mapping[str, Tensor]]) -> None:
    """For each ``(destinations, sources)``, copy by name. A refused pair changes nothing."""
    pairs = [(name, to[name], sources[name]) for to, sources in copies for name in to]
    for name, destination, source in pairs:
        check_pair(destination, source, repr(name))
    for _, destination, source in pairs:
        destination, source = local_shards(destination, source)
        # Through `data`, so that a graph built before `apply` can run backward after `restore`.
        destination.data.copy_(source.to(destination.device))
    # Autocast would go on using its casts of the old values.
    torch.clear_autocast_cache()


def _resolve_device(device: torch.device | str) -> torch.device:
    """The device with its index filled in, as tensors report it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from None
