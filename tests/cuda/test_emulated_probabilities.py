import math

import pytest
import torch

from tests.cuda.emulator import FLOATS, at_offset, lead_is_intact
from tests.cuda.logits import LAYOUTS, classes_first, random_logits
from tests.cuda.loss import Loss

DTYPE_PAIRS = [(dtype, dtype) for dtype in FLOATS] + [(half, FLOATS[1]) for half in FLOATS[2:]]


def probabilities_for(logits, dtype=None):
    """In the layout of the logits. A third are 0, and they do not sum to 1."""
    values = torch.empty_like(logits, dtype=dtype).uniform_(-0.5, 1).clamp_(min=0)
    return values.mul_(4 / logits.shape[-1])


def soft_loss(logits, dtype=None, **options):
    return Loss(logits, probabilities_for(logits, dtype), **options)


@pytest.mark.parametrize(("dtype", "target_dtype"), DTYPE_PAIRS, ids=str)
@pytest.mark.parametrize("make_logits", [random_logits, classes_first])
def test_all_options_together(emulator, dtype, target_dtype, make_logits):
    logits = make_logits(2, 7, 131, dtype=dtype)
    loss = soft_loss(logits, target_dtype, z_loss=0.01, softcap=3.0, skip_masked=True)
    logits[..., 5::9] = -math.inf
    loss.class_weight = loss.output(131).uniform_(0.5, 2)
    loss.token_weight = loss.output(2, 7).uniform_(0.5, 2)
    loss.token_weight[1, 0] = 0
    logits[1, 0] = loss.target[1, 0] = math.nan
    loss.check(emulator)


@pytest.mark.parametrize(("dtype", "target_dtype"), DTYPE_PAIRS, ids=str)
def test_few_wide_rows_of_odd_width(emulator, dtype, target_dtype):
    logits = at_offset(random_logits(1, 3, 21843, dtype=dtype), 3)
    loss = Loss(logits, at_offset(probabilities_for(logits, target_dtype), 3), "none", 0.0)
    grad = at_offset(logits, 3)
    assert loss.check(emulator, grad).launches[0].blocks_y == 2
    assert lead_is_intact(grad)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(1, 300, 1), (3, 91, 10), (1, 9, 1000)], ids=str)
def test_teams_of_several_sizes(emulator, shape, reduction):
    soft_loss(random_logits(*shape), reduction=reduction, z_loss=0.01).check(emulator)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_array_can_have_its_own_layout(emulator, layout):
    for odd_one in range(3):
        logits, target, grad = (
            LAYOUTS[layout if k == odd_one else "contiguous"]() for k in range(3)
        )
        Loss(logits, target.abs_()).check(emulator, grad)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place(emulator, layout):
    logits = LAYOUTS[layout]()
    Loss(logits, LAYOUTS[layout]().abs_()).check(emulator, logits)


def test_one_distribution_for_all_rows(emulator):
    Loss(random_logits(2, 5, 48), torch.rand(48).expand(2, 5, 48)).check(emulator)


def test_a_masked_class_costs_nothing_unless_it_is_wanted(emulator):
    loss = soft_loss(random_logits(1, 2, 700), smoothing=0.0, reduction="none")
    loss.logits[..., :600] = -math.inf
    loss.target[..., :600] = 0
    loss.check(emulator)
    loss.target[0, 0, 7] = 0.1
    assert loss.forward(emulator).isposinf().tolist() == [[True, False]]


def test_large_logits_keep_their_digits(emulator):
    soft_loss(random_logits(1, 2, 700) + 1e4).check(emulator)
