import random

import numpy as np
import pytest
import torch

from pyutils import fix_random_seeds, set_random_seeds


def draw(device="cpu"):
    return random.random(), np.random.rand(), torch.rand(1, device=device).item()


@pytest.mark.parametrize("seed_all", [fix_random_seeds, lambda seed: set_random_seeds(seed, 0)])
def test_each_library_gets_the_seed_itself(seed_all, device):
    seed_all(np.int64(7))
    assert draw(device) == (
        random.Random(7).random(),
        np.random.RandomState(7).rand(),
        torch.rand(1, device=device, generator=torch.Generator(device).manual_seed(7)).item(),
    )


def test_a_64_bit_seed():
    fix_random_seeds(2**63 + 1)
    assert torch.initial_seed() == 2**63 + 1


@pytest.mark.parametrize(
    ("seed", "error"), [(-1, ValueError), (2**64, ValueError), (None, TypeError)]
)
def test_bad_seed(seed, error):
    with pytest.raises(error, match=f"seed .*{seed}"):
        fix_random_seeds(seed)
