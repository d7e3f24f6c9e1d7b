import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pyutils import cross_entropy, linear_cross_entropy
from pyutils.ops import linear_chunks
from pyutils.ops.cross_entropy_fallback import Options
from pyutils.ops.linear_chunks import ChunkPlan, _matmul_can_widen
from support.memory import extra_peak_bytes
from tests.loss.cases import assert_opcheck, layer, matmul_flops, option_sets, with_tensors
from tests.loss.reference import assert_rounded, loss_and_grads, reference_loss


def fused(input, weight, bias, target, /, **options):
    return linear_cross_entropy(input, weight, target, linear_bias=bias, **options)


def unfused(input, weight, bias, target, /, **options):
    return reference_loss(F.linear(input, weight, bias), target, class_dim=-1, **options)


@settings(max_examples=60)
@given(
    options=option_sets(),
    rows=st.lists(st.integers(1, 6), max_size=3),
    chunk_size=st.sampled_from([None, 1, 4, 1000]),
    drop_ignored=st.sampled_from([None, False, True]),
    dtype=st.sampled_from([torch.float64, torch.float32]),
)
def test_option_combinations(device, backend, options, rows, chunk_size, drop_ignored, dtype):
    torch.manual_seed(0)
    inputs = layer(device, rows, dtype=dtype)
    target, options = with_tensors(options, rows, 17, device)
    plan = {"chunk_size": chunk_size, "drop_ignored": drop_ignored}
    actual = loss_and_grads(fused, inputs, target, **plan, **options)
    exact = loss_and_grads(unfused, [x.double() for x in inputs], target, **options)
    for ours, theirs in zip(actual, exact, strict=True):
        assert_rounded(ours, theirs, dtype, 64)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck(device, backend, reduction):
    inputs = [x.requires_grad_() for x in layer(device, (4,), 3, 5)]
    tokens = torch.rand(4, dtype=torch.float64, device=device)
    target = torch.tensor([0, -100, 4, 2], device=device)

    def loss(input, weight, bias, tokens):
        options = {"reduction": reduction, "label_smoothing": 0.1, "token_weight": tokens}
        return fused(input, weight, bias, target, chunk_size=2, **options)

    for learned in (False, True):
        arguments = [*inputs, tokens.requires_grad_(learned)]
        assert torch.autograd.gradcheck(loss, arguments, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(loss, arguments, fast_mode=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_tied_weights(device, backend, create_graph):
    embedding = layer(device)[1].requires_grad_()
    tokens = torch.randint(17, (12,), device=device)
    ours, theirs = (
        torch.autograd.grad(
            f(embedding[tokens[:-1]], embedding, None, tokens[1:]),
            embedding,
            create_graph=create_graph,
        )
        for f in (fused, unfused)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize(("learned", "products"), [((0, 1), 3), ((0,), 2), ((1,), 2), ((2,), 1)])
def test_frozen_tensors_and_ignored_tokens_cost_nothing(backend, learned, products):
    inputs = [x.requires_grad_(i in learned) for i, x in enumerate(layer("cpu"))]
    target = torch.tensor([1, 2, 3] + [-100] * 8)
    flops = matmul_flops(lambda: fused(*inputs, target).backward())
    assert flops == products * 2 * 3 * 6 * 17
    leaves = [inputs[i] for i in learned]
    assert_close([x.grad for x in leaves], torch.autograd.grad(unfused(*inputs, target), leaves))
    with torch.no_grad():
        assert matmul_flops(lambda: fused(*inputs, target)) == 2 * 3 * 6 * 17


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("drop_ignored", "tokens"), [(True, 3), (False, 11)])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_flop_counter_sees_the_matmuls(device, dtype, reduction, drop_ignored, tokens, chunk_size):
    inputs = layer(device, dtype=dtype)
    target = torch.tensor([1, 2, 3] + [-100] * 8, device=device)
    options = {"reduction": reduction, "drop_ignored": drop_ignored, "chunk_size": chunk_size}
    matmuls = 4 if reduction == "none" or dtype == torch.float16 else 3
    flops = matmul_flops(lambda: loss_and_grads(fused, inputs, target, **options))
    assert flops == matmuls * 2 * tokens * 6 * 17


def test_flop_counter_on_meta_tensors():
    inputs, target = layer("meta", dtype=torch.bfloat16), torch.arange(11, device="meta")
    flops = matmul_flops(lambda: loss_and_grads(fused, inputs, target, chunk_size=2))
    assert flops == 3 * 2 * 11 * 6 * 17


@pytest.mark.parametrize("drop_ignored", [False, True])
@pytest.mark.parametrize("learned", [(0, 1, 2), (1,), (0,)])
@pytest.mark.parametrize(("tokens", "chunk_size"), [(40, None), (40, 7), (300, None)])
def test_bfloat16_in_one_chunk_or_many(device, backend, drop_ignored, learned, tokens, chunk_size):
    inputs = layer(device, (tokens,), 32, 5000, torch.bfloat16)
    target = torch.randint(5000, (tokens,), device=device)
    target[1::3] = -100
    exact = [x.double().requires_grad_() for x in inputs]
    (unfused(*exact, target, label_smoothing=0.1) / 3).backward()

    inputs[0][1] = math.nan
    leaves = [inputs[i].requires_grad_() for i in learned]
    plan = {"chunk_size": chunk_size, "drop_ignored": drop_ignored}
    loss = fused(*inputs, target, label_smoothing=0.1, dtype=torch.float32, **plan)
    loss /= 3  # in place, as transformers' Trainer scales it
    # The first pass uses up what forward prepared, so the second starts again.
    for _ in range(2):
        for i, grad in zip(
            learned, torch.autograd.grad(loss, leaves, retain_graph=True), strict=True
        ):
            error = (grad - exact[i].grad).norm() / exact[i].grad.norm()
            assert grad.dtype == torch.bfloat16 and error <= torch.finfo(torch.bfloat16).eps


def test_masked_classes_and_weighted_z_loss_match_cross_entropy(device, backend):
    inputs, target = layer(device), torch.arange(11, device=device)
    inputs[2][-3:] = -math.inf
    options = {"label_smoothing": 0.1, "skip_masked": True, "z_loss": 0.1}
    options["weight"] = 10 * torch.rand(17, dtype=torch.float64, device=device)
    actual = loss_and_grads(fused, inputs, target, chunk_size=4, **options)
    expected = loss_and_grads(lambda *x: cross_entropy(F.linear(*x), target, **options), inputs)
    assert actual[0].isfinite()
    assert_close(actual, expected)


@pytest.mark.parametrize("drop_ignored", [False, True])
def test_no_counted_tokens_and_a_normalizer_of_zero(device, backend, drop_ignored):
    target = torch.full((11,), -100, device=device)
    results = loss_and_grads(fused, layer(device), target, normalizer=0, drop_ignored=drop_ignored)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("rows", [0, 3])
def test_no_counted_tokens(device, backend, rows):
    target = torch.full((rows,), -100, device=device)
    loss, *grads = loss_and_grads(fused, layer(device, (rows,)), target)
    assert loss.isnan() and not any(grad.any() for grad in grads)


def test_nan_in_an_ignored_token_stays_there(device, backend):
    inputs, target = layer(device), torch.arange(11, device=device)
    target[4] = -100
    expected = loss_and_grads(unfused, inputs, target)
    inputs[0][4] = math.nan
    assert_close(loss_and_grads(fused, inputs, target), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_loss_scaling(device, backend, dtype):
    inputs = layer(device, (64,), 16, 500, torch.float32)
    target = torch.randint(500, (64,), device=device)

    def scaled(function):
        # Unscaled, every gradient of the logits here is too small for float16.
        return lambda *inputs: 2.0**24 * function(*inputs, target, normalizer=2.0**26)

    def eager(input, weight, bias, target, normalizer):
        logits = F.linear(input, weight, bias).float()
        return F.cross_entropy(logits, target, reduction="sum") / normalizer

    def in_small_chunks(*arguments, **options):
        return fused(*arguments, chunk_size=2, **options)

    exact = loss_and_grads(scaled(unfused), [x.double() for x in inputs])
    ours, theirs = (
        loss_and_grads(torch.autocast(device, dtype)(scaled(f)), inputs)
        for f in (in_small_chunks, eager)
    )
    assert {result.dtype for result in ours} == {torch.float32}
    assert_close(ours[0], theirs[0], rtol=1e-4, atol=0)
    for actual, expected in zip(ours, exact, strict=True):
        assert (actual - expected).norm() <= torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_inside_autocast_keeps_the_precision_of_forward(device, backend, create_graph):
    inputs = [x.requires_grad_() for x in layer(device, dtype=torch.float32)]
    target = torch.randint(17, (11,), device=device)
    expected = torch.autograd.grad(unfused(*inputs, target), inputs)
    loss = fused(*inputs, target)
    with torch.autocast(device, torch.bfloat16):
        assert_close(torch.autograd.grad(loss, inputs, create_graph=create_graph), expected)


@pytest.mark.parametrize("has_bias", [False, True])
def test_more_classes_than_a_block(backend, has_bias):
    classes = 2 * linear_chunks._CLASSES_PER_THREAD * torch.get_num_threads() + 1
    inputs = layer("cpu", (11,), 8, classes, torch.float32)[: 2 + has_bias]
    target = torch.arange(classes - 11, classes)

    def ours(input, weight, *rest):
        bias = rest[0] if has_bias else None
        return linear_cross_entropy(input, weight, rest[-1], linear_bias=bias, chunk_size=4)

    def eager(*arguments):
        return F.cross_entropy(F.linear(*arguments[:-1]), arguments[-1])

    assert_close(*(loss_and_grads(function, inputs, target) for function in (ours, eager)))


def test_a_traced_backward_does_not_keep_its_first_upstream_gradient(backend):
    inputs = [x.requires_grad_() for x in layer("cpu", dtype=torch.float32)]
    target = torch.arange(11)

    def step(input, weight, bias, scale):
        return torch.autograd.grad(fused(input, weight, bias, target), (input, weight), scale)

    traced, scale = make_fx(step)(*inputs, torch.tensor(1.0)), torch.tensor(3.0)
    with torch.no_grad():
        found = traced(*inputs, scale)
    assert_close(found, torch.autograd.grad(unfused(*inputs, target), inputs[:2], scale))


def test_needs_a_fifth_of_eager_memory(device, native_backend):
    inputs = layer(device, (2048,), 32, 2000, torch.float32)
    target = torch.randint(2000, (2048,), device=device)

    def eager(input, weight, bias, target, **options):
        return F.cross_entropy(F.linear(input, weight, bias), target, **options)

    def peak(function):
        step = lambda: loss_and_grads(function, inputs, target, label_smoothing=0.1)  # noqa: E731
        return extra_peak_bytes(step, device)

    theirs = peak(eager)
    assert peak(fused) <= theirs / 5


def test_a_half_precision_weight_needs_only_its_sum_and_its_gradient(device, native_backend):
    inputs = layer(device, (16,), 128, 8000, torch.bfloat16)
    target = torch.arange(16, device=device)
    peak = extra_peak_bytes(lambda: loss_and_grads(fused, inputs, target, chunk_size=4), device)
    assert peak <= 3.1 * inputs[1].nbytes


@pytest.mark.parametrize("drop_ignored", [False, True])
@pytest.mark.parametrize("tokens", [64, 256])
def test_few_bfloat16_tokens_need_no_more_memory_than_eager(
    device, backend, drop_ignored, tokens, monkeypatch
):
    # On some CPUs oneDNN takes a float32 workspace for each product, and the peak would be that.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    inputs = layer(device, (tokens,), 128, 4008, torch.bfloat16)[:2]
    target = torch.randint(4008, (tokens,), device=device)
    target[-1] = -100

    def peak(function, **options):
        return extra_peak_bytes(lambda: loss_and_grads(function, inputs, target, **options), device)

    eager = peak(lambda input, weight, target: F.cross_entropy(F.linear(input, weight), target))
    # Both hold the logits and the two gradients. We also have each token's loss and flags.
    assert peak(linear_cross_entropy, drop_ignored=drop_ignored) <= eager + 16 * tokens


@pytest.mark.parametrize("drop_ignored", [False, True])
def test_compiled_under_autocast_in_one_chunk_or_many(device, compiling_backend, drop_ignored):
    @torch.autocast(device, torch.bfloat16)
    def loss(*arguments):
        return fused(*arguments, drop_ignored=drop_ignored, softcap=5.0, normalizer=9.0)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 300):
        inputs = layer(device, (tokens,), dtype=torch.float32)
        target = torch.randint(17, (tokens,), device=device)
        target[1] = -100
        assert_close(*(loss_and_grads(f, inputs, target) for f in (compiled, loss)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_with_a_number_of_tokens_that_depends_on_data(device, reduction):
    def loss(input, weight, bias, target):
        kept = (target != -100).nonzero().squeeze(1)
        return fused(input[kept], weight, bias, target[kept], reduction=reduction).sum()

    inputs = layer(device, (300,), dtype=torch.bfloat16)
    target = torch.randint(17, (300,), device=device)
    target[5:] = -100
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(*(loss_and_grads(f, inputs, target) for f in (compiled, loss)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled(device, compiling_backend, reduction):
    compiled = torch.compile(fused, fullgraph=True)
    for rows in [(2, 5), (3, 7)]:
        inputs, target = layer(device, rows), torch.randint(17, rows, device=device)
        target[0, 1] = -100
        options = {"label_smoothing": 0.1, "reduction": reduction}
        assert_close(*(loss_and_grads(f, inputs, target, **options) for f in (compiled, unfused)))


@pytest.mark.parametrize(
    ("reduction", "dtype", "plan"),
    [
        (0, torch.float64, ChunkPlan(4, True)),
        (1, torch.float64, ChunkPlan(4, True, True, True, True)),
        (1, torch.bfloat16, ChunkPlan(4, False, True, True, True)),
        (1, torch.bfloat16, ChunkPlan(0, False, wants_logits=True, is_one_chunk=True)),
    ],
)
def test_opcheck(device, reduction, dtype, plan):
    inputs = [x.requires_grad_() for x in layer(device, dtype=dtype)]
    target, options = torch.arange(11, device=device), Options(3, 0, 0.1, 0.0, 0.0)
    divisor = torch.tensor(10, device=device).to(torch.promote_types(dtype, torch.float32))
    tokens = (target, target != 3, None, divisor if reduction else None)
    arguments = (*inputs, None, None, None, *tokens, *plan, None, None, *options)
    assert_opcheck(torch.ops.pyutils.linear_cross_entropy, *arguments)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("saves", [None, "matmuls", "ours"])
def test_activation_checkpointing(device, backend, reduction, saves):
    inputs, target = layer(device), torch.arange(11, device=device)
    aten, ours = torch.ops.aten, torch.ops.pyutils.linear_cross_entropy
    ops = [ours.default] if saves == "ours" else [aten.mm.default, aten.addmm.default, aten.mm.out]
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, ops)} if saves else {}

    def block(input, *rest):
        return fused(input.tanh(), *rest, target, chunk_size=4, reduction=reduction).square()

    actual = loss_and_grads(partial(checkpoint, block, use_reentrant=False, **selective), inputs)
    expected = loss_and_grads(
        lambda x, *rest: unfused(x.tanh(), *rest, target, reduction=reduction).square(), inputs
    )
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "capability", "accumulates_in_float16", "expected"),
    [
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
        (torch.bfloat16, (7, 5), False, False),
        (torch.bfloat16, (8, 0), True, True),
    ],
)
def test_the_widening_matmul_is_used_where_torch_has_it(
    monkeypatch, dtype, capability, accumulates_in_float16, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    settings = SimpleNamespace(allow_fp16_accumulation=accumulates_in_float16)
    monkeypatch.setattr(torch.backends.cuda, "matmul", settings)
    assert _matmul_can_widen(SimpleNamespace(is_cuda=True, dtype=dtype, device="cuda")) == expected


def test_a_trace_does_not_fix_which_tokens_are_ignored():
    inputs, target = layer("cpu"), torch.arange(11)
    traced = make_fx(lambda x, w, b, target: fused(x, w, b, target))(*inputs, target)
    target[:4] = -100
    assert_close(traced(*inputs, target), unfused(*inputs, target))


def test_func_grad(device, backend):
    inputs, target = layer(device), torch.arange(11, device=device)
    assert_close(*(torch.func.grad(f, (0, 1, 2))(*inputs, target) for f in (fused, unfused)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"linear_weight": torch.zeros(4, 5)}, ValueError, r"linear_weight.*\(4, 5\)"),
        ({"linear_weight": torch.zeros(5, 4).half()}, TypeError, "linear_weight.*float16"),
        ({"linear_bias": torch.zeros(4)}, ValueError, r"linear_bias.*\(5,\)"),
        ({"drop_ignored": "no"}, ValueError, "drop_ignored"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"chunk_size": 2**63}, ValueError, "chunk_size must be at most"),
        ({"target": torch.tensor([0, 1])}, ValueError, "target"),
        ({"target": torch.tensor([-100, 0, 5])}, IndexError, "target 5 at position 2"),
    ],
)
def test_bad_arguments_are_named(backend, change, error, message):
    good = {"input": torch.zeros(3, 4), "linear_weight": torch.zeros(5, 4)}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**{**good, "target": torch.arange(3), **change})
