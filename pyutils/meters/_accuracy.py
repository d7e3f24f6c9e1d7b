"""Top-k accuracy."""

from collections.abc import Iterable

import torch

from pyutils._core.checks import check_int


def accuracy(
    output: torch.Tensor, target: torch.Tensor, topk: Iterable[int] = (1,)
) -> list[torch.Tensor]:
    """Return, for each k, the percentage of rows whose target is among the k highest scores.

    Args:
        output: Scores of shape (N, classes).
        target: Class indices of shape (N,) or (N, 1).
        topk: The values of k. Each gives a float32 tensor of shape (1,) on ``output``'s device.
    """
    if not isinstance(topk, Iterable):
        raise TypeError(f"topk must be a sequence such as (1, 5), got {topk!r}")
    ks = [check_int("each k in topk", k, minimum=1) for k in topk]
    if output.ndim != 2 or output.numel() == 0:
        raise ValueError(f"output must be a non-empty (N, classes), got {tuple(output.shape)}")
    rows, classes = output.shape
    if target.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"target must have shape ({rows},) or ({rows}, 1), got {tuple(target.shape)}"
        )
    best = output.detach().topk(min(max(ks, default=1), classes), dim=1).indices
    hits = best == target.reshape(rows, 1)
    # Dividing last makes a perfect score exactly 100. By a tensor, as CUDA would multiply by a
    # number's reciprocal.
    total = hits.new_full((1,), rows, dtype=torch.float32)
    return [(hits[:, :k].sum() * 100).float() / total for k in ks]
