import math

import pytest
import torch

from tests.cuda.distillation import Distillation
from tests.cuda.emulator import FLOATS, at_offset, lead_is_intact
from tests.cuda.logits import LAYOUTS, classes_first, random_logits

each_beta = pytest.mark.parametrize("beta", [0, 0.3, 1])


@pytest.mark.parametrize("team", [1, 2, 8, 32, 64, 256])
def test_team_sizes_along_rows(emulator, team):
    rows = 256 // team + 1
    call = Distillation(*random_logits(2, 1, rows, 8 * team - 1)).check(emulator)
    assert call.launches == [(2, 1, 256)]


@pytest.mark.parametrize("teacher_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_pair_of_dtypes(emulator, dtype, teacher_dtype):
    sides = (random_logits(1, 9, 45, dtype=kind) for kind in (dtype, teacher_dtype))
    Distillation(*sides).check(emulator)


@each_beta
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("make_logits", [random_logits, classes_first])
def test_all_options_together(emulator, beta, dtype, make_logits):
    logits, teacher = make_logits(2, 7, 131, dtype=dtype), random_logits(2, 7, 131)
    weight = (torch.arange(14).view(2, 7) % 3).to(torch.promote_types(dtype, torch.float32))
    logits[weight == 0] = teacher[weight == 0] = math.nan
    Distillation(logits, teacher, beta, 0.7, 2.0, 3.0, 4.0, weight).check(emulator)


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=str)
def test_wide_rows_aligned_unlike_the_teachers_in_place(emulator, dtype):
    logits = at_offset(random_logits(1, 3, 50257, dtype=dtype), 3)
    teacher = random_logits(1, 3, 50304, dtype=dtype)[..., :50257]
    Distillation(logits, teacher).check(emulator, logits)
    assert lead_is_intact(logits)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(emulator, layout):
    odd, usual = LAYOUTS[layout], LAYOUTS["contiguous"]
    Distillation(odd(), usual()).check(emulator, usual())
    Distillation(usual(), odd()).check(emulator, odd())


@each_beta
def test_equal_and_nearly_equal_logits(emulator, beta):
    teacher = random_logits(1, 2, 700, dtype=torch.bfloat16)
    logits = teacher.float()
    logits[0, 1] += 1e-5 * torch.randn(700)
    call, upstream = Distillation(logits, teacher, beta, 0.7, 0.7), torch.ones(1, 2)
    losses = call.forward(emulator)
    expected_losses, expected_grad = call.in_float64(upstream)
    call.backward(emulator, upstream, logits)
    assert losses[0, 0] == 0 and not logits[0, 0].any()
    assert losses[0, 1].item() == pytest.approx(expected_losses[0, 1].item(), abs=2e-12)
    assert (logits - expected_grad).norm() < 1e-5 * expected_grad.norm()


@each_beta
def test_masked_classes_large_logits_and_a_low_temperature(emulator, beta):
    logits, teacher = random_logits(2, 1, 3, 700)
    logits[0, 0, :600] = teacher[0, 0, :600] = -math.inf
    logits[0, 1] += 1e4
    teacher[0, 2] = logits[0, 2] + 0.01 * teacher[0, 2]
    Distillation(logits, teacher, beta, 0.04, 0.04).check(emulator)


@pytest.mark.parametrize("beta", [1e-6, 0.9999])
def test_a_beta_near_an_end_and_a_masked_class_under_a_softcap(emulator, beta):
    logits, upstream = random_logits(2, 1, 2, 70), torch.ones(1, 2)
    expected = Distillation(*logits[..., 1:], beta, softcap=30.0).in_float64(upstream)
    logits[..., 0] = -math.inf
    call, grad = Distillation(*logits, beta, softcap=30.0), torch.empty_like(logits[0])
    torch.testing.assert_close(call.forward(emulator).double(), expected[0], rtol=1e-4, atol=0)
    call.backward(emulator, upstream, grad)
    assert (grad[..., 1:] - expected[1]).norm() < 1e-5 * expected[1].norm()
    assert not grad[..., 0].any()


@pytest.mark.parametrize("side", [0, 1])
def test_a_row_with_no_softmax_spoils_no_other(emulator, side):
    logits = random_logits(2, 1, 4, 70)
    logits[side, 0, 0, 30], logits[side, 0, 1, 30] = math.nan, math.inf
    logits[side, 0, 2] = -math.inf
    losses = Distillation(*logits).forward(emulator)
    assert losses.flatten().isnan().tolist() == [True, True, True, False]


def test_no_rows_need_no_launch(emulator):
    call = Distillation(*random_logits(2, 1, 0, 9))
    call.forward(emulator)
    assert call.launches == []
