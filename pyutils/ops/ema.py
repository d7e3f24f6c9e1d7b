"""The multi-tensor moving average."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyutils._core import torch_compat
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


_FORMAT = operator.attrgetter("__class__", "shape", "dtype", "device")


class _Group(NamedTuple):
    """What the pairs of one call to ``update`` have in common."""

    update: Callable[[list[Tensor], list[Tensor], Any], None]
    decay_index: int
    devices: tuple[torch.device, torch.device]
    dtypes: tuple[torch.dtype, torch.dtype]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()


class UpdatePlan:
    """Updates checked pairs again, with no checks, until their formats or sharding change.

    It holds no tensor.
    """

    def __init__(
        self, averages: Tensors, tensors: Tensors, decay_indices: Sequence[int], path: str
    ) -> None:
        self.dtypes = {average.dtype for average in averages}
        self._decay_indices, self._path, self._device = (
            bytes(decay_indices),
            path,
            averages[0].device,
        )
        pairs = averages + tensors
        self._specs = torch_compat.dtensor_specs(pairs) if any(map(is_dtensor, pairs)) else None
        averages, tensors = map(torch_compat.dtensor_locals, (averages, tensors))
        self._digest = native._C.ema_digest(averages, tensors) if path == native.DIRECT else None
        self._fingerprint = _fingerprint(averages + tensors)
        self._groups = _group(averages, tensors, decay_indices, path)

    def try_update(self, averages: Tensors, tensors: Tensors, decays: Decays) -> bool:
        """Update every average, or change nothing and return False."""
        if native.choose_path(self._device, op="ema") != self._path:
            return False
        if self._specs is not None:
            if torch_compat.dtensor_specs(averages + tensors) != self._specs:
                return False
            averages, tensors = map(torch_compat.dtensor_locals, (averages, tensors))
        digest = self._digest
        if digest is not None and _try_direct(
            averages, tensors, decays, self._decay_indices, digest
        ):
            return True
        # Pairs that are repeated, non-contiguous or on several devices, and the fallback.
        found = torch_compat.is_eager() and _fingerprint(averages + tensors)
        if not found or found != self._fingerprint:
            return False
        _run(self._groups, averages, tensors, decays)
        return True


def update_checked(
    averages: Tensors, tensors: Tensors, decays: Decays, decay_indices: Sequence[int]
) -> UpdatePlan | None:
    """Update pairs that have passed their checks, and return a plan for next time, if one helps."""
    if not averages:
        return None
    path = native.choose_path(averages[0].device, op="ema")
    if torch_compat.is_eager() and not is_capturing() and shardings(averages) == shardings(tensors):
        plan = UpdatePlan(averages, tensors, decay_indices, path)
        if plan.try_update(averages, tensors, decays):
            return plan
    averages, tensors = zip(*map(local_shards, averages, tensors), strict=True)
    _run(_group(averages, tensors, decay_indices, path), averages, tensors, decays)
    return None


def _fingerprint(tensors: Tensors) -> list[list[object]] | None:
    try:
        return [list(map(read, tensors)) for read in (_FORMAT, Tensor.stride, Tensor.data_ptr)]
    except (AttributeError, RuntimeError):  # not a tensor, or not a dense one
        return None


def _group(
    averages: Tensors, tensors: Tensors, decay_indices: Sequence[int], path: str
) -> dict[_Group, list[int]]:
    """The positions of the pairs that go together. ``path`` is that of the first pair's device."""
    paths = {averages[0].device: path}
    may_read = torch_compat.is_eager() and not is_capturing()
    groups: dict[_Group, list[int]] = {}
    for index in _without_repeats(averages, tensors):
        average, tensor = averages[index], tensors[index]
        if (device := average.device) not in paths:
            paths[device] = native.choose_path(device, op="ema")
        if paths[device] != native.FALLBACK and _kernel_takes(average) and _kernel_takes(tensor):
            update = _by_binding if paths[device] == native.DIRECT else _by_op
        else:
            update = _by_lerp if may_read and _lerp_takes(average, tensor) else _by_formula
        formats = (device, tensor.device), (average.dtype, tensor.dtype)
        groups.setdefault(_Group(update, decay_indices[index], *formats), []).append(index)
    return groups


def _without_repeats(averages: Tensors, tensors: Tensors) -> list[int]:
    # A state dict lists a tied weight under each of its names, as separate tensor objects.
    by_address = torch_compat.is_eager()
    numbers: dict[object, int] = {}

    def identity(tensor: Tensor) -> int:
        key: object = tensor  # not its `id()`, which would tie a compiled graph to this object
        if by_address and type(tensor) in torch_compat.ORDINARY_TYPES and tensor.data_ptr():
            key = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
        return numbers.setdefault(key, len(numbers))

    unique: dict[int, int] = {}
    for index, average in enumerate(averages):
        first = unique.setdefault(identity(average), index)
        if first != index and identity(tensors[first]) != identity(tensors[index]):
            raise ValueError(f"pair {index}: its average already follows another tensor")
    return list(unique.values())


def _kernel_takes(tensor: Tensor) -> bool:
    if type(tensor) not in torch_compat.ORDINARY_TYPES or tensor.dtype not in _KERNEL_DTYPES:
        return False
    return torch.compiler.is_compiling() or not (tensor.is_conj() or tensor.is_neg())


