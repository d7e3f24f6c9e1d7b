"""Where this process stands in its group, and the package's one exchange between ranks.

With no group it is rank 0 of 1. Every rank sends one message whatever it holds and whether or not
it failed, so ranks that differ in keys, shapes or luck never wait for each other.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TypeVar

import torch.distributed

T = TypeVar("T")


def is_enabled() -> bool:
    """Return whether a process group is running."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def get_world_size(group: torch.distributed.ProcessGroup | None = None) -> int:
    """Return the number of ranks, or 1 with no process group."""
    return torch.distributed.get_world_size(group) if is_enabled() else 1


def get_rank(group: torch.distributed.ProcessGroup | None = None) -> int:
    """Return this process's rank, or 0 with no process group."""
    return torch.distributed.get_rank(group) if is_enabled() else 0


def is_main_process() -> bool:
    """Return whether this is rank 0."""
    return get_rank() == 0


def gather_objects(obj: T, group: torch.distributed.ProcessGroup | None = None) -> list[T]:
    """Return every rank's ``obj``, in rank order. Move any tensors in it to the CPU first."""
    return gather_results(lambda: obj, group)


def gather_results(
    step: Callable[[], T], group: torch.distributed.ProcessGroup | None = None
) -> list[T]:
    """Run ``step``, which must use no collectives, and return every rank's result in rank order.

    If it raises anywhere, every rank raises the exception of the lowest rank that failed.
    No rank returns before all have finished the step, so this is also a barrier.
    """
    if get_world_size(group) == 1:
        return [step()]
    try:
        result = pickle.dumps(step())
    except Exception as error:
        return _exchange(_pickle_error(error), error, group)
    return _exchange(result, None, group)


def _exchange(
    payload: bytes, error: Exception | None, group: torch.distributed.ProcessGroup | None
) -> list:
    messages: list = [None] * get_world_size(group)
    # The collective writes to its buffers from another thread, which inference tensors forbid.
    with torch.inference_mode(False):
        torch.distributed.all_gather_object(messages, (error is not None, payload), group)
    for rank, (failed, content) in enumerate(messages):
        if error is not None and rank == get_rank(group):
            raise error
        if failed:
            raise pickle.loads(content) from RuntimeError(f"rank {rank} failed")
    return [pickle.loads(content) for _, content in messages]


def _pickle_error(error: Exception) -> bytes:
    try:
        payload = pickle.dumps(error)
        pickle.loads(payload)  # Exceptions with their own __init__ often fail only here.
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return payload
