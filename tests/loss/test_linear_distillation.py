"""``linear_distillation_loss`` against float64 and TRL, and under torch's wrappers."""

import math
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from pyutils import distillation_loss, linear_cross_entropy, linear_distillation_loss
from pyutils.ops.linear_chunks import ChunkPlan
from support.distillation import textbook_losses
from support.memory import extra_peak_bytes
from support.ranks import run_ranks
from tests.loss.cases import assert_opcheck, known_distillations, layer, matmul_flops
from tests.loss.reference import assert_rounded, loss_and_grads

BETAS = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


def fused(input, weight, bias, teacher, **options):
    biases = {"linear_bias": bias, "teacher_bias": teacher[2]}
    return linear_distillation_loss(input, weight, *teacher[:2], **biases, **options)


def unfused(
    input, weight, bias, teacher, *, token_weight=None, normalizer=None, reduction="mean", **options
):
    teacher = F.linear(*(None if x is None else x.detach().to(input.dtype) for x in teacher))
    losses = textbook_losses(F.linear(input, weight, bias), teacher, **options)
    shares = torch.ones_like(losses) if token_weight is None else token_weight
    if reduction == "none":
        return losses * shares
    return (losses * shares).sum() / (1 if reduction == "sum" else normalizer or shares.sum())


@settings(max_examples=60)
@given(
    options=st.fixed_dictionaries(
        {
            "beta": st.sampled_from([0.0, 0.1, 0.5, 1.0]),
            "temperature": st.sampled_from([1.0, 0.5, 2.0]),
            "teacher_temperature": st.sampled_from([None, 0.04]),
            "softcap": st.sampled_from([None, 2.0]),
            "teacher_softcap": st.sampled_from([None, 3.0]),
            "reduction": st.sampled_from(["none", "mean", "sum"]),
        }
    ),
    plan=st.fixed_dictionaries(
        {"chunk_size": st.sampled_from([None, 1, 4]), "drop_ignored": st.booleans()}
    ),
    rows=st.lists(st.integers(1, 6), max_size=3),
    classes=st.sampled_from([2, 17, 300]),
    weighted=st.booleans(),
    dtype=st.sampled_from([torch.float64, torch.float32]),
)
def test_against_float64(device, backend, options, plan, rows, classes, weighted, dtype):
    torch.manual_seed(0)
    student, teacher = layer(device, rows, 6, classes, dtype), layer(device, rows, 9, classes)
    if weighted:
        tokens = torch.randint(3, rows, device=device) / 2
        tokens.view(-1)[0] = 1
        normalizer = 7.0 if options["reduction"] == "mean" and len(rows) == 2 else None
        options = {**options, "token_weight": tokens, "normalizer": normalizer}
    actual = loss_and_grads(fused, student, teacher, **plan, **options)
    exact = loss_and_grads(unfused, [x.double() for x in student], teacher, **options)
    for ours, theirs in zip(actual, exact, strict=True):
        assert_rounded(ours, theirs, dtype, 64, cancelled=1.0)


@known_distillations
def test_known_values(device, backend, beta, temperature, loss, grad):
    student, teacher = torch.tensor([[2.0, 1, 0, -1], [0, 2, 0, 1]], device=device)
    eye, options = torch.eye(4, device=device), {"beta": beta, "temperature": temperature}
    actual = linear_distillation_loss(student.requires_grad_(), eye, teacher, eye, **options)
    actual.backward()
    assert [actual.item(), *student.grad.tolist()] == pytest.approx([loss, *grad], abs=1e-6)


@pytest.mark.slow
@BETAS
def test_against_trl(backend, beta):
    theirs = pytest.importorskip("trl.kernels.chunked_divergence").ChunkedDivergenceFunction.apply
    student, teacher = (layer("cpu", (40,), width, 700, torch.float32) for width in (16, 24))
    options = {"beta": beta, "temperature": 0.7, "softcap": 5.0, "teacher_softcap": 8.0}
    assert_close(
        loss_and_grads(fused, student, teacher, chunk_size=16, **options),
        loss_and_grads(
            lambda *x: theirs(*x, *teacher, beta, 0.7, 1.0, 5.0, 1.0, 8.0)[0].mean(), student
        ),
    )


