import math
from dataclasses import dataclass, field

import pytest
import torch
from torch import Tensor

from tests.cuda.emulator import DTYPE_CODES, FLOATS, EmulationError, at_offset, lead_is_intact

IGNORED = -100
REDUCTIONS = ["none", "mean", "sum"]


@dataclass
class Loss:
    """One call, on (outer, inner, classes) logits."""

    logits: Tensor
    target: Tensor
    reduction: str = "mean"
    smoothing: float = 0.1
    z_loss: float = 0.0
    softcap: float = 0.0
    class_weight: Tensor | None = None
    token_weight: Tensor | None = None
    normalizer: Tensor | None = None
    ignore_index: int = IGNORED
    launches: list = field(default_factory=list)

    def output(self, *shape):
        dtype = torch.promote_types(self.logits.dtype, torch.float32)
        return torch.full(shape, math.nan, dtype=dtype)

    def _input(self):
        _, inner, classes = self.logits.shape
        layout = (self.target.numel(), max(inner, 1), classes, *self.logits.stride())
        code = DTYPE_CODES[self.logits.dtype]
        return self.logits, code, *layout, self.target, self.class_weight, self.softcap

    def forward(self, emulator):
        row_loss = self.output(*self.target.shape)
        loss = None if self.reduction == "none" else self.output()
        self.saved = (self.output(4, self.target.numel()), self.output())
        self.launches += emulator.launches(
            "cross_entropy_forward",
            *self._input(),
            *(self.token_weight, self.normalizer, self.ignore_index),
            *(REDUCTIONS.index(self.reduction), self.smoothing, self.z_loss),
            *(row_loss, self.saved[0], loss, self.saved[1]),
        )
        return row_loss if loss is None else loss

    def backward(self, emulator, upstream, grad):
        arguments = (*self._input(), *self.saved, upstream, upstream.dim() > 0, grad)
        self.launches += emulator.launches("cross_entropy_backward", *arguments, *grad.stride())

    def in_float64(self, upstream):
        """The loss and its gradient from the definition, and the size of each row's terms."""
        leaf = self.logits.double().clone().requires_grad_()
        tokens = (self.target != self.ignore_index).double()
        tokens *= 1 if self.token_weight is None else self.token_weight
        target = self.target.where(tokens != 0, 0)
        weights = leaf.new_ones(leaf.shape[-1]) if self.class_weight is None else self.class_weight
        weights = weights.double()

        logits = leaf.where(tokens[..., None] != 0, 0)
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        surprise = -logits.log_softmax(-1)
        loss = (
            (1 - self.smoothing) * weights[target] * surprise.gather(-1, target[..., None])[..., 0]
        )
        if self.smoothing:
            loss = loss + self.smoothing * (weights * surprise).mean(-1)
        rows = loss + self.z_loss * logits.logsumexp(-1) ** 2
        loss = tokens * rows
        if self.reduction != "none":
            loss = loss.sum()
        if self.reduction == "mean":
            counted = (tokens * weights[target]).sum()
            loss = loss / (counted if self.normalizer is None else self.normalizer)
        grad, row_factor = torch.autograd.grad(loss, (leaf, rows), upstream.double())
        # The smoothing term is subtracted from the softmax's, and can cancel it in a whole row.
        uniform = row_factor * self.smoothing * weights.max() / len(weights)
        return loss.detach(), grad, grad.abs().amax(-1) + uniform

    def check(self, emulator, grad=None):
        if grad is None:
            grad = torch.empty_like(self.logits)
        if grad is not self.logits:
            grad.fill_(math.nan)
        loss = self.forward(emulator)
        upstream = torch.rand_like(loss) + 0.5
        expected_loss, expected_grad, term_size = self.in_float64(upstream)
        self.backward(emulator, upstream, grad)

        arithmetic, stored = 32 * torch.finfo(loss.dtype).eps, torch.finfo(grad.dtype)
        torch.testing.assert_close(loss.double(), expected_loss, rtol=arithmetic, atol=0)
        bound = arithmetic * term_size[..., None]
        bound = bound + stored.eps / 2 * (expected_grad.abs() + stored.tiny)
        assert ((grad.double() - expected_grad).abs() <= bound).all()
        return self


def random_logits(*shape, dtype=torch.float32):
    return (2 * torch.randn(shape, dtype=torch.float64)).to(dtype)


def random_loss(logits, **options):
    """Targets lie in the head, the tail and the body, and every fifth row is ignored."""
    target = torch.randint(logits.shape[-1], logits.shape[:-1])
    flat = target.view(-1)
    flat[1::5], flat[2::5], flat[3::5] = 0, logits.shape[-1] - 1, IGNORED
    return Loss(logits, target, **options)


def classes_first(batch, pixels, classes, dtype=torch.float32):
    return random_logits(batch, classes, pixels, dtype=dtype).transpose(1, 2)


@pytest.mark.parametrize("team", [1, 2, 4, 8, 16, 32, 64, 128, 256, 512])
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
    assert loss.launches[-1].blocks_y > 1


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


LAYOUTS = {
    "contiguous": lambda: random_logits(2, 5, 45, dtype=torch.bfloat16),
    "unaligned": lambda: at_offset(random_logits(2, 5, 45, dtype=torch.bfloat16), 1),
    "shifted": lambda: random_logits(2, 6, 45, dtype=torch.bfloat16)[:, :-1],
    "every other class": lambda: random_logits(2, 5, 89, dtype=torch.bfloat16)[..., ::2],
    "classes first": lambda: classes_first(2, 5, 45, torch.bfloat16),
}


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
