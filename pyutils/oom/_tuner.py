"""A batch-size search that the caller drives."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pyutils._core.checks import check_int
from pyutils._core.memory import is_oom_error, release_memory
from pyutils._core.nested import holds_samples, leaves, map_nested, rows
from pyutils.oom._bisection import Interval, narrow


class BatchSizeTuner:
    """Yields trial batches, each to be answered with `update`, until ``max_bsz`` is known.

    If the loader gives one floating-point tensor, a trial batch is ``0.1 * randn``. Any other
    batch is made by repeating the loader's first, so labels and token ids stay valid. What the
    loop does to a model is not undone, as it is by `find_batch_size`.

    Args:
        dataloader: Any iterable of batches. Only the first is taken.
        device: Where the trial batches go.
        start_bsz: The first size to try.
        timeout: Give up after this many trials, leaving ``max_bsz`` at 0.
        limit: The largest size to try.

    Example:
        >>> tuner = pyutils.BatchSizeTuner([torch.randn(4, 16)], "cpu")
        >>> for batch in tuner:
        ...     tuner.update(passed=len(batch) <= 20)
        The largest batch size that fits is 20.
    """

    def __init__(
        self,
        dataloader: Iterable[Any],
        device: torch.device | str | int,
        start_bsz: int = 8,
        timeout: int = 999,
        *,
        limit: int = 65536,
    ) -> None:
        self._limit = check_int("limit", limit, minimum=1)
        self.curr_bsz = min(check_int("start_bsz", start_bsz, minimum=1), self._limit)
        if not timeout >= 1:
            raise ValueError(f"timeout must be at least 1 trial, got {timeout!r}")
        self.timeout = timeout
        self.timer = 0
        self.device = device
        self.intv = Interval(left=0)
        self.max_bsz = 0
        self.complete = False

        batch = next(iter(dataloader), None)
        first = next((leaf for leaf in leaves(batch) if rows(leaf)), None)
        if first is None:
            raise ValueError(f"dataloader must give a batch with a non-empty tensor, got {batch!r}")
        self.input_shape = first.shape[1:]
        self.dtype = first.dtype
        use_noise = isinstance(batch, torch.Tensor) and (
            batch.is_floating_point() or batch.is_complex()
        )
        self._batch = None if use_noise else batch
        # Where samples come in lists, as images of unequal size do, only the loader knows how many.
        declared = getattr(dataloader, "batch_size", None)
        self._samples = declared if declared and _contains_samples(batch, declared) else len(first)

    def __iter__(self) -> Iterator[Any]:
        while not self.complete:
            trials = self.timer
            # Popping leaves this frame no reference that would keep a failed batch in memory.
            if pending := self._try_to_make_batch():
                yield pending.pop()
                if self.timer == trials:
                    raise RuntimeError("call update(passed) after each batch of a BatchSizeTuner")
            else:
                self.update(False)
            if self.intv.right is not None:
                release_memory()
        print(self._outcome())

    def update(self, passed: bool) -> None:
        """Report whether the batch of size ``curr_bsz`` fitted."""
        if self.complete:
            return
        self.timer += 1
        following = narrow(self.intv, self.curr_bsz, passed, self._limit)
        if following is None:
            self.max_bsz = self.intv.left or 0
        self.curr_bsz = following or self.max_bsz or self.curr_bsz
        self.complete = following is None or self.timer >= self.timeout

    def _try_to_make_batch(self) -> list[Any]:
        """Return a list of one batch, or of none if it does not fit."""
        try:
            if self._batch is not None:
                return [map_nested(self._repeat, self._batch, stop=self._holds_samples)]
            shape = (self.curr_bsz, *self.input_shape)
            return [torch.randn(shape, dtype=self.dtype, device=self.device).mul_(0.1)]
        except Exception as error:
            if not is_oom_error(error):
                raise
            return []

    def _holds_samples(self, node: Any) -> bool:
        return holds_samples(node, self._samples)

    def _repeat(self, node: Any) -> Any:
        repeat = self._holds_samples(node)
        node = map_nested(self._to_device, node)
        if not repeat:
            return node
        indices = [index % self._samples for index in range(self.curr_bsz)]
        if isinstance(node, (list, tuple)):
            # Each repeat needs memory of its own, as a real sample would.
            return type(node)(map_nested(_clone, node[index]) for index in indices)
        return node[indices]

    def _to_device(self, leaf: Any) -> Any:
        return leaf.detach().to(self.device) if isinstance(leaf, torch.Tensor) else leaf

    def _outcome(self) -> str:
        if self.max_bsz == self._limit:
            return f"Batch size {self.max_bsz} fits, and is the limit of the search."
        if self.max_bsz:
            return f"The largest batch size that fits is {self.max_bsz}."
        if self.intv.right == 1:
            return "No batch size fits, not even 1."
        return (
            f"The batch-size search timed out after {self.timer} trials. "
            f"The largest size that passed was {self.intv.left}."
        )


def _contains_samples(batch: Any, size: int) -> bool:
    def found(node: Any) -> bool:
        return holds_samples(node, size)

    return any(leaves(map_nested(found, batch, stop=found)))


def _clone(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
