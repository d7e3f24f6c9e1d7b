"""The multi-tensor moving average."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.checks import check_number
from pyutils._core.layout import check_strided, overlaps_itself
from pyutils._core.sharding import local_shards
from pyutils.ops import native

AVERAGE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_KERNEL_DTYPES = {
    *AVERAGE_DTYPES,
    *(torch.complex128, torch.complex64, torch.complex32),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


def ema_update_(
    averages: Iterable[Tensor], tensors: Iterable[Tensor], decay: float | Tensor
) -> None:
    """Move each average towards its tensor: ``average += (1 - decay) * (tensor - average)``.

    The pairs may mix dtypes, devices and memory layouts. Integer and bool pairs are copied, and
    a pair that is listed twice is updated once. Autograd records nothing.
    """
    if isinstance(averages, Tensor) or isinstance(tensors, Tensor):
        raise TypeError("averages and tensors must be lists of tensors, not single tensors")
    averages, tensors = tuple(averages), tuple(tensors)
    decay = check_decay(decay)
    if try_update(averages, tensors, decay):
        return
    if len(averages) != len(tensors):
        raise ValueError(f"got {len(averages)} averages for {len(tensors)} tensors")
    for index, (average, tensor) in enumerate(zip(averages, tensors, strict=True)):
        check_pair(average, tensor, f"pair {index}")
    update_checked(averages, tensors, decay)


def check_decay(decay: float | Tensor) -> float | Tensor:
    """Return a float, or the tensor itself if reading it would stall a device or a trace."""
    if isinstance(decay, Tensor):
        if decay.dim() != 0 or not decay.is_floating_point():
            shape = tuple(decay.shape)
            raise ValueError(f"a tensor decay must be a 0-d float, got {decay.dtype} {shape}")
        if not (decay.is_cpu and torch_compat.is_eager()):
            return decay.detach()
        decay = decay.item()
    return check_number("decay", decay, 0, 1)


def check_pair(average: Tensor, tensor: Tensor, name: str) -> None:
    check_strided(name, average)
    check_strided(name, tensor)
    if average.shape != tensor.shape:
        shapes = f"{tuple(average.shape)} and {tuple(tensor.shape)}"
        raise ValueError(f"{name}: the average and the tensor have shapes {shapes}")
    if _kind(average.dtype) != _kind(tensor.dtype):
        raise TypeError(f"{name}: a {average.dtype} average cannot follow a {tensor.dtype} tensor")
    if tensor.is_meta and not average.is_meta:
        raise ValueError(f"{name}: the tensor is on the meta device, and has no values")
    if overlaps_itself(average):
        raise ValueError(f"{name}: elements of the average share memory, as after expand()")


def _kind(dtype: torch.dtype) -> object:
    return float if dtype.is_floating_point else complex if dtype.is_complex else dtype


def try_update(
    averages: tuple[Tensor, ...],
    tensors: tuple[Tensor, ...],
    decay: float | Tensor,
    *,
    copy_last: int = 0,
    enforce_dtype: bool = False,
    dtype: torch.dtype | None = None,
) -> bool:
    """Take the short road, or change nothing and return False.

    The last ``copy_last`` pairs are copied. With ``enforce_dtype``, every average must have the
    dtype that ``EMA(dtype=dtype)`` would give it.
    """
    if not (torch_compat.is_eager() and averages and isinstance(decay, float)):
        return False
    first = averages[0]
    if type(first) not in torch_compat.ORDINARY_TYPES or not native.supports(first.device):
        return False
    fixed = getattr(native._C.DType, str(dtype).removeprefix("torch.")) if dtype else None
    device = first.get_device()
    return native._C.try_ema_update(
        averages, tensors, decay, copy_last, device, enforce_dtype, fixed
    )


@torch.no_grad()
def update_checked(
    averages: Sequence[Tensor], tensors: Sequence[Tensor], decay: float | Tensor
) -> None:
    """Update any pairs that have passed ``check_pair``."""
    pairs = [local_shards(*pair) for pair in zip(averages, tensors, strict=True)]
    if not try_update(tuple(a for a, _ in pairs), tuple(t for _, t in pairs), decay):
        _update_by_device(_without_repeats(pairs), decay)


def _without_repeats(pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    # A state dict lists a tied weight under each of its names, as separate tensor objects.
    by_address = torch_compat.is_eager()

    def identity(tensor: Tensor) -> object:
        if by_address and type(tensor) in torch_compat.ORDINARY_TYPES and tensor.data_ptr():
            return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
        return id(tensor)

    unique: dict[object, tuple[Tensor, Tensor]] = {}
    for index, (average, tensor) in enumerate(pairs):
        _, first_tensor = unique.setdefault(identity(average), (average, tensor))
        if identity(first_tensor) != identity(tensor):
            raise ValueError(f"pair {index}: its average already follows another tensor")
    return list(unique.values())


def _update_by_device(pairs: list[tuple[Tensor, Tensor]], decay: float | Tensor) -> None:
    together: dict[tuple[torch.device, bool], list[tuple[Tensor, Tensor]]] = {}
    apart = []
    for average, tensor in pairs:
        if tensor.device == average.device:
            key = (average.device, _kernel_takes(average, tensor))
            together.setdefault(key, []).append((average, tensor))
        else:
            apart.append((average, tensor))
    for (_, use_kernel), group in together.items():
        _update_group([a for a, _ in group], [t for _, t in group], decay, use_kernel)
    # One at a time, so that an offloaded average never needs room for a second model.
    for average, tensor in apart:
        moved = tensor.to(average.device)
        _update_group([average], [moved], decay, _kernel_takes(average, moved))


def _kernel_takes(average: Tensor, tensor: Tensor) -> bool:
    if torch_compat.transform_is_active():
        return False
    for value in (average, tensor):
        if type(value) not in torch_compat.ORDINARY_TYPES or value.dtype not in _KERNEL_DTYPES:
            return False
        if not torch.compiler.is_compiling() and (value.is_conj() or value.is_neg()):
            return False
    return native.supports(average.device)


def _update_group(
    averages: list[Tensor], tensors: list[Tensor], decay: float | Tensor, use_kernel: bool
) -> None:
    device_decay = None
    if use_kernel and torch.compiler.is_compiling() and not isinstance(decay, Tensor):
        # An op's float argument is compiled in, so each new decay would compile again.
        decay = torch.ones((), dtype=torch.float64, device=averages[0].device).mul(decay)
    if isinstance(decay, Tensor):
        device_decay = decay.to(averages[0].device, torch.float64 if use_kernel else decay.dtype)
        decay = 0.0
    if use_kernel:
        torch.ops.pyutils.ema_update_.default(averages, tensors, decay, device_decay)
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(averages)
    else:
        _plain_update(averages, tensors, decay, device_decay)


def _plain_update(
    averages: list[Tensor], tensors: list[Tensor], decay: float, device_decay: Tensor | None
) -> None:
    weight = 1 - (decay if device_decay is None else device_decay)
    for average, tensor in zip(averages, tensors, strict=True):
        if average.is_complex():
            old, new = (torch.view_as_real(value.resolve_conj()) for value in (average, tensor))
            average.copy_(torch.view_as_complex(_plain_step(old, new, weight)))
        elif average.is_floating_point():
            average.copy_(_plain_step(average, tensor, weight))
        else:
            average.copy_(tensor)


def _plain_step(average: Tensor, tensor: Tensor, weight: float | Tensor) -> Tensor:
    dtype = torch.float64 if torch.float64 in (average.dtype, tensor.dtype) else torch.float32
    old, new = average.to(dtype), tensor.to(dtype)
    # The equality keeps infinities, whose difference is NaN, and makes a weight of 1 an exact copy.
    return torch.where((old == new) | (weight == 1), new, (new - old).mul_(weight).add_(old))


native.library.define(
    "ema_update_(Tensor(a!)[] averages, Tensor[] tensors, float decay, Tensor? device_decay) -> ()"
)
native.library.impl("ema_update_", _plain_update, "CompositeExplicitAutograd")
torch.library.register_fake("pyutils::ema_update_", lambda *arguments: None, lib=native.library)
