"""``token_stats`` against float64, and under torch's compilers and transforms."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyutils import token_stats
from pyutils.ops import token_stats as ops
from pyutils.ops.token_stats_fallback import StatsOptions
from support.memory import extra_peak_bytes
from tests.loss.cases import VIEWS, assert_opcheck, roundings_of_torch
from tests.loss.reference import DTYPES, assert_rounded, reference_stats, stats_and_grads
from tests.versions import OP_ERROR


def check(logits, target, roundings=32, **options):
    log_prob, entropy, prediction, grad = stats_and_grads(token_stats, [logits], target, **options)
    # The reference would lose digits on logits far from zero, where no statistic changes.
    shift = 0 if options.get("softcap") else logits.double().amax(-1, keepdim=True)
    exact = stats_and_grads(reference_stats, [logits.double() - shift], target, **options)
    wide = torch.promote_types(logits.dtype, torch.float32)
    assert_rounded(log_prob, exact[0], wide, roundings, cancelled=1.0)
    assert_rounded(entropy, exact[1], wide, roundings, cancelled=1.0)
    assert torch.equal(prediction, exact[2])
    assert_rounded(grad, exact[3], logits.dtype, roundings, cancelled=1.0)


def test_known_values(device, backend):
    logits = torch.tensor([2.0, 1, 0, -1], device=device, requires_grad=True)
    stats = token_stats(logits, torch.tensor(0, device=device))
    assert stats._fields == ("log_prob", "entropy", "prediction")
    assert [value.item() for value in stats] == pytest.approx([-0.440190, 0.947537, 0], abs=1e-6)
    stats.entropy.backward()
    expected = [-0.326688, 0.116701, 0.130076, 0.079911]
    assert logits.grad.tolist() == pytest.approx(expected, abs=1e-6)


@settings(max_examples=120)
@given(
    rows=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    classes=st.sampled_from([2, 5, 8, 21, 70, 4100]),
    ids=st.sampled_from([(), (1,), (3,), (37,)]),
    view=st.sampled_from(list(VIEWS)),
    dtype=st.sampled_from(DTYPES),
    options=st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([1.0, 0.6, 2.0]),
            "softcap": st.sampled_from([None, 5.0]),
            "ignore_index": st.sampled_from([-100, 1]),
            "uses": st.sampled_from([(True, True), (True, False), (False, True)]),
        }
    ),
)
def test_option_combinations(device, backend, rows, classes, ids, view, dtype, options):
    torch.manual_seed(0)
    logits = VIEWS[view](lambda size: (2 * torch.randn(size)).to(device, dtype), (*rows, classes))
    target = torch.randint(classes, (*rows, *ids), device=device)  # few classes make repeats
    target[torch.rand(target.shape) < 0.3] = options["ignore_index"]
    check(logits, target, 128, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_every_tail(device, native_backend, dtype, transposed):
    for classes in [*range(1, 35), 65, 4097, 12289]:
        rows = 5 if classes > 35 else 3 * classes + 250 * (classes % 11 == 0)
        logits = (3 * torch.randn(rows, classes)).to(device, dtype)
        logits[0, -1] = 20
        target = torch.randint(classes, (rows,), device=device)
        target[:3] = torch.tensor([0, classes - 1, -100])
        check(logits.T.contiguous().T if transposed else logits, target, 64)


def test_more_rows_than_one_batch(device, native_backend):
    target = torch.randint(3, (70_000, 2), device=device)
    check(torch.randn(70_000, 3, device=device), target)


@pytest.mark.parametrize(("offset", "scale"), [(0, 30), (1e4, 1), (-1e6, 4)])
@pytest.mark.parametrize("step", [1, 2])
def test_logits_far_from_zero(device, backend, offset, scale, step):
    logits = (offset + scale * torch.randn(6, 9000 * step, device=device))[:, ::step]
    target, roundings = logits.topk(2).indices, 32

    def by_torch(shifted):
        log_probs = (shifted / 0.7).log_softmax(-1)
        return log_probs.gather(-1, target), -(log_probs.exp() * log_probs).sum(-1), target

    if backend == "python":
        shifted = logits - logits.amax(-1, keepdim=True)
        theirs, exact = (stats_and_grads(by_torch, [x]) for x in (shifted, shifted.double()))
        roundings = roundings_of_torch(theirs, exact)
    check(logits, target, roundings, temperature=0.7)


@pytest.mark.parametrize("classes", [4, 40, 9000])
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_classes_add_nothing(device, backend, classes, mask):
    kept = torch.randn(3, 2, device=device)
    logits = torch.cat([kept.new_full((3, classes - 2), mask), kept], 1)
    target = torch.tensor([0, 1, 1], device=device)
    *stats, grad = stats_and_grads(token_stats, [logits], target + classes - 2, temperature=0.5)
    exact = stats_and_grads(reference_stats, [kept], target, temperature=0.5)
    assert_close((*stats, grad[:, -2:]), (*exact[:2], exact[2] + classes - 2, exact[3]))
    assert not grad[:, :-2].any()
    assert (token_stats(logits, target).log_prob <= mask).all()


@pytest.mark.parametrize("classes", [3, 40, 9000])
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
def test_a_row_with_no_softmax_is_nan_unless_ignored(device, backend, classes, value):
    logits = torch.randn(4, classes, device=device)
    logits[0] = logits[1] = value
    logits[2, -1] = math.nan
    target = torch.tensor([0, -100, 0, 0], device=device)
    log_prob, entropy, prediction, grad = stats_and_grads(token_stats, [logits], target)
    for result in (log_prob, entropy, grad[:, 0]):
        assert result.isnan().tolist() == [True, False, True, False]
    assert (log_prob[1], entropy[1], prediction[1], grad[1].any()) == (0, 0, -1, False)
    assert 0 <= prediction[0] < classes


@pytest.mark.parametrize("classes", [3, 40])
def test_nan_that_comes_back_to_an_ignored_target_is_dropped(device, backend, classes):
    logits = torch.randn(2, classes, device=device, requires_grad=True)
    target = torch.tensor([[0, -100], [-100, -100]], device=device)
    log_prob, entropy, _ = token_stats(logits, target)
    upstream = torch.where(target == 0, 1, math.nan)
    (grad,) = torch.autograd.grad([log_prob, entropy], logits, [upstream, upstream[:, 0]])
    assert grad.isfinite().all() and grad[0].all() and not grad[1].any()


@pytest.mark.parametrize("classes", [6, 100, 20_000])
def test_the_lowest_class_wins_a_tie(device, backend, classes):
    logits = torch.zeros(4, classes, device=device)
    logits[1, [classes // 2, classes - 1]] = logits[2, 2:] = 1
    logits[3, 1], logits[3, 4] = 900, 901  # equal once they are capped
    stats = token_stats(logits, logits.new_zeros(4).long(), softcap=5)
    assert stats.prediction.tolist() == [0, classes // 2, 2, 4]


@pytest.mark.parametrize("classes", [3, 9])
def test_gradcheck(device, backend, classes):
    logits = torch.randn(3, classes, dtype=torch.float64, device=device, requires_grad=True)
    target = torch.tensor([[0, 0], [2, -100], [-100, -100]], device=device)

    def stats(x):
        return token_stats(x, target, temperature=0.7, softcap=3)[:2]

    assert torch.autograd.gradcheck(stats, logits, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(stats, logits, fast_mode=True)


@pytest.mark.parametrize("classes", [5, 40])
@pytest.mark.parametrize("uses", [(True, True), (True, False), (False, True)])
def test_backward_in_place(device, native_backend, classes, uses):
    logits = torch.randn(2, 3, classes, dtype=torch.float64, device=device)
    logits[0, 1, 4] = -math.inf
    target = torch.randint(4, (2, 3, 6), device=device)
    target[0, 0] = target[1, 1, 2:] = -100
    for softcap in (0.0, 3.0):
        leaf, options = logits.clone().requires_grad_(), StatsOptions(-100, 0.7, softcap)
        stats = reference_stats(leaf, target, temperature=0.7, softcap=softcap)[:2]
        grads = [torch.randn_like(x) * use for x, use in zip(stats, uses, strict=True)]
        (expected,) = torch.autograd.grad(stats, leaf, grads)
        grads = [grad if use else None for grad, use in zip(grads, uses, strict=True)]
        buffer, saved = logits.clone(), ops.forward_op(logits, target, *options)[-1]
        ops.backward_op(buffer, None, *grads, target, saved, *options)
        assert_close(buffer, expected)


def test_opcheck(device):
    logits = torch.randn(2, 9, 3, device=device).bfloat16().movedim(1, -1)
    rest = (torch.randint(9, (2, 3, 2), device=device), -100, 0.7, 5.0)
    assert_opcheck(torch.ops.pyutils.token_stats, logits.detach().requires_grad_(), *rest)
    log_prob, entropy, _, saved = torch.ops.pyutils.token_stats(logits, *rest)
    arguments = (logits.clone(), None, log_prob, entropy, rest[0], saved, *rest[1:])
    assert_opcheck(torch.ops.pyutils.token_stats_backward_, *arguments)


def test_the_ops_check_their_own_arguments(device, native_backend):
    logits, target = torch.zeros(2, 3, device=device), torch.zeros(2, 1, device=device).long()
    for bad in (target[:1], target[:, :0], target[:, 0], target.int()):
        with pytest.raises(OP_ERROR, match="target must"):
            torch.ops.pyutils.token_stats(logits, bad, -100, 1.0, 0.0)
    with pytest.raises(OP_ERROR, match="saved must have 8"):
        torch.ops.pyutils.token_stats_backward_(logits, None, None, None, target, logits, -1, 1, 0)


def test_one_graph_when_compiled(device, compiling_backend):
    compiled = torch.compile(token_stats, fullgraph=True, dynamic=True, backend="aot_eager")
    logits = torch.randn(2, 3, 4, 9, device=device)
    target = torch.randint(9, (2, 3, 4), device=device)
    results = (
        stats_and_grads(f, [logits], target, temperature=0.7, softcap=4.0)
        for f in (compiled, token_stats)
    )
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, backend, dtype):
    logits = torch.randn(6, 50, device=device).to(dtype)
    with torch.autocast(device, dtype):
        check(logits, torch.randint(50, (6,), device=device, dtype=torch.int32))


def test_transforms_meta_tensors_and_no_rows(device, backend):
    logits, target = torch.randn(4, 9, device=device), torch.arange(4, device=device)
    per_row = torch.func.vmap(torch.func.grad(lambda x, t: sum(token_stats(x, t)[:2])))
    leaf = logits.clone().requires_grad_()
    sum(token_stats(leaf, target)[:2]).sum().backward()
    assert_close(per_row(logits, target), leaf.grad)
    for x, t in [(logits.to("meta"), target.to("meta")), (logits[:0], target[:0])]:
        *stats, grad = stats_and_grads(token_stats, [x], t)
        assert [value.shape for value in (*stats, grad)] == [t.shape] * 3 + [x.shape]


def test_extra_memory(device, native_backend):
    logits = torch.randn(4, 65, 1000, device=device).bfloat16()[:, :-1]
    target = torch.randint(1000, (4, 64), device=device)
    assert extra_peak_bytes(lambda: token_stats(logits, target), device) < 0.05 * logits.nbytes
    peak = extra_peak_bytes(lambda: stats_and_grads(token_stats, [logits], target), device)
    assert logits.nbytes < peak < 1.1 * logits.nbytes


@pytest.mark.parametrize("shape", [(3000, 37), (2, 100_000)])
def test_thread_count_does_not_change_the_result(native_backend, set_threads, shape):
    logits, target = torch.randn(shape), torch.randint(37, (shape[0], 5))
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(stats_and_grads(token_stats, [logits], target))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [3, -1, 2**40])
def test_a_target_out_of_range(backend, bad):
    with pytest.raises(IndexError, match=f"target {bad} at position 3"):
        token_stats(torch.zeros(2, 3), torch.tensor([[0, 1], [2, bad]]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.zeros(2, 3).long()}, TypeError, "input.*int64"),
        ({"input": torch.zeros(2, 0)}, ValueError, "no classes"),
        ({"target": [0, 1]}, TypeError, "target.*list"),
        ({"target": torch.zeros(2)}, TypeError, "target.*float32"),
        ({"target": torch.zeros(3).long()}, ValueError, r"target.*\(2,\).*\(3,\)"),
        ({"target": torch.zeros(2, 0).long()}, ValueError, "one or more ids"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"temperature": math.nan}, ValueError, "temperature"),
        ({"softcap": 1e39}, ValueError, "softcap"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        token_stats(**{"input": torch.zeros(2, 3), "target": torch.zeros(2).long(), **change})
