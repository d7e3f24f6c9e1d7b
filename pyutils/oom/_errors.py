"""Explaining an out-of-memory error."""

import contextlib
from types import TracebackType

import torch

from pyutils._core.memory import is_oom_error
from pyutils.dist import get_effective_num_gpus


class wrap_cuda_oom_error(contextlib.ContextDecorator):
    """Context manager and decorator that adds the run's sizes and advice to torch's OOM errors.

    The new error has the old one as its cause, and is a ``torch.OutOfMemoryError`` if that was.

    Args:
        local_rank: As for `get_effective_num_gpus`.
        batch_size: The samples in one optimizer step.
        n_gpu: As for `get_effective_num_gpus`.
        gradient_accumulation_steps: The micro-batches in one optimizer step.

    Example:
        >>> with pyutils.wrap_cuda_oom_error(-1, batch_size=64):
        ...     batch = torch.ones(64, 3)
    """

    def __init__(
        self,
        local_rank: int,
        batch_size: int,
        n_gpu: int = 1,
        gradient_accumulation_steps: int | None = None,
    ) -> None:
        self._local_rank = local_rank
        self._batch_size = batch_size
        self._n_gpu = n_gpu
        self._steps = gradient_accumulation_steps

    def __enter__(self) -> "wrap_cuda_oom_error":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            raise torch.OutOfMemoryError(self._explain(error)) from error
        if isinstance(error, RuntimeError) and is_oom_error(error):
            raise RuntimeError(self._explain(error)) from error

    def _explain(self, error: RuntimeError) -> str:
        gpus = get_effective_num_gpus(self._local_rank, self._n_gpu)
        lines = [
            "CUDA out of memory. Lower the batch size, or spread it over more GPUs "
            "or more gradient accumulation steps.",
            f"batch size: {self._batch_size}",
        ]
        if self._steps is not None:
            lines.append(f"gradient accumulation steps: {self._steps}")
        lines += [
            f"GPUs: {gpus}",
            f"batch per GPU: {self._batch_size // (self._steps or 1) // max(gpus, 1)}",
            f"original error: {error}",
        ]
        return "\n  ".join(lines)
