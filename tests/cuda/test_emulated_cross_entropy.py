import math

import pytest
import torch

from tests.cuda.emulator import FLOATS, EmulationError, at_offset, lead_is_intact
from tests.cuda.logits import IGNORED, LAYOUTS, classes_first, random_logits
from tests.cuda.loss import Loss, random_loss


@pytest.mark.parametrize("team", [1, 2, 4, 8, 16, 32, 64, 128, 256])
def test_every_team_size_along_rows(emulator, team):
    rows = 256 // team + 5
    loss = random_loss(random_logits(1, rows, 4 * team - 1), reduction="none").check(emulator)
    launch = loss.launches[0]
    assert launch.blocks_x == math.ceil(rows / (launch.threads // team)) > 1


@pytest.mark.parametrize(
    ("batch", "pixels", "classes", "rows_per_block"),
    [(3, 91, 2, 256), (2, 67, 4, 128), (3, 25, 9, 64), (2, 35, 19, 32), (2, 21, 300, 32),
     (1, 13, 40, 16), (1, 5, 700, 8), (1, 2, 5000, 2)],
)  # fmt: skip
def test_every_team_size_across_rows(emulator, batch, pixels, classes, rows_per_block):
    loss = random_loss(classes_first(batch, pixels, classes), reduction="none").check(emulator)
    assert loss.launches[0].blocks_x == math.ceil(batch * pixels / rows_per_block)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_few_wide_rows_of_odd_width(emulator, dtype):
    logits = at_offset(random_logits(1, 5, 50257, dtype=dtype), 3)
    grad = at_offset(logits, 3)
    loss = random_loss(logits, reduction="sum").check(emulator, grad)
    assert lead_is_intact(grad)
    in_parts, merge, _, backward = loss.launches
    assert (in_parts.blocks_y, merge.blocks_y) == (6, 1)
    assert backward.blocks_y > 1


@pytest.mark.parametrize("make_logits", [random_logits, classes_first])
def test_more_parts_than_a_warp_has_threads(emulator, make_logits):
    logits = make_logits(1, 2, 300_001, dtype=torch.bfloat16)
    logits[0, 0, :100_000] = -math.inf
    loss = Loss(logits, torch.tensor([[200_000, 3]]), skip_masked=True).check(emulator)
    assert loss.launches[0].blocks_y == 36


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e6])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_quick_softcap(emulator, dtype, softcap, smoothing):
    """These rows are too narrow to be cut, and give all but a few threads their largest batch."""
    logits = 2 * random_logits(1, 3, 16381, dtype=dtype)
    random_loss(logits, softcap=softcap, smoothing=smoothing, reduction="none").check(emulator)


@pytest.mark.parametrize("softcap", [1.0, 30.0])
def test_the_quick_softcap_is_accurate_in_proportion_for_every_logit(emulator, softcap):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    values = values[(values.abs() > 2**-30) & (values.abs() < 2**12) | values.isinf()]
    loss = Loss(values.view(1, -1, 1), torch.zeros(1, len(values), dtype=torch.int64))
    loss.softcap = softcap
    loss.forward(emulator)
    maxima, expected = loss.saved[0][0].double(), softcap * (values.double() / softcap).tanh()
    torch.testing.assert_close(maxima, expected, rtol=4 * torch.finfo(torch.float32).eps, atol=0)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("classes", [9, 27, 4099])
