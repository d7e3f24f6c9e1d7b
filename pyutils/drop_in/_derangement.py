"""Permutations that move every element."""

import torch

from pyutils._core.checks import check_int


def gen_derangement(n: int) -> torch.Tensor:
    """Draw a permutation of ``range(n)`` uniformly from those with no fixed point."""
    n = check_int("n", n, minimum=0)
    if n == 1:
        raise ValueError("n must not be 1: a single element has nowhere to move")
    positions = torch.arange(n)
    while True:  # About one permutation in e qualifies, whatever n is.
        permutation = torch.randperm(n)
        if not (permutation == positions).any():
            return permutation
