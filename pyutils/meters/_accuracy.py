"""Top-k accuracy."""

from collections.abc import Iterable

import torch

from pyutils._core.checks import INT64_MAX, check_int


def accuracy(
    output: torch.Tensor,
    target: torch.Tensor,
    topk: Iterable[int] = (1,),
    *,
    ignore_index: int = -100,
) -> list[torch.Tensor]:
    """Return, for each k, the percentage of targets that are among their k highest scores.

    Args:
        output: Scores of shape (N, ..., classes).
        target: Class indices of shape (N, ...) or (N, ..., 1).
        topk: The values of k. Each gives a float32 tensor of shape (1,) on ``output``'s device.
        ignore_index: A target that does not count. If none counts, the result is 0.
    """
    if not isinstance(topk, Iterable):
        raise TypeError(f"topk must be a sequence such as (1, 5), got {topk!r}")
    ks = [check_int("each k in topk", k, minimum=1) for k in topk]
    ignore_index = check_int("ignore_index", ignore_index, -INT64_MAX - 1, INT64_MAX)
    if output.ndim < 2 or output.numel() == 0:
        raise ValueError(f"output must be a non-empty (N, classes), got {tuple(output.shape)}")
    *leading, classes = output.shape
    if list(target.shape) not in (leading, [*leading, 1]):
        raise ValueError(
            f"target must have shape {tuple(leading)} or {(*leading, 1)}, got {tuple(target.shape)}"
        )
    widest = min(max(ks, default=1), classes)
    best = (output.detach() if output.requires_grad else output).topk(widest).indices
    if output.ndim > 2:
        best = best.flatten(0, -2)
    target = target.reshape(-1, 1)
    if target.itemsize < 8 and not target.is_floating_point():
        target = target.long()  # As a uint8, -100 would be class 156.
    hits, counts = best == target, target != ignore_index
    if ignore_index >= 0:
        hits &= counts
    # Dividing last makes a perfect score exactly 100.
    total = counts.sum(0, dtype=torch.float32).clamp_min_(1)
    return [(hits[:, :k] if k < widest else hits).count_nonzero().mul_(100) / total for k in ks]
