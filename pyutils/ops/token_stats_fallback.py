"""Token statistics in torch's own operations, which autograd differentiates."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyutils.ops.logits import apply_softcap, as_indices

Stats = tuple[Tensor, Tensor, Tensor]


class StatsOptions(NamedTuple):
    ignore_index: int
    temperature: float
    softcap: float  # 0 for none


def token_stats(logits: Tensor, target: Tensor, options: StatsOptions) -> Stats:
    ids = as_indices(target, logits.shape[-1], options.ignore_index)
    wanted = target != options.ignore_index
    counted = wanted.any(-1)
    # Masking the results alone would let a NaN in a row that does not count into the gradient.
    logits = torch.where(counted.unsqueeze(-1), logits, 0)
    scaled = apply_softcap(logits, options.softcap)
    if options.temperature != 1:
        # Subtracting first keeps the digits of logits that are far from zero.
        scaled = (scaled - scaled.detach().amax(-1, keepdim=True)) / options.temperature
    log_probs = scaled.log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs.masked_fill(log_probs.isneginf(), 0)).sum(-1)
    return (
        torch.where(wanted, log_probs.gather(-1, ids), 0),
        torch.where(counted, entropy, 0),
        torch.where(counted, logits.detach().argmax(-1), -1),
    )
