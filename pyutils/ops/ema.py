"""The multi-tensor moving average."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.checks import check_number
from pyutils._core.layout import check_strided, overlaps_itself
from pyutils._core.sharding import is_dtensor, local_shards, shardings
from pyutils.ops import native

Tensors = tuple[Tensor, ...]
# Each pair picks its decay from these by index. They are a vector if the host must not read them.
Decays = tuple[float, ...] | Tensor

MAX_DECAYS = 16
AVERAGE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_KERNEL_DTYPES = {
    *AVERAGE_DTYPES,
    *(torch.complex128, torch.complex64, torch.complex32),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}
# Tensors cross between devices in batches, so that there is never a second copy of a model.
_BATCH_BYTES = 64 << 20


class _Pair(NamedTuple):
    average: Tensor
    tensor: Tensor
    decay_index: int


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
    if len(averages) != len(tensors):
        raise ValueError(f"got {len(averages)} averages for {len(tensors)} tensors")
    decay = check_decay(decay)
    decays = decay.reshape(1) if isinstance(decay, Tensor) else (decay,)
    if _try_direct(averages, tensors, decays) or _try_shards(averages, tensors, decays):
        return
    for index, (average, tensor) in enumerate(zip(averages, tensors, strict=True)):
        check_pair(average, tensor, f"pair {index}")
    update_checked(averages, tensors, decays, [0] * len(averages))


def check_decay(decay: float | Tensor) -> float | Tensor:
    """Return a float, or the tensor itself if reading it would stall a device or a trace."""
    if isinstance(decay, Tensor):
        if decay.dim() != 0 or not decay.is_floating_point():
            shape = tuple(decay.shape)
            raise ValueError(f"a tensor decay must be a 0-d float, got {decay.dtype} {shape}")
        if not is_free_to_read(decay):
            return decay.detach()
        decay = decay.item()
    return check_number("decay", decay, 0, 1)


def is_free_to_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and torch_compat.is_eager()


def check_tensor(tensor: Tensor, name: str) -> None:
    check_strided(name, tensor)
    if hasattr(tensor, "ds_id") and tensor.numel() == 0:
        raise ValueError(
            f"{name}: DeepSpeed ZeRO-3 has emptied this parameter, so it cannot be averaged. "
            "Use ZeRO stage 1 or 2, or FSDP2"
        )


def check_pair(average: Tensor, tensor: Tensor, name: str) -> None:
    check_tensor(average, name)
    check_tensor(tensor, name)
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


def update_checked(
    averages: Tensors, tensors: Tensors, decays: Decays, decay_indices: Sequence[int]
) -> None:
    """Update any pairs that have passed ``check_pair``."""
    _update_by_device(_without_repeats(_local_pairs(averages, tensors, decay_indices)), decays)


class UpdatePlan:
    """Lets pairs that have passed ``check_pair`` skip it, until something about them changes.

    It holds no tensor, so it serves any that have the same dtypes, devices, layouts and sharding.
    """

    def __init__(self, averages: Tensors, tensors: Tensors, decay_indices: Sequence[int]) -> None:
        self._decay_indices = bytes(decay_indices)
        self._specs: list[object] | None = None
        self._digest: int | None = None
        if not _binding_may_read(torch_compat.dtensor_locals(averages[:1])):
            return
        if any(map(is_dtensor, averages)):
            self._specs = torch_compat.dtensor_specs(averages + tensors)
            if all(spec is None for spec in self._specs):  # This torch hides them elsewhere.
                return
            averages, tensors = map(torch_compat.dtensor_locals, (averages, tensors))
        pairs = list(map(_Pair, averages, tensors, decay_indices))
        if len(_without_repeats(pairs)) == len(pairs):
            self._digest = native._C.ema_digest(averages, tensors)

    def try_update(self, averages: Tensors, tensors: Tensors, decays: Decays) -> bool:
        """Update every average, or change nothing and return False."""
        if self._digest is None:
            return False
        if self._specs is not None:
            if torch_compat.dtensor_specs(averages + tensors) != self._specs:
                return False
            averages, tensors = map(torch_compat.dtensor_locals, (averages, tensors))
        if _try_direct(averages, tensors, decays, self._decay_indices, self._digest):
            return True
        # The pairs may be on several devices, or non-contiguous.
        if _binding_may_read(averages) and native._C.ema_digest(averages, tensors) == self._digest:
            _update_by_device(list(map(_Pair, averages, tensors, self._decay_indices)), decays)
            return True
        return False


def _binding_may_read(averages: Tensors) -> bool:
    if not averages or not isinstance(first := averages[0], Tensor):
        return False
    # To the binding, parameters that ZeRO-3 has emptied would look like nothing to do.
    return native.choose_path(first.device, first) == native.DIRECT and not hasattr(first, "ds_id")


def _try_direct(
    averages: Tensors,
    tensors: Tensors,
    decays: Decays,
    decay_indices: bytes = b"",
    digest: int | None = None,
) -> bool:
    """Update dense pairs on one device in one call, or change nothing and return False."""
    if not _binding_may_read(averages):
        return False
    if isinstance(decays, Tensor):
        decays = decays.to(averages[0].device, torch.float64)
    device = averages[0].get_device()
    return native._C.try_ema_update(averages, tensors, decays, decay_indices, device, digest)


def _try_shards(averages: Tensors, tensors: Tensors, decays: Decays) -> bool:
    if not (torch_compat.is_eager() and any(map(is_dtensor, averages))):
        return False
    shards = torch_compat.dtensor_locals(averages), torch_compat.dtensor_locals(tensors)
    return shardings(averages) == shardings(tensors) and _try_direct(*shards, decays)


def _local_pairs(averages: Tensors, tensors: Tensors, decay_indices: Sequence[int]) -> list[_Pair]:
    triples = zip(averages, tensors, decay_indices, strict=True)
    return [_Pair(*local_shards(average, tensor), index) for average, tensor, index in triples]


def _without_repeats(pairs: list[_Pair]) -> list[_Pair]:
    # A state dict lists a tied weight under each of its names, as separate tensor objects.
    by_address = torch_compat.is_eager()
    numbers: dict[object, int] = {}

    def identity(tensor: Tensor) -> int:
        key: object = tensor  # not its `id()`, which would tie a compiled graph to this object
        if by_address and type(tensor) in torch_compat.ORDINARY_TYPES and tensor.data_ptr():
            key = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
        return numbers.setdefault(key, len(numbers))

    unique: dict[int, _Pair] = {}
    for index, pair in enumerate(pairs):
        first = unique.setdefault(identity(pair.average), pair)
        if first is not pair and identity(first.tensor) != identity(pair.tensor):
            raise ValueError(f"pair {index}: its average already follows another tensor")
    return list(unique.values())


@torch.no_grad()
def _update_by_device(pairs: list[_Pair], decays: Decays) -> None:
    groups: dict[tuple[torch.device, torch.device], list[_Pair]] = {}
    for pair in pairs:
        groups.setdefault((pair.average.device, pair.tensor.device), []).append(pair)
    for (device, source), group in groups.items():
        for batch in [group] if device == source else _fetch(group, source, device):
            _update_on_device(batch, decays)


def _fetch(pairs: list[_Pair], source: torch.device, device: torch.device) -> Iterator[list[_Pair]]:
    """Yield the pairs in batches, with their tensors copied to ``device``."""
    # Such copies land in pinned memory, and one wait serves a whole batch.
    overlap = (source.type, device.type) == ("cuda", "cpu") and torch_compat.is_eager()
    batch, size = [], 0
    for number, (average, tensor, decay_index) in enumerate(pairs, 1):
        batch.append(_Pair(average, tensor.to(device, non_blocking=overlap), decay_index))
        size += tensor.numel() * tensor.element_size()
        if size >= _BATCH_BYTES or number == len(pairs):
            if overlap:
                torch.cuda.current_stream(source).synchronize()
            yield batch
            batch, size = [], 0


def _update_on_device(pairs: list[_Pair], decays: Decays) -> None:
    if torch_compat.is_eager():
        averages, tensors, decay_indices = zip(*pairs, strict=True)
        if _try_direct(averages, tensors, decays, bytes(decay_indices)):
            return
    groups: dict[tuple[int, bool], list[_Pair]] = {}
    for pair in pairs:
        groups.setdefault((pair.decay_index, _op_takes(pair)), []).append(pair)
    for (decay_index, use_op), group in groups.items():
        update = _update_by_op if use_op else _update_by_torch
        update([p.average for p in group], [p.tensor for p in group], decays[decay_index])


def _op_takes(pair: _Pair) -> bool:
    if native.choose_path(pair.average.device, pair.average, pair.tensor) == native.FALLBACK:
        return False
    for value in (pair.average, pair.tensor):
        if value.dtype not in _KERNEL_DTYPES:
            return False
        if not torch.compiler.is_compiling() and (value.is_conj() or value.is_neg()):
            return False
    return True


def _update_by_op(averages: list[Tensor], tensors: list[Tensor], decay: float | Tensor) -> None:
    op, device = torch.ops.pyutils.ema_update_.default, averages[0].device
    if isinstance(decay, Tensor):
        op(averages, tensors, 0.0, decay.to(device, torch.float64))
    elif torch.compiler.is_compiling():
        # An op's float argument is compiled in, so each new decay would compile again.
        op(averages, tensors, 0.0, torch.ones((), dtype=torch.float64, device=device).mul(decay))
    else:
        op(averages, tensors, decay, None)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(averages)


def _update_by_torch(averages: list[Tensor], tensors: list[Tensor], decay: float | Tensor) -> None:
    if isinstance(decay, Tensor):
        _plain_update(averages, tensors, 0.0, decay.to(averages[0].device))
    else:
        _plain_update(averages, tensors, decay, None)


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
