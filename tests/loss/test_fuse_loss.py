"""Whatever a hand-written model does between its head and its loss, the result is the stock one."""

import copy
import io
import types
import warnings

import pytest
import torch
import torch._dynamo.testing
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pyutils
from pyutils import fuse_loss
from pyutils.loss import Fusion, _fusion
from tests.loss.cases import matmul_flops

pytestmark = pytest.mark.filterwarnings("error:fuse_loss")

CLASSES = 9


@pytest.fixture(autouse=True)
def _chunk_small_heads(request, monkeypatch):
    if getattr(request, "param", True):
        monkeypatch.setattr(_fusion, "FEWEST_LOGITS", 0)


at_both_sizes = pytest.mark.parametrize(
    "_chunk_small_heads", [True, False], ids=["large", "small"], indirect=True
)


@pytest.fixture
def may_warn():
    warnings.filterwarnings("ignore", "fuse_loss")


def flat_loss(logits, target, **options):
    target = target.flatten()[: logits.shape[:-1].numel()]
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), target, **options)


class Model(nn.Module):
    """``rest(model, logits, target)`` gives the loss."""

    def __init__(self, rest=None, classes=CLASSES):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(3, 5), nn.Linear(5, classes)
        self.shift = nn.Parameter(torch.randn(1, classes))
        self.gain = nn.Parameter(torch.tensor(1.3))
        self.rest = rest

    def forward(self, x, target=None):
        logits = self.head(self.body(x).tanh())
        if target is None:
            return logits, None
        return logits, self.rest(self, logits, target) if self.rest else flat_loss(logits, target)