@BETAS
def test_equal_and_nearly_equal_heads(device, backend, beta):
    student = layer(device, (300,), 8, 50, torch.float32)
    assert not any(x.any() for x in loss_and_grads(fused, student, student, beta=beta))

    logits, eye = torch.randn(5, 50, device=device), torch.eye(50, device=device)
    teacher = (logits + 1e-5 * torch.randn_like(logits), eye, None)
    ours = loss_and_grads(fused, [logits], eye, None, teacher, beta=beta)[1]
    exact = loss_and_grads(unfused, [logits.double()], eye.double(), None, teacher, beta=beta)[1]
    assert (ours - exact).norm() <= 1e-4 * exact.norm()


@BETAS
def test_logits_of_ten_thousand(device, backend, beta):
    logits, teacher = 1e4 + torch.randn(2, 5, 50, device=device)
    eye = torch.eye(50, device=device)
    ours = loss_and_grads(fused, [logits], eye, None, (teacher, eye, None), beta=beta)
    wide = ([logits.double()], eye.double(), None, (teacher, eye, None))
    for actual, exact in zip(ours, loss_and_grads(unfused, *wide, beta=beta), strict=True):
        assert_rounded(actual, exact, torch.float32)


@BETAS
@pytest.mark.parametrize("drop_ignored", [False, True])
def test_masked_classes_and_nan_in_a_row_of_weight_0(device, backend, beta, drop_ignored):
    student, teacher = layer(device), layer(device, width=4)
    options = {"beta": beta, "token_weight": torch.arange(11, device=device) != 4}

    def without_the_last_classes(input, weight, bias):
        kept = (teacher[0], teacher[1][:-3], teacher[2][:-3])
        return unfused(input, weight[:-3], bias[:-3], kept, **options)

    expected = loss_and_grads(without_the_last_classes, student)
    for input, _, bias in (student, teacher):
        input[4], bias[-3:] = math.nan, -math.inf
    plan = {"chunk_size": 4, "drop_ignored": drop_ignored}
    assert_close(loss_and_grads(fused, student, teacher, **plan, **options), expected)


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_counted_tokens(device, backend, tokens):
    student, teacher = layer(device, (tokens,)), layer(device, (tokens,))
    options = {"token_weight": torch.zeros(tokens, device=device), "normalizer": 0}
    assert not any(x.any() for x in loss_and_grads(fused, student, teacher, **options))


@BETAS
def test_gradcheck(device, backend, beta):
    student, teacher = (
        [x.requires_grad_() for x in layer(device, (4,), 3, 5)],
        layer(device, (4,), 2, 5),
    )
    tokens = torch.tensor([1, 0, 2, 0.5], dtype=torch.float64, device=device)

    def loss(input, weight, bias, tokens):
        return fused(input, weight, bias, teacher, beta=beta, chunk_size=2, token_weight=tokens)

    assert torch.autograd.gradcheck(loss, [*student, tokens], check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, [*student, tokens], fast_mode=True)
    expected = torch.func.grad(unfused)(*student, teacher, beta=beta, token_weight=tokens)
    assert_close(torch.func.grad(loss)(*student, tokens), expected)
    assert torch.autograd.gradcheck(loss, [*student, tokens.requires_grad_()])


@pytest.mark.slow
@pytest.mark.parametrize("reduced", [False, True])
def test_opcheck(device, reduced):
    student = [x.requires_grad_() for x in layer(device, dtype=torch.bfloat16)]
    teacher, weights = layer(device, width=4), torch.arange(11.0, device=device) % 3
    tokens = (weights, weights != 0, *([weights.clone(), weights.sum()] if reduced else [None] * 2))
    plan = ChunkPlan(4, True, *[reduced] * 3)
    arguments = (*student, *teacher, *tokens, *plan, None, 0.5, 2.0, 1.0, 0.0, 3.0)
    assert_opcheck(torch.ops.pyutils.linear_distillation, *arguments)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_teacher_gets_no_gradient_and_may_run_in_inference_mode(device, backend, reduction):
    student, teacher = layer(device), [x.requires_grad_() for x in layer(device)]
    assert not fused(*student, teacher).requires_grad
    expected = loss_and_grads(unfused, student, teacher, reduction=reduction)
    with torch.inference_mode():
        teacher[0] = teacher[0] * 1
    assert_close(loss_and_grads(fused, student, teacher, reduction=reduction), expected)


