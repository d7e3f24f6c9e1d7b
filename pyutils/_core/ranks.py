"""Where this process stands in its group, and the package's one exchange between ranks.

With no group it is rank 0 of 1. Every rank sends one message whatever it holds and whether or not
it failed, so ranks that differ in keys, shapes or luck never wait for each other.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch.distributed

T = TypeVar("T")
Group: TypeAlias = "torch.distributed.ProcessGroup | None"

_UNNAMED = "another pyutils call"
# Most messages fit in one all-gather of this size, with their length in the first 8 bytes.
_FIRST_BYTES = 2048


class _Message(NamedTuple):
    call: str
    failed: bool
    payload: bytes


def is_enabled() -> bool:
    """Return whether a process group is running."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def get_world_size(group: Group = None) -> int:
    """Count the ranks.

    Args:
        group: A process group, by default all the ranks.

    Returns:
        Its size, or 1 with no process group.

    Example:
        >>> pyutils.get_world_size()
        1
    """
    return torch.distributed.get_world_size(group) if is_enabled() else 1


def get_rank(group: Group = None) -> int:
    """Find this process's place among the ranks.

    Args:
        group: A process group, by default all the ranks.

    Returns:
        Its rank there, or 0 with no process group.

    Example:
        >>> pyutils.get_rank()
        0
    """
    return torch.distributed.get_rank(group) if is_enabled() else 0


def is_main_process() -> bool:
    """Choose the one process that logs and saves.

    Returns:
        Whether this is rank 0.

    Example:
        >>> pyutils.is_main_process()
        True
    """
    return get_rank() == 0


def gather_results(
    step: Callable[[], T],
    group: Group = None,
    *,
    call: str = _UNNAMED,
    device: torch.device | None = None,
) -> list[T]:
    """Run ``step``, which must use no collectives, and return every rank's result in rank order.

    If it raises anywhere, every rank raises the exception of the lowest rank that failed.
    No rank returns before all have finished the step, so this is also a barrier.

    Args:
        step: What this rank does.
        group: The ranks that take part.
        call: The public call that the exchange serves. Ranks that name different calls all raise.
        device: The GPU that carries the exchange under NCCL, from `exchange_device`.
    """
    world_size = get_world_size(group)
    if world_size == 1:
        return [step()]
    if world_size < 1:
        raise ValueError(f"rank {get_rank()} called {call} with a group that it is not in")
    try:
        result = pickle.dumps(step())
    except Exception as error:
        return _exchange(_Message(call, True, _pickle_error(error)), error, group, device)
    return _exchange(_Message(call, False, result), None, group, device)


@dataclass(frozen=True)
class Ranks:
    """The ranks that make one call together. By default, this process alone."""

    rank: int = 0
    size: int = 1
    group: Group = None
    call: str = _UNNAMED
    device: torch.device | None = None

    def each(self, step: Callable[[], T]) -> list[T]:
        """Return every rank's result. This is a barrier, and raises any rank's error on all."""
        if self.size == 1:
            return [step()]
        return gather_results(step, self.group, call=self.call, device=self.device)

    def first(self, step: Callable[[], T]) -> T:
        """Like `each`, for a step that only rank 0 takes."""
        results: list[Any] = self.each(lambda: step() if self.rank == 0 else None)
        return results[0]


def exchange_device(values: Iterable[Any]) -> torch.device | None:
    """Return the GPU that holds the tensors among ``values``, or None for the current one.

    In a script that never calls ``set_device`` every rank's current GPU is 0, and NCCL cannot
    join two ranks on one GPU.
    """
    if not torch.cuda.is_initialized():
        return None
    devices = [v.device for v in values if isinstance(v, torch.Tensor) and v.is_cuda]
    if not devices or any(device.index == torch.cuda.current_device() for device in devices):
        return None
    return devices[0]


def _exchange(
    own: _Message, error: Exception | None, group: Group, device: torch.device | None
) -> list:
    # The collective writes to its buffers from another thread, which inference tensors forbid.
    with torch.inference_mode(False), _on_device(group, device):
        received = _all_gather_bytes(pickle.dumps(tuple(own)), group)
    messages = [_Message(*pickle.loads(fields)) for fields in received]
    for rank, message in enumerate(messages):
        if message.call != messages[0].call:
            raise RuntimeError(
                f"rank 0 is in {messages[0].call} while rank {rank} is in {message.call}; "
                "every rank must make these calls, in the same order"
            ) from error
    for rank, message in enumerate(messages):
        if error is not None and rank == get_rank(group):
            raise error
        if message.failed:
            raise pickle.loads(message.payload) from RuntimeError(f"rank {rank} failed")
    return [pickle.loads(message.payload) for message in messages]


def _all_gather_bytes(data: bytes, group: Group) -> list[bytes]:
    """Unlike ``all_gather_object``, this needs a second collective only for a long message."""
    config = torch.distributed.get_backend_config(group)  # Such as "cpu:gloo,cuda:nccl".
    device = "cpu" if "cpu:" in config else config.partition(":")[0]

    def gather(part: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(part.ljust(size, b"\0")), dtype=torch.uint8).to(device)
        rows = own.new_empty(get_world_size(group), size)
        torch.distributed.all_gather(list(rows.unbind()), own, group)
        return [row.tobytes() for row in rows.cpu().numpy()]

    data = len(data).to_bytes(8, "little") + data
    parts = gather(data[:_FIRST_BYTES], _FIRST_BYTES)
    ends = [8 + int.from_bytes(part[:8], "little") for part in parts]
    if (more := max(ends) - _FIRST_BYTES) > 0:
        parts = list(map(bytes.__add__, parts, gather(data[_FIRST_BYTES:], more)))
    return [part[8:end] for part, end in zip(parts, ends, strict=True)]


def _on_device(group: Group, device: torch.device | None) -> contextlib.AbstractContextManager:
    # A group made with `device_id` accepts no other device.
    device = getattr(group or torch.distributed.group.WORLD, "bound_device_id", None) or device
    if device is None or device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.device(device)


def _pickle_error(error: Exception) -> bytes:
    try:
        payload = pickle.dumps(error)
        pickle.loads(payload)  # Exceptions with their own __init__ often fail only here.
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return payload
