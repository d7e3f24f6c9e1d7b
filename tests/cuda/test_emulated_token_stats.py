import math

import pytest
import torch

from tests.cuda.emulator import FLOATS, EmulationError, at_offset, lead_is_intact
from tests.cuda.logits import (
    IGNORED,
    LAYOUTS,
    classes_first,
    random_logits,
)
from tests.cuda.token_stats import Stats, random_stats


@pytest.mark.parametrize("team", [1, 2, 8, 32, 64, 256])
def test_team_sizes_along_rows(emulator, team):
    random_stats(random_logits(1, 256 // team + 5, 4 * team - 1), count=3).check(emulator)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("make_logits", [random_logits, classes_first])
def test_all_options_together(emulator, dtype, make_logits):
    logits = make_logits(2, 7, 131, dtype=dtype)
    random_stats(logits, count=40, temperature=0.7, softcap=3.0).check(emulator)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_few_wide_rows_of_odd_width(emulator, dtype):
    logits = at_offset(random_logits(1, 5, 50257, dtype=dtype), 3)
    stats = random_stats(logits, count=300).check(emulator, logits)
    assert [launch.blocks_y for launch in stats.launches] == [6, 1]
    assert lead_is_intact(logits)


@pytest.mark.parametrize("uses", [(True, False), (False, True)], ids=str)
def test_one_output_has_no_gradient(emulator, uses):
    random_stats(random_logits(2, 3, 50), count=2).check(emulator, uses=uses)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_in_place(emulator, layout):
    random_stats(LAYOUTS[layout]()).check(emulator, LAYOUTS["contiguous"]())
    random_stats(LAYOUTS["contiguous"]()).check(emulator, LAYOUTS[layout]())
    logits = LAYOUTS[layout]()
    random_stats(logits, count=4, softcap=5.0).check(emulator, logits)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_shifted_logits_at_every_skew(emulator, dtype):
    logits = random_logits(9, 3, 4099, dtype=dtype)[:, 1:]
    random_stats(logits).check(emulator, torch.empty(logits.shape, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=str)
@pytest.mark.parametrize("make_logits", [random_logits, classes_first])
@pytest.mark.parametrize("classes", [27, 20001])
def test_a_tie_goes_to_the_lowest_class(emulator, dtype, make_logits, classes):
    logits = make_logits(1, 27, classes, dtype=dtype)
    lowest = torch.linspace(0, classes - 1, 27).long()
    for row, first in zip(logits[0], lowest, strict=True):
        row[first::3] = row[-1] = 50
    stats = Stats(logits, torch.zeros(1, 27, 1, dtype=torch.int64), softcap=2.0)
    assert torch.equal(stats.forward(emulator)[2][0], lowest)


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=str)
def test_masked_classes_and_poisoned_ignored_rows(emulator, dtype):
    logits = random_logits(1, 4, 700, dtype=dtype)
    logits[0, 0, :600] = logits[0, 1, 3:] = logits[0, 2] = -math.inf
    logits[0, 3] = math.nan
    Stats(logits, torch.tensor([[[650], [1], [IGNORED], [IGNORED]]]), 0.5).check(emulator)


def test_a_row_with_no_softmax_spoils_no_other(emulator):
    logits = random_logits(1, 4, 700)
    logits[0, 0, 300], logits[0, 1], logits[0, 2] = math.nan, -math.inf, math.nan
    log_prob, entropy, prediction = Stats(logits, torch.full((1, 4, 1), 5)).forward(emulator)
    for result in (log_prob, entropy):
        assert result.flatten().isnan().tolist() == [True, True, True, False]
    assert torch.equal(prediction, logits.nan_to_num(-1e9, neginf=-1e9).argmax(-1))


def test_targets_whose_gradients_cancel_keep_their_own_terms(emulator):
    stats = Stats(random_logits(1, 1, 9), torch.tensor([[[2, 5, 2, 0]]]), ignore_index=0)
    stats.forward(emulator)
    stats.backward(emulator, (torch.tensor([1.0, -3, 2, math.nan]), None), stats.logits)
    assert stats.logits.flatten().tolist() == [0, 0, 3, 0, 0, -3, 0, 0, 0]


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_both_passes_cap_alike_at_a_tiny_temperature(emulator, dtype):
    """The softmax is then one-hot, and the gradient at its peak is minus the slope."""
    logits = random_logits(1, 64, 9, dtype=dtype).clamp(max=4)
    logits[..., 3] = torch.linspace(5, 40, 64)
    stats = Stats(logits, torch.zeros(1, 64, 1, dtype=torch.int64), 2.0**-20, softcap=30.0)
    slopes = 1 - (logits[..., 3].double() / 30).tanh() ** 2
    stats.forward(emulator)
    stats.backward(emulator, (torch.full((64,), 2.0**-20), None), logits)
    torch.testing.assert_close(logits[..., 3], -slopes.to(dtype))


def test_no_rows_need_no_launch(emulator):
    stats = random_stats(random_logits(1, 0, 9))
    stats.forward(emulator)
    assert stats.launches == []


@pytest.mark.parametrize("bad", [-1, 9, 2**40])
def test_a_bad_target_fails_an_assertion_before_it_is_an_index(emulator, bad):
    with pytest.raises(EmulationError, match=r"Assertion .* a target is out of bounds"):
        Stats(random_logits(1, 1, 9), torch.tensor([[[0, bad]]])).forward(emulator)
