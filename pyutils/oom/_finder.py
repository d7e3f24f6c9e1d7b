"""A batch-size search that runs real training steps and then undoes them."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from pyutils._core.checks import check_int, check_number
from pyutils._core.memory import is_oom_error, may_be_size_limit, release_memory
from pyutils._core.nested import leaves
from pyutils._core.ranks import Group, exchange_device, gather_results
from pyutils.oom._bisection import Interval, narrow
from pyutils.oom._snapshot import Snapshot


def find_batch_size(
    trial: Callable[[int], Any],
    *,
    start: int = 8,
    limit: int = 65536,
    headroom: float = 0.0,
    preserve: Iterable[Any] = (),
    group: Group = None,
) -> int:
    """Find the largest size for which ``trial(size)`` does not run out of memory.

    Above a size that passed, a kernel's size limit also counts as not fitting.
    In a process group every rank must call this, and all get the smallest answer.

    Args:
        trial: Runs one real step at the given size. It must use no collectives.
        start: The first size to try.
        limit: The largest size to try.
        headroom: The fraction to take off the answer, which stays at least 1.
        preserve: Tensors and objects with ``state_dict`` and ``load_state_dict`` to put back, also
            after an error. So are the random state, each optimizer that steps and its schedulers,
            and, unless modules are listed here, each module that runs.
        group: The ranks that search together.

    Returns:
        The size. If 1 does not fit, it raises `RuntimeError`.

    Example:
        >>> model = nn.Linear(16, 4)
        >>> pyutils.find_batch_size(lambda n: model(torch.ones(n, 16)).sum().backward(), limit=50)
        50
    """

    def search() -> int:
        share = 1 - check_number("headroom", headroom, 0, 1, exclude=1)
        cap = check_int("limit", limit, minimum=1)
        first = min(check_int("start", start, minimum=1), cap)
        snapshot = Snapshot(_listed(preserve))
        try:
            largest = _search(trial, first, cap, snapshot)
        finally:
            snapshot.restore()
            release_memory()
        # Rounding first keeps a product such as 50 * (1 - 0.34) from landing just under 33.
        return max(1, math.floor(round(largest * share, 6)))

    device = exchange_device(_weights(preserve))
    return min(gather_results(search, group, call="find_batch_size", device=device))


def _weights(preserve: Any) -> Iterator[Any]:
    for item in leaves(preserve):
        yield from item.parameters() if isinstance(item, torch.nn.Module) else [item]


def _listed(preserve: Any) -> Iterable[Any]:
    # Iterating over a lone tensor or `nn.Sequential` would work, and save only part of it.
    if hasattr(preserve, "state_dict") or isinstance(preserve, torch.Tensor):
        return [preserve]
    return preserve.values() if isinstance(preserve, Mapping) else preserve


def _search(trial: Callable[[int], Any], start: int, limit: int, snapshot: Snapshot) -> int:
    bounds = Interval(left=0)
    size: int | None = start
    while size is not None:
        attempt = functools.partial(_attempt, trial, size, one_passed=bool(bounds.left))
        failure, has_grown = snapshot.adopt_from(attempt)
        if has_grown and failure is None:
            failure = attempt()  # Undoing it dropped the new optimizers' state.
        size = narrow(bounds, size, failure is None, limit)
        if failure is not None:
            # An optimizer that failed while creating its state cannot step again. Once a step has
            # passed, that state must stay: later trials have to fit beside it, as training will.
            if not bounds.left:
                snapshot.restore()
            release_memory()
    if not bounds.left:
        raise RuntimeError(f"not even a batch of 1 fits in memory: {failure}")
    return bounds.left


def _attempt(trial: Callable[[int], Any], size: int, one_passed: bool) -> str | None:
    """Return None if the trial fits, and else the error as text, which holds no tensors."""
    try:
        trial(size)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        if not is_oom_error(error):
            if not (one_passed and may_be_size_limit(error)):
                raise
            print(f"A batch of {size} is over a kernel's limit ({reason.splitlines()[0]})")
        return reason
    return None