def _lerp_takes(*pair: Tensor) -> bool:
    """``lerp`` would turn an infinity, as in a mask, into NaN."""
    if any(t.dtype not in AVERAGE_DTYPES or t.is_neg() for t in pair):
        return False
    return all(t.is_meta or t.detach().sum().isfinite() for t in pair)


@torch.no_grad()
def _run(
    groups: dict[_Group, list[int]], averages: Tensors, tensors: Tensors, decays: Decays
) -> None:
    for (update, decay_index, (device, source), _), positions in groups.items():
        decay = decays[decay_index]
        decay = decay.to(device) if isinstance(decay, Tensor) else decay
        group = [averages[i] for i in positions], [tensors[i] for i in positions]
        for ours, theirs in [group] if device == source else _fetch(*group):
            update(ours, theirs, decay)


def _fetch(averages: list[Tensor], tensors: list[Tensor]) -> Iterator[tuple[list[Tensor], ...]]:
    """Yield the pairs in batches, with the tensors copied to the averages' device."""
    source, device = tensors[0].device, averages[0].device
    # Such copies land in pinned memory, and one wait serves a whole batch.
    overlap = (source.type, device.type) == ("cuda", "cpu") and torch_compat.is_eager()
    batch, size = [], 0
    for end, tensor in enumerate(tensors, 1):
        batch.append(tensor.to(device, non_blocking=overlap))
        size += tensor.numel() * tensor.element_size()
        if size >= _BATCH_BYTES or end == len(tensors):
            if overlap:
                torch.cuda.current_stream(source).synchronize()
            yield averages[end - len(batch) : end], batch
            batch, size = [], 0


def _try_direct(
    averages: Tensors, tensors: Tensors, decays: Decays, indices: bytes, digest: int | None
) -> bool:
    """Update dense pairs on one device in one call, or change nothing and return False."""
    if isinstance(decays, Tensor):
        decays = decays.to(averages[0].device, torch.float64)
    device = averages[0].get_device()
    return native._C.try_ema_update(averages, tensors, decays, indices, device, digest)


def _by_binding(averages: list[Tensor], tensors: list[Tensor], decay: float | Tensor) -> None:
    decays = decay.reshape(1) if isinstance(decay, Tensor) else (decay,)
    if not _try_direct(tuple(averages), tuple(tensors), decays, b"", None):
        _by_op(averages, tensors, decay)


def _by_op(averages: list[Tensor], tensors: list[Tensor], decay: float | Tensor) -> None:
    op, device = torch.ops.pyutils.ema_update_.default, averages[0].device
    if isinstance(decay, Tensor):
        op(averages, tensors, 0.0, decay.double())
    elif torch.compiler.is_compiling():
        # An op's float argument is compiled in, so each new decay would compile again.
        op(averages, tensors, 0.0, torch.ones((), dtype=torch.float64, device=device).mul(decay))
    else:
        op(averages, tensors, decay, None)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(averages)


def _by_lerp(averages: list[Tensor], tensors: list[Tensor], decay: float | Tensor) -> None:
    weight = 1 - decay
    if isinstance(weight, float) and weight == 1:
        torch_compat.foreach_copy_(averages, tensors)
    elif isinstance(weight, float) and averages[0].dtype == tensors[0].dtype:
        torch_compat.foreach_lerp_(averages, tensors, weight)
    else:
        for average, tensor in zip(averages, tensors, strict=True):
            old, new = _widened(average, tensor)
            average.copy_(old.lerp_(new, weight))  # which is free where `old` is the average


def _by_formula(averages: list[Tensor], tensors: list[Tensor], decay: float | Tensor) -> None:
    """The kernels' own arithmetic, for any dtype. A compiler fuses it."""
    for average, tensor in zip(averages, tensors, strict=True):
        if average.is_complex():
            old, new = (torch.view_as_real(value.resolve_conj()) for value in (average, tensor))
            average.copy_(torch.view_as_complex(_step(old, new, 1 - decay)))
        else:
            average.copy_(
                _step(average, tensor, 1 - decay) if tensor.is_floating_point() else tensor
            )


def _step(average: Tensor, tensor: Tensor, weight: float | Tensor) -> Tensor:
    old, new = _widened(average, tensor)
    # The equality keeps infinities, whose difference is NaN, and makes a weight of 1 an exact copy.
    return torch.where((old == new) | (weight == 1), new, (new - old).mul_(weight).add_(old))


def _widened(average: Tensor, tensor: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.float64 if torch.float64 in (average.dtype, tensor.dtype) else torch.float32
    return average.to(dtype), tensor.to(dtype)


def _fallback(
    averages: list[Tensor], tensors: list[Tensor], decay: float, device_decay: Tensor | None
) -> None:
    _by_formula(averages, tensors, decay if device_decay is None else device_decay)


native.library.define(
    "ema_update_(Tensor(a!)[] averages, Tensor[] tensors, float decay, Tensor? device_decay) -> ()"
)
native.library.impl("ema_update_", _fallback, "CompositeExplicitAutograd")
torch.library.register_fake("pyutils::ema_update_", lambda *arguments: None, lib=native.library)
