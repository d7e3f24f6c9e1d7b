import io
import random

import numpy as np
import torch

from pyutils._core.random_state import get_random_state, set_random_state


def draw():
    return random.gauss(0, 1), random.random(), np.random.randn(), torch.rand(3).tolist()


def test_state_repeats_the_draws_after_a_safe_load():
    draw()  # Normal deviates come in pairs, so this leaves one cached in Python and in numpy.
    file = io.BytesIO()
    torch.save(get_random_state(), file)
    expected = draw()
    file.seek(0)
    set_random_state(torch.load(file, weights_only=True))
    assert draw() == expected