def batch(length=4, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    target = torch.randint(7, (2, length), generator=generator)
    target[0, 1] = -100
    return torch.randn(2, length, 3, generator=generator).to(device), target.to(device)


def step(model, inputs=None):
    model.zero_grad()
    logits, loss = model(*inputs or batch())
    loss.sum().backward()
    return logits, (loss.detach(), [parameter.grad for parameter in model.parameters()])


def fused(rest=None, **options):
    model = Model(rest)
    return model, fuse_loss(model, head=model.head, **options)


def overwrite(x):
    x[..., 0] = 3.0
    return x * 2


def read_without_grad(x):
    with torch.no_grad():
        x.argmax(-1)
    return x


def change_after_use(x):
    doubled, view = x * 2, x.view(2, 4, -1)
    x.add_(torch.arange(CLASSES))
    return doubled + view


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


FOLLOWED = {
    "scales": lambda m, x: 3 * (x / 0.7) * -0.5,
    "softcap": lambda m, x: F.tanh(x / 2) * 2,
    "negative cap": lambda m, x: torch.tanh(x * 0.3) / -0.4,
    "bare tanh": lambda m, x: x.tanh(),
    "casts": lambda m, x: x.float().contiguous().to(x.device).to(dtype=torch.float32).clone(),
    "slices": lambda m, x: (x * 2)[:, 1:][..., :7][:1, :-1, :],
    "last position": lambda m, x: x[:, -1],
    "mask": lambda m, x: x[torch.tensor([[True, False, True, True]] * 2)],
    "chosen rows": lambda m, x: x[:, torch.tensor([0, 2]), 1:][None],
    "views": lambda m, x: x.flatten(0, 1).unsqueeze(0).view(4, 2, -1).transpose(0, 1),
    "bias": lambda m, x: (m.shift + x * 2) / 3 + m.shift[0],
    "learned scale": lambda m, x: (m.gain * (x * 2 + m.shift) / m.gain.exp().view(1)).tanh() * 3,
    "a tensor to all who ask": lambda m, x: x if isinstance(x, torch.Tensor) and len(x) else None,
}
COMPUTED = {
    "two tanh": lambda m, x: x.tanh().tanh(),
    "bias after a cap": lambda m, x: x.tanh() + m.shift,
    "zero": lambda m, x: x * 0,
    "factor for each class": lambda m, x: m.shift * x,
    "operators": lambda m, x: (1 - x) + (-x) ** 2 + (x > 0) + x,
    "in a list": lambda m, x: torch.cat([x, x * 2], dim=1)[:, 2:6],
    "by keyword": lambda m, x: torch.clamp(input=x, max=0.5),
    "chosen classes": lambda m, x: x[..., torch.arange(8).flip(0)],
    "classes regrouped": lambda m, x: x.view(-1, 12),
    "in place": lambda m, x: (x.mul_(3), x / 2)[1],
    "assignment": lambda m, x: overwrite(x),
    "changed after use": lambda m, x: change_after_use(x),
    "read without grad": lambda m, x: read_without_grad(x),
    "autograd.Function": lambda m, x: Cube.apply((x * m.gain + m.shift)[:, 1:].type_as(m.shift)),
    "NumPy": lambda m, x: x * float(x.detach().numpy().max()),
}


@pytest.mark.parametrize("name", FOLLOWED | COMPUTED)
@at_both_sizes
def test_equals_the_stock_model(name):
    def rest(model, logits, target):
        return flat_loss((FOLLOWED | COMPUTED)[name](model, logits), target)

    expected_logits, expected = step(Model(rest))
    model, _ = fused(rest)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            logits, actual = step(model)
            assert_close(actual, expected)
            assert_close(logits, None if name in FOLLOWED else expected_logits)
    assert [each.category.__name__ for each in caught] == ["PyutilsUserWarning"] * (
        name in COMPUTED
    )
    assert type(logits) in (torch.Tensor, type(None))


LOSSES = {
    "module": lambda m, x, t: nn.CrossEntropyLoss(label_smoothing=0.2)(x.flatten(0, 1), t.view(-1)),
    "class weights": lambda m, x, t: flat_loss(x, t, weight=torch.arange(1.0, 10).to(x.device)),
    "ignore_index": lambda m, x, t: flat_loss(x, t.clamp(min=-1), ignore_index=-1, reduction="sum"),
    "classes second": lambda m, x, t: F.cross_entropy(x.transpose(1, 2), t, reduction="none"),
    "permuted": lambda m, x, t: F.cross_entropy(x.permute(1, 2, 0) / 2, t.T),
    "shifted": lambda m, x, t: flat_loss(x[..., :-1, :].contiguous(), t[..., 1:]),
    "two": lambda m, x, t: flat_loss(x, t) + flat_loss(x / 2, t.flip(0)),
    "float64": lambda m, x, t: flat_loss(x.double(), t).float(),
}


@pytest.mark.parametrize("name", LOSSES)
@at_both_sizes
def test_the_arguments_of_the_models_loss_are_honoured(name, device):
    logits, actual = step(fused(LOSSES[name])[0].to(device), batch(device=device))
    assert logits is None
    assert_close(actual, step(Model(LOSSES[name]).to(device), batch(device=device))[1])


def with_options(model, logits, target):
    z = logits.flatten(0, 1)[target.flatten() >= 0].logsumexp(-1).square().mean()
    return flat_loss(logits, target, label_smoothing=0.1) + 0.01 * z * torch.is_grad_enabled()


@pytest.mark.parametrize("training", [True, False])
@at_both_sizes
def test_options_apply_in_either_mode_and_evaluation_has_no_z_loss(training):
    stock, (model, _) = Model(with_options), fused(z_loss=0.5)
    fuse_loss(model.train(training), head=model.head, label_smoothing=0.1, z_loss=0.01)
    assert_close(step(model), (None, step(stock)[1]))
    with torch.no_grad():
        assert_close(model(*batch()), stock(*batch()))
        assert type(model(*batch())[0]) is torch.Tensor


@pytest.mark.parametrize("name", ["two tanh", "assignment", "operators", "read without grad"])
@pytest.mark.parametrize("hooked", [False, True])
def test_options_apply_to_computed_logits(name, hooked):
    stock = Model(lambda m, x, t: with_options(m, COMPUTED[name](m, x), t))
    options = {"label_smoothing": 0.1, "z_loss": 0.01}
    model, _ = fused(lambda m, x, t: flat_loss(COMPUTED[name](m, x), t), **options)
    for each in (stock, model) * hooked:
        each.head.register_forward_hook(lambda module, args, logits: logits * 2)
    with pytest.warns(pyutils.PyutilsWarning, match="hooks" if hooked else "it calls"):
        assert_close(step(model), step(stock))


def test_probability_targets():
    def rest(model, logits, target, **options):
        return F.cross_entropy(logits[0], torch.ones(4, CLASSES).cumsum(1).softmax(1), **options)

    expected = step(Model(lambda *args: rest(*args, label_smoothing=0.1)))
    with pytest.warns(pyutils.PyutilsWarning, match="not over class indices"):
        assert_close(step(fused(rest, label_smoothing=0.1)[0]), expected)


def test_smoothing_in_both_places_is_refused():
    with pytest.raises(ValueError, match="given twice"):
        step(fused(LOSSES["module"], label_smoothing=0.1)[0])


def loss_outside(model):
    x, target = batch()
    return flat_loss(model(x)[0], target)


def loss_without_forward(model):
    x, target = batch()
    return flat_loss(model.head(model.body(x)), target)


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"z_loss": 0.1}])
@pytest.mark.parametrize("compute", [loss_outside, loss_without_forward])
def test_options_that_cannot_apply_raise_in_the_first_step(compute, options):
    model, handle = fused(**options)
    loss = compute(model)
    with pytest.raises(ValueError, match="cannot apply to Model"):
        loss.backward()
    handle.remove()
    compute(model).backward()


