"""Probability targets, and smoothing that skips masked classes."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyutils import CrossEntropyLoss, LabelSmoothingCrossEntropy, cross_entropy
from support.memory import extra_peak_bytes
from tests.loss.cases import (
    VIEWS,
    assert_opcheck,
    in_full_precision,
    option_sets,
    roundings_of_torch,
    with_tensors,
)
from tests.loss.reference import DTYPES, assert_rounded, loss_and_grads, reference_soft_loss
from tests.versions import OP_ERROR


def check(backend, logits, target, roundings=16, **options):
    result = in_full_precision(backend, logits)
    loss, grad = loss_and_grads(cross_entropy, [logits], target, **options, **result)
    exact = loss_and_grads(reference_soft_loss, [logits.double()], target, **options)
    assert_rounded(loss, exact[0], result["dtype"], roundings, cancelled=1.0)
    assert_rounded(grad, exact[1], logits.dtype, roundings, cancelled=1 / logits.numel())


def soft_options(options, rows, classes, device):
    _, options = with_tensors(options, rows, classes, device)
    del options["ignore_index"]
    return options


def test_known_values(device, backend):
    logits = torch.tensor([[2.0, 1, 0, -1]], device=device)
    target = torch.tensor([[0.655, 0.025, 0.295, 0.025]], device=device)
    assert cross_entropy(logits, target).item() == pytest.approx(1.130190, abs=1e-6)
    assert cross_entropy(logits, 3 * target).item() == pytest.approx(3.390569, abs=2e-6)


@settings(max_examples=100)
@given(
    options=option_sets(),
    rows=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    classes=st.sampled_from([2, 5, 8, 21, 70, 4100]),
    class_dim=st.integers(0, 3),
    views=st.tuples(*[st.sampled_from(list(VIEWS))] * 2) | st.just(("contiguous", "shifted")),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 2),
    masks=st.booleans(),
)
def test_option_combinations(
    device, backend, options, rows, classes, class_dim, views, dtypes, masks
):
    torch.manual_seed(0)
    class_dim = min(class_dim, len(rows))
    shape = (*rows[:class_dim], classes, *rows[class_dim:])
    logits = VIEWS[views[0]](lambda size: (2 * torch.randn(size)).to(device, dtypes[0]), shape)
    # Rows of these do not sum to 1.
    target = VIEWS[views[1]](lambda size: (torch.rand(size) / classes).to(device, dtypes[1]), shape)
    if masks:
        masked = torch.rand(shape, device=device) < 0.3
        masked.select(class_dim, 0).fill_(False)
        logits, target = logits.masked_fill(masked, -math.inf), target.masked_fill(masked, 0)
    options = soft_options(options, rows, classes, device)
    check(backend, logits, target, 64, class_dim=class_dim, skip_masked=masks, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("class_dim", [-1, 0])
def test_every_tail(device, native_backend, dtype, class_dim):
    for classes in [*range(2, 35), 65, 4097, 12289]:
        rows = 5 if classes > 35 else 3 * classes + 250 * (classes % 11 == 0)
        shape = (rows, classes) if class_dim == -1 else (classes, rows)
        logits = (3 * torch.randn(shape)).to(device, dtype)
        target = torch.randn(shape, device=device).softmax(class_dim)
        check(
            native_backend,
            logits,
            target,
            64,
            label_smoothing=0.1,
            class_dim=class_dim,
            reduction="none",
        )


@pytest.mark.parametrize(("offset", "scale"), [(0, 30), (1e4, 1), (-1e6, 4)])
@pytest.mark.parametrize("step", [1, 2])
def test_logits_far_from_zero(device, backend, offset, scale, step):
    logits = (offset + scale * torch.randn(6, 9000 * step, device=device))[:, ::step]
    target, roundings = torch.randn_like(logits).softmax(1), 16
    options = {"label_smoothing": 0.1, "reduction": "none"}
    if backend == "python":
        exact = loss_and_grads(reference_soft_loss, [logits.double()], target, **options)
        theirs = loss_and_grads(F.cross_entropy, [logits], target, **options)
        roundings = roundings_of_torch(theirs, exact)
    check(backend, logits, target, roundings, **options)


@pytest.mark.parametrize("classes", [3, 40, 9000])
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
def test_non_finite_logits_act_as_in_torch(device, backend, classes, value):
    logits = torch.randn(5, classes, dtype=torch.float64, device=device)
    target = torch.randn_like(logits).softmax(1)
    logits[0, 0] = logits[1, -1] = logits[2] = logits[3, 1:] = value
    ours, theirs = (
        loss_and_grads(function, [logits], target, reduction="none")
        for function in (cross_entropy, F.cross_entropy)
    )
    assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("classes", [3, 40])
def test_rows_of_no_weight_leave_no_trace(device, backend, classes):
    logits, target = torch.rand(2, 2, classes, device=device)
    alone = loss_and_grads(cross_entropy, [logits[:1]], target[:1])
    logits[1] = target[1] = math.nan
    tokens = torch.tensor([1.0, 0], device=device)
    loss, grad = loss_and_grads(cross_entropy, [logits], target, token_weight=tokens)
    assert_close((loss, grad[:1]), alone)
    assert not grad[1].any()


@settings(max_examples=6)
@given(option_sets(), st.sampled_from([3, 9]))
def test_gradcheck(device, backend, options, classes):
    torch.manual_seed(0)
    logits, target = torch.rand(2, 3, classes, dtype=torch.float64, device=device)
    options = soft_options(options, (3,), classes, device)

    def loss(logits, target):
        return cross_entropy(logits, target, **options)

    inputs = (logits.requires_grad_(), target)
    assert torch.autograd.gradcheck(loss, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)
    assert torch.autograd.gradcheck(loss, (logits, target.requires_grad_()))
    assert torch.autograd.gradcheck(loss, (logits.detach(), target))


def test_learned_token_weights(device, backend):
    logits, target = torch.rand(2, 3, 9, dtype=torch.float64, device=device)
    tokens = torch.tensor([1, 0, 2.0], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x, w: cross_entropy(x, target, token_weight=w), (logits.requires_grad_(), tokens)
    )


@pytest.mark.parametrize(("inplace", "limit"), [(False, 1.05), (True, 0.05)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extra_memory(device, native_backend, dtype, inplace, limit):
    logits = torch.randn(256, 1000, device=device).to(dtype).requires_grad_()
    target = torch.rand(256, 1000, device=device)
    criterion = CrossEntropyLoss(label_smoothing=0.1, inplace_backward=inplace)
    peak = extra_peak_bytes(lambda: criterion(logits, target).backward(), device)
    assert 0 < peak <= limit * logits.nbytes


def test_inplace_backward(device, native_backend):
    logits, target = torch.rand(2, 4, 21, device=device)
    expected = loss_and_grads(cross_entropy, [logits], target, softcap=2)
    actual = loss_and_grads(cross_entropy, [logits], target, softcap=2, inplace_backward=True)
    assert_close((*actual, logits), (*expected, expected[1]), rtol=0, atol=0)


def test_opcheck(device):
    logits = torch.randn(2, 9, 3, device=device).bfloat16().movedim(1, -1)
    target, weight = torch.rand(2, 3, 9, device=device), torch.rand(9, device=device)
    rest = (target, weight, None, None, -100, 1, 0.1, 0.01, 5.0, True)
    assert_opcheck(torch.ops.pyutils.cross_entropy, logits.detach().requires_grad_(), *rest)
    loss, *saved = torch.ops.pyutils.cross_entropy(logits, *rest)
    rest = (logits, torch.ones_like(loss), target, weight, *saved, 5.0, True)
    assert_opcheck(torch.ops.pyutils.cross_entropy_backward_, logits.clone(), *rest)


def test_the_op_checks_probabilities(device, native_backend):
    logits = torch.zeros(2, 3, device=device)
    for target in (logits[:1], logits.half(), logits.double(), logits.int()):
        with pytest.raises(OP_ERROR, match="probabilities"):
            torch.ops.pyutils.cross_entropy(logits, target, None, None, None, -100, 1, 0, 0, 0)


def test_one_graph_when_compiled(device, compiling_backend):
    criterion = CrossEntropyLoss(label_smoothing=0.1, skip_masked=True)
    compiled = torch.compile(criterion, fullgraph=True, dynamic=True, backend="aot_eager")
    logits, target = torch.rand(2, 2, 9, 3, 4, device=device)
    assert_close(*(loss_and_grads(f, [logits], target) for f in (compiled, criterion)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, backend, dtype):
    logits = torch.randn(6, 50, device=device).to(dtype)
    target = torch.randn(6, 50, device=device).softmax(1)
    with torch.autocast(device, dtype):
        loss, grad = loss_and_grads(cross_entropy, [logits], target)
    expected = loss_and_grads(F.cross_entropy, [logits.float()], target)
    assert_close((loss, grad), (expected[0], expected[1].to(dtype)))


@pytest.mark.parametrize("function", [cross_entropy, F.cross_entropy])
def test_ignore_index_raises_as_in_torch(backend, function):
    logits, target = torch.rand(2, 5, 3)
    for index in (0, 255):
        with pytest.raises(RuntimeError, match="ignore_index is not supported for floating point"):
            function(logits, target, ignore_index=index)
    assert function(logits, target, ignore_index=-1) == function(logits, target)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_torchs_dtype(device, backend, autocast):
    logits, target = torch.rand(2, 5, 3, device=device)
    for first, second, third in product(DTYPES, DTYPES, [None, torch.float32]):
        weight = third and torch.rand(3, dtype=third, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            ours, theirs = (
                f(logits.to(first), target.to(second), weight)
                for f in (cross_entropy, F.cross_entropy)
            )
        assert ours.dtype == theirs.dtype, (first, second, third)


def test_a_sum_against_float32_probabilities_does_not_overflow_float16(device, backend):
    logits = torch.zeros(10_000, 1000, dtype=torch.float16, device=device)
    target = torch.full((1, 1000), 1e-3, device=device).expand_as(logits)
    loss = cross_entropy(logits, target, reduction="sum")
    assert_close(loss, torch.tensor(10_000 * math.log(1000), device=device))
    # torch rounds each log-probability to float16, and gives 69,062.
    assert_close(loss, F.cross_entropy(logits, target, reduction="sum"), rtol=2**-11, atol=0)


@pytest.mark.parametrize("shape", [(3000, 37), (2, 100_000), (3, 21, 5000)])
def test_thread_count_does_not_change_the_result(native_backend, set_threads, shape):
    logits, target = torch.randn(shape), torch.rand(shape)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(loss_and_grads(cross_entropy, [logits], target, label_smoothing=0.1))
    assert_close(*results, rtol=0, atol=0)


def test_skip_masked_known_values(device, backend):
    logits = torch.tensor([[0, 0, -math.inf]], device=device, requires_grad=True)
    for criterion in (
        LabelSmoothingCrossEntropy(0.1, skip_masked=True),
        CrossEntropyLoss(label_smoothing=0.1, skip_masked=True),
    ):
        loss = criterion(logits, torch.tensor([0], device=device))
        assert loss.item() == pytest.approx(0.693147, abs=1e-6)
        assert torch.autograd.grad(loss, logits)[0][0].tolist() == pytest.approx([-0.45, 0.45, 0])


@pytest.mark.parametrize("classes", [5, 40, 9000])
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_skip_masked_with_indices(device, backend, classes, softcap, dtype):
    logits = torch.randn(6, classes, device=device).to(dtype)
    logits[torch.rand_like(logits) < 0.4] = logits[0, : classes // 2] = logits[1] = -math.inf
    target = torch.randint(classes, (6,), device=device)
    logits[torch.arange(6), target] = 1
    options = {"label_smoothing": 0.2, "softcap": softcap, "reduction": "none", "skip_masked": True}
    for weight in (None, torch.rand(classes, device=device)):
        result = in_full_precision(backend, logits)
        loss, grad = loss_and_grads(cross_entropy, [logits], target, weight, **options, **result)
        one_hot = F.one_hot(target, classes)
        exact = loss_and_grads(reference_soft_loss, [logits.double()], one_hot, weight, **options)
        assert_rounded(loss, exact[0], result["dtype"], 64)
        assert_rounded(grad, exact[1], dtype, 64)
        assert not grad[logits.isneginf()].any()


def test_probabilities_made_in_inference_mode(backend):
    with torch.inference_mode():
        teacher = torch.tensor([[0.25, 0.75]])
    logits = torch.zeros(1, 2, requires_grad=True)
    cross_entropy(logits, teacher, label_smoothing=0.2).backward()
    torch.testing.assert_close(logits.grad, torch.tensor([[0.2, -0.2]]))
