"""``cross_entropy`` against float64, over shapes, layouts, dtypes and options."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyutils import cross_entropy
from pyutils.ops import native
from support.memory import extra_peak_bytes
from tests.loss.cases import VIEWS, in_full_precision, option_sets, roundings_of_torch, with_tensors
from tests.loss.reference import DTYPES, assert_rounded, loss_and_grads, reference_loss


def check(backend, logits, target, roundings=16, **options):
    result = in_full_precision(backend, logits)
    loss, grad = loss_and_grads(cross_entropy, [logits], target, **options, **result)
    exact_loss, exact_grad = loss_and_grads(reference_loss, [logits.double()], target, **options)
    assert_rounded(loss, exact_loss, result["dtype"], roundings)
    smoothing_term = options["label_smoothing"] / logits.numel()
    assert_rounded(grad, exact_grad, logits.dtype, roundings, cancelled=smoothing_term)


def in_long_double(logits, target, smoothing):
    """On wide rows, torch's float64 is itself out by hundreds of units in the last place."""
    x = logits.cpu().double().numpy().astype(np.longdouble)
    x -= x.max(1, keepdims=True)
    log_probs = x - np.log(np.exp(x).sum(1, keepdims=True))
    wanted = np.full_like(x, smoothing) / x.shape[1]
    wanted[np.arange(len(x)), target.cpu().numpy()] += 1 - np.longdouble(smoothing)
    results = -(wanted * log_probs).sum(), np.exp(log_probs) - wanted
    return [torch.tensor(result.astype(np.float64), device=logits.device) for result in results]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("class_dim", [1, 0])
@pytest.mark.parametrize("classes", [1000, 4096, 4097, 12289])
def test_wide_rows(device, backend, dtype, class_dim, classes):
    logits = (3 * torch.randn(5, classes)).to(device, dtype)
    target = torch.tensor([0, 17, classes // 2, classes - 2, classes - 1], device=device)
    laid_out = logits if class_dim == 1 else logits.T.contiguous().T
    options = {"label_smoothing": 0.1, "reduction": "sum", **in_full_precision(backend, logits)}
    loss, grad = loss_and_grads(cross_entropy, [laid_out], target, **options)
    exact_loss, exact_grad = in_long_double(logits, target, 0.1)
    roundings = 16
    if backend == "python":
        wide = laid_out.to(options.pop("dtype"))
        theirs = loss_and_grads(F.cross_entropy, [wide], target, **options)
        roundings = roundings_of_torch(theirs, (exact_loss, exact_grad / 2))
    assert_rounded(loss, exact_loss, in_full_precision(backend, logits)["dtype"], roundings)
    assert_rounded(grad, exact_grad / 2, dtype, roundings)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("class_dim", [-1, 0])
def test_every_tail(device, backend, dtype, class_dim):
    for classes in [*range(1, 36), 63, 64, 65, 129]:
        rows = 19 if classes > 35 else 3 * classes + 250 * (classes % 5 == 0)
        shape = (rows, classes) if class_dim == -1 else (classes, rows)
        logits = (3 * torch.randn(shape)).to(device, dtype)
        target = torch.randint(classes, (rows,), device=device)
        target[:3] = torch.tensor([0, classes - 1, -100])
        check(backend, logits, target, label_smoothing=0.1, class_dim=class_dim, reduction="none")


@settings(max_examples=150)
@given(
    options=option_sets(),
    rows=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    classes=st.sampled_from([2, 5, 8, 21, 70, 4100]),
    class_dim=st.integers(0, 3),
    view=st.sampled_from(list(VIEWS)),
    dtype=st.sampled_from(DTYPES),
)
def test_option_combinations(device, backend, options, rows, classes, class_dim, view, dtype):
    torch.manual_seed(0)
    class_dim = min(class_dim, len(rows))
    shape = (*rows[:class_dim], classes, *rows[class_dim:])
    logits = VIEWS[view](lambda size: (2 * torch.randn(size)).to(device, dtype), shape)
    target, options = with_tensors(options, rows, classes, device)
    check(backend, logits, target, 64, class_dim=class_dim, **options)


@settings(max_examples=12)
@given(option_sets(), st.sampled_from([3, 9]))
def test_gradcheck(device, backend, options, classes):
    torch.manual_seed(0)
    logits = torch.randn(4, classes, dtype=torch.float64, device=device, requires_grad=True)
    target, options = with_tensors(options, (4,), classes, device)

    def loss(x):
        return cross_entropy(x, target, **options)

    assert torch.autograd.gradcheck(loss, logits, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, logits, fast_mode=True)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(5,), (4, 5), (2, 5, 3), (2, 5, 3, 4), (0, 5), (2, 5, 0)])
@pytest.mark.parametrize("probabilities", [False, True])
def test_equals_torch(device, backend, reduction, shape, probabilities):
    logits = torch.randn(shape, dtype=torch.float64, device=device)
    rows = (shape[0], *shape[2:]) if len(shape) > 1 else ()
    target = torch.randint(5, rows, device=device)
    if probabilities:
        target = torch.randn_like(logits).softmax(min(len(rows), 1))
    weight = torch.rand(5, dtype=torch.float64, device=device)
    for options in ({}, {"weight": weight, "label_smoothing": 0.2}):
        ours, theirs = (
            loss_and_grads(function, [logits], target, reduction=reduction, **options)
            for function in (cross_entropy, F.cross_entropy)
        )
        assert_close(ours, theirs, equal_nan=True)


