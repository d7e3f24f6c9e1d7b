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
    """Count how often the target is among the k highest scores.

    Args:
        output: Scores of shape (N, ..., classes).
        target: Class indices of shape (N, ...) or (N, ..., 1). Probabilities of ``output``'s
            shape, as from mixup, count as their likeliest class.
        topk: The values of k.
        ignore_index: A target that does not count.

    Returns:
        For each k a percentage, as a float32 tensor of shape (1,). It is 0 if no target counts.

    Example:
        >>> pyutils.accuracy(torch.eye(2), torch.tensor([0, 0]), topk=(1, 2))
        [tensor([50.]), tensor([100.])]
    """
    if not isinstance(topk, Iterable):
        raise TypeError(f"topk must be a sequence such as (1, 5), got {topk!r}")
    ks = [check_int("each k in topk", k, minimum=1) for k in topk]
    ignore_index = check_int("ignore_index", ignore_index, -INT64_MAX - 1, INT64_MAX)
    if output.shape[:1] == target.shape[:1] == (0,):
        return [output.new_zeros(1, dtype=torch.float32) for _ in ks]
    if output.ndim < 2 or output.shape[-1] == 0:
        raise ValueError(f"output must have shape (N, classes), got {tuple(output.shape)}")
    *leading, classes = output.shape
    if target.shape == output.shape and classes > 1:
        target = target.max(-1).indices
    elif list(target.shape) not in (leading, [*leading, 1]):
        raise ValueError(
            f"target must have shape {tuple(leading)}, {(*leading, 1)} or that of output, "
            f"got {tuple(target.shape)}"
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