def test_a_teacher_that_changes_before_backward_needs_it(device, backend):
    student = [x.requires_grad_() for x in layer(device)]
    for change, message in [
        (lambda weight: weight.mul_(2), "modified by an inplace"),
        (lambda weight: weight.untyped_storage().resize_(0), "freed"),
    ]:
        losses = fused(*student, teacher := layer(device), reduction="none")
        change(teacher[1])
        with pytest.raises((RuntimeError, ValueError), match=message):
            losses.sum().backward()


@pytest.mark.parametrize(("learned", "products"), [((0, 1), 3), ((0,), 2), ((), 1)])
def test_frozen_weights_and_rows_of_weight_0_cost_nothing(native_backend, learned, products):
    student = [x.requires_grad_(i in learned) for i, x in enumerate(layer("cpu"))]
    teacher, tokens = layer("cpu", width=9), torch.arange(11) < 3

    def step():
        loss = fused(*student, teacher, token_weight=tokens)
        return loss.backward() if learned else loss

    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        counted = matmul_flops(step)
    left = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}  # the first factor's position
    factors = [e.input_shapes[left[e.name] :] for e in profiler.events() if e.name in left]
    ran = sum(2 * math.prod(first) * second[1] for first, second, *_ in factors)
    assert counted == ran == 2 * 3 * 17 * (9 + products * 6)


