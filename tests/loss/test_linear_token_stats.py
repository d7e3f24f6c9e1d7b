import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyutils import linear_token_stats
from pyutils.ops.linear_chunks import ChunkPlan
from support.memory import extra_peak_bytes
from tests.loss.cases import assert_opcheck, layer, matmul_flops
from tests.loss.reference import assert_rounded, reference_stats, stats_and_grads


def fused(input, weight, bias, target, **options):
    return linear_token_stats(input, weight, target, linear_bias=bias, **options)


def unfused(input, weight, bias, target, **options):
    return reference_stats(F.linear(input, weight, bias), target, **options)


@settings(max_examples=40)
@given(
    rows=st.lists(st.integers(1, 6), max_size=3),
    ids=st.sampled_from([(), (1,), (5,)]),
    uses=st.sampled_from([(True, False), (False, True), (True, True)]),
    temperature=st.sampled_from([1.0, 0.6]),
    softcap=st.sampled_from([None, 1.5]),
    ignore_index=st.sampled_from([-100, 3]),
    chunk_size=st.sampled_from([None, 1, 4]),
    drop_ignored=st.booleans(),
    dtype=st.sampled_from([torch.float64, torch.float32]),
)
def test_against_float64(
    device,
    backend,
    rows,
    ids,
    uses,
    temperature,
    softcap,
    ignore_index,
    chunk_size,
    drop_ignored,
    dtype,
):
    torch.manual_seed(0)
    inputs = layer(device, rows, dtype=dtype)
    target = torch.randint(17, (*rows, *ids), device=device)
    target[torch.rand(rows, device=device) < 0.3] = ignore_index
    target[torch.rand(target.shape, device=device) < 0.1] = ignore_index
    options = {"temperature": temperature, "softcap": softcap, "ignore_index": ignore_index}
    plan = {"chunk_size": chunk_size, "drop_ignored": drop_ignored}
    actual = stats_and_grads(fused, inputs, target, uses=uses, **plan, **options)
    exact = stats_and_grads(unfused, [x.double() for x in inputs], target, uses=uses, **options)
    for ours, theirs in zip(actual, exact, strict=True):
        if theirs.is_floating_point():
            assert_rounded(ours, theirs, dtype, 64, cancelled=1.0)
        else:
            assert_close(ours, theirs)


def test_known_values(device, backend):
    input = torch.tensor([[2.0, 1, 0, -1]], device=device, requires_grad=True)
    stats = linear_token_stats(input, torch.eye(4, device=device), torch.tensor([0], device=device))
    stats.entropy.backward()
    assert [x.item() for x in stats] == pytest.approx([-0.440190, 0.947537, 0], abs=1e-6)
    expected = [-0.326688, 0.116701, 0.130076, 0.079911]
    assert input.grad[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_gradcheck(device, backend):
    inputs = [x.requires_grad_() for x in layer(device, (4,), 3, 5)]
    target = torch.tensor([[0, 0], [-100, -100], [4, -100], [2, 1]], device=device)

    def stats(*inputs):
        return fused(*inputs, target, chunk_size=2, temperature=0.8, softcap=2.0)[:2]

    assert torch.autograd.gradcheck(stats, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(stats, inputs, fast_mode=True)


@pytest.mark.parametrize("drop_ignored", [False, True])
def test_masked_classes_and_nan_in_an_ignored_token(device, backend, drop_ignored):
    inputs, target = layer(device), torch.arange(11, device=device)
    inputs[2][-3:] = -math.inf
    target[4] = -100
    expected = stats_and_grads(unfused, inputs, target)
    inputs[0][4] = math.nan
    actual = stats_and_grads(fused, inputs, target, chunk_size=4, drop_ignored=drop_ignored)
    assert_close(actual, expected)


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_counted_tokens(device, backend, tokens):
    inputs, target = layer(device, (tokens,)), torch.full((tokens,), -100, device=device)
    log_prob, entropy, prediction, *grads = stats_and_grads(fused, inputs, target)
    assert prediction.tolist() == [-1] * tokens
    assert log_prob.tolist() == entropy.tolist() == [0] * tokens
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("chunk_size", [None, 5])
def test_autocast(device, backend, dtype, chunk_size):
    inputs = layer(device, (24,), 16, 500, torch.float32)
    target = torch.randint(500, (24,), device=device)
    exact = stats_and_grads(unfused, [x.double() for x in inputs], target)
    actual = stats_and_grads(
        torch.autocast(device, dtype)(fused), inputs, target, chunk_size=chunk_size
    )
    for ours, theirs in zip(actual, exact, strict=True):
        if theirs.is_floating_point():
            assert ours.dtype == torch.float32
            assert (ours - theirs).norm() <= torch.finfo(dtype).eps * theirs.norm()


def test_never_holds_all_the_logits(device, native_backend):
    inputs = layer(device, (2048,), 32, 2000, torch.float32)
    target = torch.randint(2000, (2048,), device=device)
    peak = extra_peak_bytes(lambda: stats_and_grads(fused, inputs, target), device)
    assert peak <= 2048 * 2000 * 4 / 5


@pytest.mark.parametrize(("learned", "matmuls"), [((0, 1), 4), ((0,), 3)])
def test_frozen_tensors_and_dropped_tokens_cost_nothing(device, learned, matmuls):
    inputs = [x.requires_grad_(i in learned) for i, x in enumerate(layer(device))]
    target = torch.tensor([1, 2, 3] + [-100] * 8, device=device)
    flops = matmul_flops(
        lambda: fused(*inputs, target, drop_ignored=True).log_prob.sum().backward()
    )
    assert flops == matmuls * 2 * 3 * 6 * 17


def test_one_graph(device, compiling_backend):
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    for rows in [(2, 5), (3, 7)]:
        inputs, target = layer(device, rows), torch.randint(17, rows, device=device)
        target[0, 1] = -100
        assert_close(
            *(
                stats_and_grads(f, inputs, target, uses=(True, False), temperature=0.5)
                for f in (compiled, unfused)
            )
        )


def test_opcheck(device):
    inputs, target = (
        layer(device, dtype=torch.bfloat16),
        torch.arange(22, device=device).view(11, 2) % 17,
    )
    upstream = (torch.rand(11, 2, device=device), torch.rand(11, device=device))
    learned = [x.clone().requires_grad_() for x in inputs]
    tokens = (None, None, None, target, (target != 3).any(-1), None, None)
    for arguments in [
        (*learned, *tokens, *ChunkPlan(4, True), None, None),
        (*inputs, *tokens, *ChunkPlan(4, True, True, True, True), *upstream),
    ]:
        assert_opcheck(torch.ops.pyutils.linear_token_stats, *arguments, None, 3, 0.7, 0.0)


def test_func_grad(device, backend):
    inputs, target = layer(device), torch.arange(11, device=device)

    def grads(function):
        return torch.func.grad(lambda *x: sum(function(*x, target)[:2]).sum(), (0, 1, 2))(*inputs)

    assert_close(grads(fused), grads(unfused))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"linear_weight": torch.zeros(0, 4)}, ValueError, "no classes"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"target": torch.tensor([0, 1])}, ValueError, "target"),
        ({"target": torch.tensor([-100, 0, 5])}, IndexError, "target 5 at position 2"),
    ],
)
def test_bad_arguments_are_named(backend, change, error, message):
    good = {"input": torch.zeros(3, 4), "linear_weight": torch.zeros(5, 4), "chunk_size": 1}
    with pytest.raises(error, match=message):
        linear_token_stats(**{**good, "target": torch.arange(3), **change})