def test_shifted_logits_at_every_skew(emulator, dtype, classes):
    logits = random_logits(9, 3, classes, dtype=dtype)[:, 1:]
    random_loss(logits).check(emulator, torch.empty(logits.shape, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("make_logits", [random_logits, classes_first])
@pytest.mark.parametrize("softcap", [0.0, 3.0])
def test_smoothing_can_skip_masked_classes(emulator, dtype, make_logits, softcap):
    loss = random_loss(make_logits(2, 5, 131, dtype=dtype), skip_masked=True, softcap=softcap)
    is_target = torch.arange(131) == loss.target[..., None]
    loss.logits[(torch.rand(2, 5, 131) < 0.3) & ~is_target] = -math.inf
    loss.class_weight = loss.output(131).uniform_(0.5, 2) if softcap else None
    loss.check(emulator)


@pytest.mark.parametrize(
    ("offset", "scale", "smoothing"),
    [(0, 1, 0.0), (0, 1, 0.1), (0, 30, 0.1), (1e4, 1, 0.0), (-1e6, 4, 0.1)],
)
@pytest.mark.parametrize(("rows", "classes"), [(48, 50257), (288, 16000)])
@pytest.mark.xdist_group("address")
def test_long_strided_sums_are_right_to_the_last_place(
    build_emulator, offset, scale, smoothing, rows, classes
):
    emulator = build_emulator("address")
    logits = (offset + scale * torch.randn(classes, rows)).T[None]
    loss = Loss(logits, torch.randint(classes, (1, rows)), "none", smoothing)
    results = [loss.forward(emulator), torch.empty_like(logits)]
    loss.backward(emulator, torch.ones(1, rows), results[1])
    for result, exact in zip(results, loss.in_float64(torch.ones(1, rows))[:2], strict=True):
        assert (result - exact).norm() <= torch.finfo(torch.float32).eps * exact.norm()


def test_many_rows_get_small_teams_with_long_loops(emulator):
    loss = random_loss(random_logits(1, 16384, 203)).check(emulator)
    assert loss.launches[0].blocks_x == 16384 * 8 // 256


@pytest.mark.parametrize(("rows", "sums"), [(16383, [1]), (16385, [2, 1]), (131073, [16, 1])])
def test_many_rows_are_summed_in_groups(emulator, rows, sums):
    loss = random_loss(random_logits(1, rows, 3), class_weight=torch.rand(3) + 0.5).check(emulator)
    assert [launch.blocks_x for launch in loss.launches[1:-1]] == sums


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_target_position_at_every_alignment(emulator, dtype):
    classes = 27
    logits = random_logits(classes, 8, classes, dtype=dtype)
    target = torch.arange(classes).repeat_interleave(8).view(classes, 8)
    Loss(logits, target, reduction="none").check(emulator)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("make_logits", [random_logits, classes_first])
def test_all_options_together(emulator, dtype, make_logits):
    loss = random_loss(make_logits(2, 7, 131, dtype=dtype), z_loss=0.01, softcap=3.0)
    loss.class_weight = loss.output(131).uniform_(0.5, 2)
    loss.token_weight = loss.output(2, 7).uniform_(0.5, 2)
    loss.token_weight[1, 0] = 0
    loss.check(emulator)


@pytest.mark.parametrize(
    "options",
    [{"smoothing": 0.0}, {"smoothing": 1.0}, {"normalizer": torch.tensor(37.0)}, {"softcap": 3.0}],
    ids=str,
)
def test_one_option_at_a_time(emulator, options):
    random_loss(random_logits(2, 3, 50), **options).check(emulator)


def test_the_ignored_index_can_be_a_class(emulator):
    Loss(random_logits(1, 3, 9), torch.tensor([[2, 0, 2]]), ignore_index=2).check(emulator)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_can_have_another_layout(emulator, layout):
    random_loss(LAYOUTS[layout]()).check(emulator, LAYOUTS["contiguous"]())
    random_loss(LAYOUTS["contiguous"]()).check(emulator, LAYOUTS[layout]())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place_writes_only_the_logits(emulator, layout):
    logits = LAYOUTS[layout]()
    whole = logits.new_empty(0).set_(logits.untyped_storage())
    expected = whole.clone()
    random_loss(logits).check(emulator, logits)
    expected.as_strided(logits.shape, logits.stride(), logits.storage_offset()).copy_(logits)
    assert torch.equal(whole, expected)


@pytest.mark.parametrize("stored", [(1, 1, 45), (2, 5, 1)], ids=str)
def test_expanded_logits(emulator, stored):
    random_loss(random_logits(*stored).expand(2, 5, 45)).check(emulator, torch.empty(2, 5, 45))


@pytest.mark.parametrize("make_logits", [random_logits, classes_first])
def test_masked_classes_and_poisoned_ignored_rows(emulator, make_logits):
    logits = make_logits(1, 5, 700)
    logits[0, 0, :600] = logits[0, 1, 3:] = logits[0, 2] = -math.inf
    logits[0, 3] = math.nan
    target = torch.tensor([[650, 1, IGNORED, IGNORED, 5]])
    Loss(logits, target, smoothing=0.0).check(emulator)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_poisoned_logit_spoils_its_own_row_only(emulator, poison):
    logits = random_logits(1, 3, 700)
    logits[0, 0, 300] = logits[0, 1, 5] = poison
    loss = Loss(logits, torch.tensor([[5, 5, 5]]), reduction="none", smoothing=0.0)
    assert loss.forward(emulator).isnan().tolist() == [[True, True, False]]


def test_large_and_confident_logits_keep_their_digits(emulator):
    logits = random_logits(1, 2, 700) + 1e4
    logits[0, 1, 300] += 25
    loss = Loss(logits, torch.tensor([[4, 300]]), reduction="none", smoothing=0.0)
    expected, *_ = loss.in_float64(torch.ones(1, 2))
    assert expected[0, 1] < 1e-6
    torch.testing.assert_close(loss.forward(emulator).double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-7), (torch.bfloat16, 3e-6)])
def test_a_tiny_loss_is_accurate_in_proportion(emulator, dtype, tolerance):
    logits = torch.zeros(1, 1, 100, dtype=dtype)
    logits[0, 0, 50] = 30
    loss = Loss(logits, torch.tensor([[50]]), smoothing=0.0).forward(emulator)
    assert loss.item() == pytest.approx(99 * math.exp(-30), rel=tolerance, abs=0)


def test_scaling_comes_before_rounding(emulator):
    loss = Loss(torch.zeros(1, 1, 32000, dtype=torch.float16), torch.tensor([[0]]), smoothing=0.0)
    loss.normalizer = torch.tensor(4096.0)
    loss.forward(emulator)
    loss.backward(emulator, torch.tensor(65536.0), loss.logits)
    assert (loss.logits[0, 0, 1:] == 5e-4).all()


@pytest.mark.parametrize("rows", [0, 3])
def test_no_counted_rows(emulator, rows):
    loss = Loss(random_logits(1, rows, 9), torch.full((1, rows), IGNORED))
    assert loss.forward(emulator).isnan()
    loss.backward(emulator, torch.tensor(1.0), loss.logits)
    assert not loss.logits.any()
    loss.reduction = "sum"
    assert loss.forward(emulator) == 0


@pytest.mark.parametrize("bad", [-1, 9, 2**40, -(2**63)])
def test_a_bad_target_fails_an_assertion_before_it_is_an_index(emulator, bad):
    loss = Loss(random_logits(1, 2, 9), torch.tensor([[0, bad]]), class_weight=torch.ones(9))
    with pytest.raises(EmulationError, match=r"Assertion .* a target is out of bounds"):
        loss.forward(emulator)
