"""Seeding the global random generators."""

import random

import numpy as np
import torch

from pyutils._core.checks import check_int


def fix_random_seeds(seed: int = 0) -> None:
    """Seed Python's, numpy's and torch's generators, those of every device included."""
    seed = check_int("seed", seed, minimum=0, maximum=2**64 - 1)
    random.seed(seed)
    np.random.seed(seed % 2**32)  # numpy takes 32 bits, and `torch.initial_seed()` has 64.
    torch.manual_seed(seed)


def set_random_seeds(seed: int, n_gpu: int) -> None:
    """The same as `fix_random_seeds`: torch seeds every GPU, whatever ``n_gpu`` says."""
    fix_random_seeds(seed)