def test_a_loss_outside_the_model_is_right_and_warns():
    model, _ = fused()
    loss = loss_outside(model)
    assert torch.equal(loss, loss_outside(Model()))
    with pytest.warns(pyutils.PyutilsWarning, match="inside its forward"):
        loss.backward()


def test_a_call_with_no_labels_may_join_a_fused_step():
    model, _ = fused(label_smoothing=0.1)
    (loss_outside(model) + model(*batch())[1]).backward()
    assert model.head.weight.grad.any()


class Checkpointed(Model):
    def forward(self, x, target):
        hidden, options = self.body(x), {"use_reentrant": self.is_reentrant}
        if self.covers_head:
            return None, checkpoint(lambda h: flat_loss(self.head(h), target), hidden, **options)
        return None, checkpoint(flat_loss, self.head(hidden) / 2, target, **options)


@pytest.mark.usefixtures("may_warn")
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("covers_head", [False, True])
def test_a_checkpointed_loss_is_right(is_reentrant, covers_head):
    model = Checkpointed()
    model.is_reentrant, model.covers_head = is_reentrant, covers_head
    expected = step(model)
    fuse_loss(model, head=model.head)
    assert_close(step(model), expected)
    fuse_loss(model, head=model.head, label_smoothing=0.1)
    with pytest.raises(ValueError, match="cannot apply"):
        step(model)


def test_logits_that_are_kept_have_the_weights_of_their_step():
    def rest(model, logits, target):
        model.kept = types.SimpleNamespace(logits=logits * 2)
        return flat_loss(logits, target)

    stock, (model, _) = Model(rest), fused(rest)
    with pytest.warns(pyutils.PyutilsWarning, match="keeps them"):
        assert_close(step(model)[1], step(stock)[1])
    nn.init.zeros_(model.head.weight)
    assert torch.equal(model.kept.logits, stock.kept.logits)