def test_one_hot_probabilities_agree_with_indices(device, backend):
    logits = torch.randn(6, 9, dtype=torch.float64, device=device)
    logits[0, 8] = -math.inf
    target = torch.randint(8, (6,), device=device)
    options = {"z_loss": 0.1, "token_weight": torch.arange(6, device=device).flip(0)}
    for more in ({}, {"softcap": 3, "label_smoothing": 0.1, "normalizer": 2}):
        soft, hard = (
            loss_and_grads(cross_entropy, [logits], form, **options, **more)
            for form in (F.one_hot(target, 9).double(), target)
        )
        assert_close(soft, hard)


@pytest.mark.parametrize(
    ("offset", "scale", "lead"), [(0, 1, 0), (0, 30, 0), (1e4, 1, 0), (-1e6, 4, 0), (0, 1, 20)]
)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [1000, 50257])
@pytest.mark.parametrize("strided", [False, True])
def test_as_accurate_as_torch(
    device, native_backend, offset, scale, lead, smoothing, classes, strided
):
    target = torch.randint(classes, (48,), device=device)
    logits = offset + scale * torch.randn(48, classes, device=device)
    logits = logits.T.contiguous().T if strided else logits
    logits[torch.arange(48), target] += lead
    options = {"label_smoothing": smoothing, "reduction": "none"}
    exact = loss_and_grads(F.cross_entropy, [logits.double()], target, **options)

    def errors(function):
        results = loss_and_grads(function, [logits], target, **options)
        return [(r - e).norm() / e.norm() for r, e in zip(results, exact, strict=True)]

    # Within one unit in the last place, which of the two is nearer is chance. CUDA documents 2
    # units for expf and 1 for logf, where the CPU's give 1 at most; a result goes through both.
    units = 1 + 2 + 1 if device == "cuda" else 1
    for ours, theirs in zip(errors(cross_entropy), errors(F.cross_entropy), strict=True):
        assert ours <= max(theirs, units * torch.finfo(torch.float32).eps)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("shape", [(256, 3000), (4, 21, 16, 16)])
def test_the_fallback_is_as_accurate_and_as_small_as_torch(
    device, monkeypatch, dtype, smoothing, probabilities, shape
):
    monkeypatch.setattr(native, "backend", "python")
    logits = (3 * torch.randn(shape, device=device)).to(dtype)
    target = torch.randint(shape[1], logits[:, 0].shape, device=device)
    target[::3] = -100
    target = logits.flip(0).softmax(1) if probabilities else target
    options = {"label_smoothing": smoothing, "reduction": "none"}
    wide = target.double() if probabilities else target
    exact = loss_and_grads(F.cross_entropy, [logits.double()], wide, **options)

    def run(function):
        return loss_and_grads(function, [logits], target, **options)

    for ours, theirs, right in zip(run(cross_entropy), run(F.cross_entropy), exact, strict=True):
        assert ours.dtype == theirs.dtype
        last_rounding = torch.finfo(dtype).eps / 2 * right.norm()
        assert (ours - right).norm() <= (theirs - right).norm() + last_rounding
    if dtype != torch.float16 or not (smoothing or probabilities):  # those are widened
        ours, theirs = (
            extra_peak_bytes(lambda f=f: run(f), device) for f in (cross_entropy, F.cross_entropy)
        )
        assert ours <= theirs + 16 * logits[:, 0].numel()  # a few float32 values for each row


@pytest.mark.parametrize("classes", [2, 100])
def test_a_confident_row_keeps_its_tiny_loss(device, native_backend, classes):
    logits = torch.zeros(1, classes, device=device)
    logits[0, 1] = 30
    loss, grad = loss_and_grads(cross_entropy, [logits], torch.tensor([1], device=device))
    expected = (classes - 1) * math.exp(-30)
    assert loss.item() == pytest.approx(expected, rel=1e-6, abs=0)
    assert grad[0, 1].item() == pytest.approx(-0.5 * expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("classes", [3, 40, 9000])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
@pytest.mark.parametrize("step", [1, 2])
def test_non_finite_logits_act_as_in_torch(device, backend, classes, smoothing, value, step):
    logits = torch.randn(5, classes * step, dtype=torch.float64, device=device)[:, ::step]
    logits[0, 0] = logits[1, 1] = logits[2] = logits[3, 1:] = value
    target = torch.zeros(5, dtype=torch.int64, device=device)
    ours, theirs = (
        loss_and_grads(function, [logits], target, label_smoothing=smoothing, reduction="none")
        for function in (cross_entropy, F.cross_entropy)
    )
    assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("shape", [(3000, 37), (2, 100_000), (3, 21, 5000)])
def test_thread_count_does_not_change_the_result(native_backend, set_threads, shape):
    logits, target = torch.randn(shape), torch.randint(21, (shape[0], *shape[2:]))
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(loss_and_grads(cross_entropy, [logits], target, label_smoothing=0.1))
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