@BETAS
def test_needs_a_fifth_of_eager_memory(device, backend, beta):
    student, teacher = (layer(device, (2048,), 32, 2000, torch.float32) for _ in range(2))
    ours, eager = (
        extra_peak_bytes(lambda f=f: loss_and_grads(f, student, teacher, beta=beta), device)
        for f in (fused, unfused)
    )
    assert ours <= min(eager / 5, 2048 * 2000 * 4 * 0.6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("chunk_size", [None, 5])
def test_autocast_and_loss_scaling(device, backend, dtype, chunk_size):
    student, teacher = (layer(device, (24,), 16, 500, torch.float32) for _ in range(2))

    def scaled(function, **options):
        # Unscaled, every gradient of the logits here is too small for float16.
        return lambda *x: 2.0**24 * function(*x, teacher, beta=0.5, normalizer=2.0**26, **options)

    exact = loss_and_grads(scaled(unfused), [x.double() for x in student])
    autocast = torch.autocast(device, dtype)
    actual = loss_and_grads(autocast(scaled(fused, chunk_size=chunk_size)), student)
    for ours, theirs in zip(actual, exact, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() <= torch.finfo(dtype).eps * theirs.norm()


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_graph(device, compiling_backend, reduction):
    backend = "inductor" if (compiling_backend, reduction) == ("native", "mean") else "aot_eager"
    compiled = torch.compile(fused, fullgraph=True, backend=backend)
    for rows in [(2, 5), (3, 7)]:
        student, teacher = layer(device, rows), layer(device, rows, 4)
        tokens = (torch.rand(rows, device=device) < 0.7).double()
        options = {"beta": 0.5, "token_weight": tokens, "reduction": reduction}
        assert_close(*(loss_and_grads(f, student, teacher, **options) for f in (compiled, unfused)))


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body, self.head = nn.Linear(5, width), nn.Linear(width, 17)

    def forward(self, x, teacher=None, loss=fused, **options):
        head = (self.body(x).tanh(), self.head.weight, self.head.bias)
        return head if teacher is None else loss(*head, teacher, beta=0.5, **options).mean()


def _data_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    student, teacher, batches = Model(6), Model(8).requires_grad_(False), torch.randn(2, 7, 5)
    whole = deepcopy(student)
    whole(batches, teacher(batches), unfused).backward()
    expected, batch = [p.grad for p in whole.parameters()], batches[dist.get_rank()]

    replicated = nn.parallel.DistributedDataParallel(deepcopy(student))
    replicated(batch, teacher(batch), chunk_size=3).backward()
    assert_close([p.grad for p in replicated.parameters()], expected)

    mesh = init_device_mesh("cpu", (2,))
    for model in (student, teacher):
        fully_shard(model.body, mesh=mesh)
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
    hidden, head = teacher(batch)[0], teacher.head
    with pytest.raises(TypeError, match=r"FSDP2.*teacher_weight.full_tensor\(\)"):
        fused(*whole(batch), (hidden, head.weight, head.bias))
    gathered = (hidden, head.weight.full_tensor(), head.bias.full_tensor())
    for reduction in ("mean", "none"):
        student.zero_grad()
        student(batch, gathered, chunk_size=3, reduction=reduction).backward()
        assert_close([p.grad.full_tensor() for p in student.parameters()], expected)


@pytest.mark.slow
def test_ddp_and_fsdp2():
    run_ranks(_data_parallel)


def test_recipe_with_the_hard_label_loss(device, backend):
    student, teacher = layer(device)[:2], layer(device, width=9)[:2]
    labels = torch.tensor([-100, 3, -100, *range(8)], device=device)

    def ours(hidden, weight):
        soft = linear_distillation_loss(
            hidden, weight, *teacher, temperature=2.0, token_weight=labels != -100
        )
        return 0.5 * 2.0**2 * soft + 0.5 * linear_cross_entropy(hidden, weight, labels)

    def plain(hidden, weight):
        logits, kept = F.linear(hidden, weight), labels != -100
        wanted = (F.linear(*teacher)[kept] / 2).softmax(-1)
        soft = F.kl_div((logits[kept] / 2).log_softmax(-1), wanted, reduction="batchmean")
        return 0.5 * 2.0**2 * soft + 0.5 * F.cross_entropy(logits, labels)

    assert_close(loss_and_grads(ours, student), loss_and_grads(plain, student))


def test_recipe_for_padded_vocabularies(device, backend):
    student, (hidden, weight, _) = layer(device, classes=16)[:2], layer(device, classes=24)

    def plain(x, w):
        return textbook_losses(F.linear(x, w)[:, :13], F.linear(hidden, weight)[:, :13]).mean()

    ours = loss_and_grads(
        lambda x, w: linear_distillation_loss(x, w[:13], hidden, weight[:13]), student
    )
    assert_close(ours, loss_and_grads(plain, student))


def test_recipe_for_dino(device, backend):
    student, (hidden, weight, center) = layer(device)[:2], layer(device)
    wanted = ((F.linear(hidden, weight) - center) / 0.04).softmax(-1)
    options = {"temperature": 0.1, "teacher_temperature": 0.04}

    def dino(*head):
        return -(wanted * (F.linear(*head) / 0.1).log_softmax(-1)).sum(-1).mean()

    loss, *grads = loss_and_grads(dino, student)
    for ours in (
        lambda *x: linear_distillation_loss(*x, hidden, weight, teacher_bias=-center, **options),
        lambda *x: distillation_loss(F.linear(*x), F.linear(hidden, weight) - center, **options),
    ):
        entropy = torch.special.entr(wanted).sum(-1).mean()
        assert_close(loss_and_grads(ours, student), (loss - entropy, *grads))
    assert_close(F.linear(hidden.mean(0), weight), F.linear(hidden, weight).mean(0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher_weight": torch.zeros(7, 2)}, ValueError, r"5 classes.*teacher_weight\[:5\]"),
        ({"teacher_weight": torch.zeros(5, 4)}, ValueError, r"teacher_weight.*\(classes, 2\)"),
        ({"teacher_weight": torch.zeros(5, 2).half()}, TypeError, "teacher_weight.*teacher_input"),
        ({"teacher_input": torch.zeros(4, 2)}, ValueError, r"teacher_input.*\(4, 2\)"),
        ({"teacher_input": [0.0]}, TypeError, "teacher_input.*list"),
        ({"teacher_bias": torch.zeros(4)}, ValueError, r"teacher_bias.*\(5,\)"),
        ({"token_weight": torch.ones(2)}, ValueError, "token_weight"),
        ({"beta": 1.5}, ValueError, "beta"),
        ({"teacher_temperature": 0}, ValueError, "teacher_temperature"),
        ({"reduction": "batchmean"}, ValueError, "reduction"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    student = {"input": torch.zeros(3, 4), "linear_weight": torch.zeros(5, 4)}
    teacher = {"teacher_input": torch.zeros(3, 2), "teacher_weight": torch.zeros(5, 2)}
    with pytest.raises(error, match=message):
        linear_distillation_loss(**{**student, **teacher, **change})