def test_a_function_of_logits_that_were_changed_in_place_is_refused():
    model, _ = fused(lambda m, x, t: (x.mul_(2), Cube.apply(x))[1])
    with pytest.raises(RuntimeError, match="out of place"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step(model)


@pytest.mark.usefixtures("may_warn")
def test_logits_are_computed_once_while_they_are_read_and_fused_again_afterwards():
    def rest(model, logits, target):
        loss = flat_loss(logits, target)
        model.accuracy = model.accuracy and logits.argmax(-1).eq(target).sum() + 1
        return loss

    stock, (model, _) = Model(rest), fused(rest)
    stock.accuracy = model.accuracy = True
    first, second = (matmul_flops(lambda: step(model)) for _ in range(2))
    assert first > second == matmul_flops(lambda: step(stock))
    assert model.accuracy == stock.accuracy
    model.accuracy = None
    step(model)
    assert step(model)[0] is None


@at_both_sizes
def test_rows_with_no_label_skip_the_head():
    stock, model = Model(classes=4096), Model(classes=4096)
    fuse_loss(model, head=model.head)
    x, target = batch(length=512)
    target[:, 64:] = -100
    flops = [matmul_flops(lambda m=each: step(m, (x, target))) for each in (stock, model)]
    assert 0 < flops[1] < flops[0] / 6


@pytest.mark.parametrize("_chunk_small_heads", [False], indirect=True)
@pytest.mark.parametrize(("classes", "length"), [(4096, 4), (5, 2**17)], ids=["few", "narrow"])
def test_a_head_too_small_to_gain_is_not_chunked(classes, length, monkeypatch):
    monkeypatch.delattr(_fusion, "linear_cross_entropy")
    stock, model = Model(classes=classes), Model(classes=classes)
    fuse_loss(model, head=model.head)
    x, target = batch(length)
    inputs = x, target.clamp(max=classes - 1)
    assert_close(step(model, inputs), (None, step(stock, inputs)[1]))


@pytest.mark.parametrize("name", ["softcap", "bias", "two tanh"])
@pytest.mark.usefixtures("may_warn")
@at_both_sizes
def test_autocast(name, device):
    def rest(model, logits, target):
        logits = (FOLLOWED | COMPUTED)[name](model, logits)
        model.dtype = logits.dtype
        return flat_loss(logits, target)

    stock, model = Model(rest).to(device), fused(rest)[0].to(device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = (step(each, batch(device=device))[1] for each in (model, stock))
    assert_close(actual, expected, rtol=2e-2, atol=5e-3)
    assert model.dtype == stock.dtype


@pytest.mark.usefixtures("may_warn")
def test_torch_func():
    def gradients(model):
        def loss(parameters):
            return torch.func.functional_call(model, parameters, batch())[1]

        return torch.func.grad(loss)(dict(model.named_parameters()))

    assert_close(gradients(fused()[0]), gradients(Model()))


@pytest.mark.compiles
@pytest.mark.slow
def test_compiles_to_one_graph_for_every_length():
    def rest(model, logits, target, **options):
        return flat_loss((logits[:, :-1] + model.shift).tanh() * 3, target[:, 1:], **options)

    stock = Model(lambda *args: rest(*args, label_smoothing=0.1))
    model, handle = fused(rest, label_smoothing=0.1)
    torch.compiler.reset()
    backend = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    fullgraph = torch.__version__ >= "2.14"
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph, dynamic=True)
    counts = []
    for length in (12, 9, 7):
        assert_close(step(compiled, batch(length)), (None, step(stock, batch(length))[1]))
        counts.append(backend.frame_count)
    assert counts == [counts[0]] * 3 or not fullgraph
    assert handle.token_stats().entropy.shape == (2, 6)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.usefixtures("may_warn")
def test_a_compiled_loss_inside_an_eager_model():
    loss = torch.compile(flat_loss, backend="aot_eager")
    model, _ = fused(lambda model, logits, target: loss(logits, target))
    assert_close(step(model)[1], step(Model())[1])


@at_both_sizes
def test_token_stats():
    def rest(model, logits, target):
        return flat_loss((logits[:, :-1] / 2).tanh() * 2, target[:, 1:])

    model, handle = fused(rest, label_smoothing=0.1)
    with pytest.raises(RuntimeError, match="needs a fused step"):
        handle.token_stats()
    x, target = batch()
    step(model)
    log_probs = ((Model()(x)[0][:, :-1] / 2).tanh() * 2).log_softmax(-1).detach()
    target, counted = target[:, 1:], target[:, 1:] >= 0
    expected = (
        -F.nll_loss(log_probs.mT, target, reduction="none"),
        -(log_probs * log_probs.exp()).sum(-1) * counted,
        log_probs.argmax(-1).where(counted, -1),
    )
    assert_close(tuple(stats := handle.token_stats()), expected)
    assert not stats.log_prob.requires_grad
    torch.optim.AdamW(model.parameters(), fused=True).step()
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        handle.token_stats()


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_fused_and_independent(duplicate):
    model, handle = fused(label_smoothing=0.1, z_loss=0.01)
    step(model)
    twin = duplicate(model)
    handle.remove()
    nn.init.zeros_(model.head.weight)
    assert_close(step(twin), (None, step(Model(with_options))[1]))


def test_a_quiet_fusion_counts_its_calls_and_leaves_no_trace():
    model = Model()
    before = [dict(vars(module)) for module in model.modules()]
    fusion = Fusion(model, model.head, quiet=True)
    fusion.install(model)
    assert step(model)[0] is None
    loss_outside(model).backward()
    fusion.epilogue = lambda output: (output[0], flat_loss(output[0], batch()[1]))
    assert_close(model(batch()[0]), (None, Model()(*batch())[1]))
    fusion.remove(model)
    assert fusion.outcomes[None] == 2 and fusion.outcomes.total() == 3
    assert type(model) is Model and [vars(module) for module in model.modules()] == before


def test_refusals():
    model = Model()
    with pytest.raises(TypeError, match="needs head="):
        fuse_loss(model)
    with pytest.raises(TypeError, match="got Parameter"):
        fuse_loss(model, head=model.head.weight)
    with pytest.raises(ValueError, match="one of the layers of Model"):
        fuse_loss(model, head=nn.Linear(5, CLASSES))
    with pytest.raises(ValueError, match="z_loss"):
        fuse_loss(model, head=model.head, z_loss=-1)
