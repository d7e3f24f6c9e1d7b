"""torch's own calls, with and without the patch."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import pyutils
from support.memory import extra_peak_bytes
from tests.patching.compare import accelerated, assert_same, kernels_run, with_gradient

pytestmark = pytest.mark.usefixtures("known_torch", "any_size")

# torch rounds each step to 16 bits, and the kernel only its result.
TOLERANCES = {
    torch.bfloat16: {"rtol": 0.03, "atol": 0.03},
    torch.float16: {"rtol": 0.004, "atol": 0.004},
}


def example(device="cpu", rows=6, classes=9):
    return torch.randn(rows, classes, device=device), torch.randint(classes, (rows,), device=device)


@pytest.fixture(scope="module")
def op_info():
    pytest.importorskip("expecttest")
    # Importing torch's test tools forbids setting its backends' flags from then on.
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

    (function,) = (op for op in op_db if op.name == "nn.functional.cross_entropy")
    (module,) = (info for info in module_db if info.module_cls is nn.CrossEntropyLoss)
    return function, module


def samples(op_info, device, dtype):
    """Logits, targets and options, from the samples of the function and of the module."""
    function, module = op_info
    found = [(s.input, *s.args, s.kwargs) for s in function.reference_inputs(device, dtype)]
    for s in module.module_inputs_func(module, device, dtype, False, training=False):
        found.append((*s.forward_input.args, s.constructor_input.kwargs))
    return found


def loss_and_gradient(logits, target, options):
    return with_gradient(lambda x: F.cross_entropy(x, target, **options), logits)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torchs_samples(op_info, device, dtype):
    calls = [loss_and_gradient(*sample) for sample in samples(op_info, device, dtype)]
    taken = [call for call in calls if accelerated(assert_same(call))]
    assert len(taken) > 0.6 * len(calls) > 30
    with pyutils.patch(), kernels_run() as kernels:
        taken[0]()
    assert kernels == {"cross_entropy", "cross_entropy_backward"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torchs_samples_in_16_bits_are_no_further_off_than_torch(op_info, device, dtype):
    def widened(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    for sample in samples(op_info, device, dtype):
        exact = loss_and_gradient(*tree_map(widened, sample))()
        theirs = loss_and_gradient(*sample)()
        with pyutils.patch():
            ours = loss_and_gradient(*sample)()
        for our, their, right in zip(ours, theirs, exact, strict=True):
            assert (our.dtype, our.shape) == (their.dtype, their.shape)
            assert torch.equal(our.isnan(), their.isnan())
            our_error, their_error, size = (
                each.nan_to_num().abs().sum() for each in (our - right, their - right, right)
            )
            assert our_error <= their_error + size * torch.finfo(dtype).eps


@pytest.mark.slow
def test_torchs_error_inputs(op_info):
    function, module = op_info
    calls = [
        lambda s=error.sample_input: F.cross_entropy(s.input, *s.args, **s.kwargs)
        for error in (function.error_inputs("cpu") if function.error_inputs_func else ())
    ]
    # `cross_entropy` ends in `nll_loss`, so it refuses what that does.
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if op.name == "nn.functional.nll_loss" and op.error_inputs_func:
            samples = [error.sample_input for error in op.error_inputs("cpu")]
            calls += [lambda s=s: F.cross_entropy(s.input, *s.args, **s.kwargs) for s in samples]
    if module.module_error_inputs_func:
        for error in module.module_error_inputs_func(module, "cpu", torch.float32, False, False):
            made, given = (
                error.module_error_input.constructor_input,
                error.module_error_input.forward_input,
            )
            calls.append(lambda m=made, g=given: nn.CrossEntropyLoss(**m.kwargs)(*g.args))
    if not calls:
        pytest.skip("this torch lists no error inputs")
    for call in calls:
        assert accelerated(assert_same(call)) == 0


X, Y = torch.linspace(-3, 3, 54).view(6, 9), torch.tensor([0, 8, 3, 3, 1, 7])
P = X.flip(0).softmax(1)
ODD_CALLS = {
    "target too large": (X, Y + 1, {}),
    "negative target": (X, Y - 1, {}),
    "int32 targets": (X, Y.int(), {}),
    "uint8 targets": (X, Y.byte(), {}),
    "targets in a column": (X, Y[:, None], {}),
    "flat targets of an image": (X.view(2, 9, 3), Y, {}),
    "too few targets": (X, Y[:5], {}),
    "float indices": (X, Y.float(), {}),
    "integer logits": (X.long(), Y, {}),
    "one row": (X[0], Y[0], {}),
    "no rows": (X[:0], Y[:0], {}),
    "no classes": (X[:, :0], Y, {}),
    "all ignored": (X, torch.full((6,), -100), {}),
    "float64 weights": (X, Y, {"weight": torch.ones(9).double()}),
    "too few weights": (X, Y, {"weight": torch.ones(8)}),
    "a zero weight": (X, Y, {"weight": torch.arange(9.0)}),
    "learned weights": (X, Y, {"weight": torch.ones(9, requires_grad=True)}),
    "smoothing over 1": (X, Y, {"label_smoothing": 1.5}),
    "negative smoothing": (X, Y, {"label_smoothing": -0.5}),
    "ignoring a class of probabilities": (X, P, {"ignore_index": 0}),
    "ignoring no class of probabilities": (X, P, {"ignore_index": 99}),
    "float64 probabilities": (X, P.double(), {}),
    "float16 probabilities": (X, P.half(), {}),
    "float32 probabilities of float64 logits": (X.double(), P, {}),
    "learned probabilities": (X, P.clone().requires_grad_(), {}),
    "masked classes": (X.masked_fill(X > 2.9, -math.inf), Y, {}),
    "masked classes, smoothed": (X.masked_fill(X > 2.9, -math.inf), Y, {"label_smoothing": 0.1}),
    "a masked target": (X.masked_fill(X == -3, -math.inf), Y, {}),
    "a NaN": (X.masked_fill(X == -3, math.nan), Y, {}),
    "strided classes": (X[:, ::2], Y // 2, {}),
    "expanded rows": (X[:1].expand(6, 9), Y, {}),
    "strided targets": (X, Y.repeat_interleave(2)[::2], {}),
    "sparse logits": (X.to_sparse(), Y, {}),
    "meta logits": (X, Y.to("meta"), {}),
}


@pytest.mark.parametrize("case", ODD_CALLS)
def test_odd_calls_give_torchs_result_or_error(case):
    logits, target, options = ODD_CALLS[case]
    assert_same(lambda: F.cross_entropy(logits, target, **options))
    assert_same(loss_and_gradient(logits, target, options))


def scripted(logits, target):
    return torch.jit.script(nn.CrossEntropyLoss())(logits, target)


def in_inference_mode(logits, target):
    with torch.inference_mode():
        return F.cross_entropy(logits.clone(), target.clone())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "call",
    [
        F.cross_entropy,
        nn.CrossEntropyLoss(),
        torch.ops.aten.cross_entropy_loss,
        scripted,
        in_inference_mode,
    ],
)
def test_every_way_to_call_it_reaches_the_kernel(call, device):
    logits, target = example(device)
    with kernels_run() as kernels:
        assert accelerated(assert_same(lambda: call(logits, target))) == 1
    assert "cross_entropy" in kernels


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype, soft):
    logits, target = example(device)
    target, weight = logits.softmax(1) if soft else target, torch.rand(9, device=device)

    def loss_of(x):
        with torch.autocast(device, dtype):
            return F.cross_entropy(x.to(dtype), target, weight)

    assert accelerated(assert_same(with_gradient(loss_of, logits), **TOLERANCES[dtype])) == 1


@pytest.mark.parametrize("edit", [lambda x: x.zero_(), lambda x: x.data.zero_()])
def test_logits_and_losses_may_be_overwritten_before_backward(edit, device):
    logits, target = example(device)

    def loss_of(leaf):
        logits = leaf * 2
        losses = F.cross_entropy(logits, target, reduction="none")
        edit(logits)
        return losses.mul_(3)

    assert accelerated(assert_same(with_gradient(loss_of, logits))) == 1


def test_many_narrow_rows_are_left_to_torch(known_torch):
    logits, target = torch.randn(30_000, 10), torch.randint(10, (30_000,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyutils.patching._kernels.MIN_CLASSES", 128)
        assert "too few classes" in assert_same(lambda: F.cross_entropy(logits, target))


def test_the_logits_keep_their_own_memory():
    logits, target = example()

    def call():
        leaf = logits.clone().requires_grad_()
        viewed, resized = leaf * 1, leaf * 1
        array = viewed.detach().numpy()
        loss = F.cross_entropy(viewed, target) + F.cross_entropy(resized, target)
        array -= array.max(1, keepdims=True)
        loss.backward()
        resized.detach().resize_(2 * logits.numel()).zero_()
        return leaf.grad, viewed.detach(), array.copy()

    assert accelerated(assert_same(call)) == 2


def test_a_loss_can_be_differentiated_twice_over(device):
    logits, target = example(device)

    def call():
        leaf = logits.clone().requires_grad_()
        loss = F.cross_entropy(leaf, target, label_smoothing=0.1)
        (first,) = torch.autograd.grad(loss, leaf, retain_graph=True)
        (again,) = torch.autograd.grad(loss, leaf, create_graph=True)
        return first, again, *torch.autograd.grad(again.square().sum(), leaf)

    assert accelerated(assert_same(call)) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    logits, target = example()

    def call():
        leaf = logits.clone().requires_grad_()
        checkpoint(
            lambda x: F.cross_entropy(x * 2, target), leaf, use_reentrant=reentrant
        ).backward()
        return leaf.grad

    assert accelerated(assert_same(call)) >= 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms_and_subclasses_stay_torchs():
    class Marked(torch.Tensor):
        pass

    logits, target = example()

    def loss_of(x):
        return F.cross_entropy(x, target)

    for call in (
        lambda: torch.func.grad(loss_of)(logits),
        lambda: torch.func.vmap(torch.func.grad(loss_of))(logits.expand(2, 6, 9)),
        lambda: torch.func.jvp(loss_of, (logits,), (logits,)),
        lambda: loss_of(logits.as_subclass(Marked)),
    ):
        assert accelerated(assert_same(call)) == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_saved_graphs_do_not_hold_our_ops(handle):
    from torch.fx.experimental.proxy_tensor import make_fx

    logits, target = example()
    loss = nn.CrossEntropyLoss()
    rows = {0: torch.export.Dim("rows")}
    exported = torch.export.export(loss, (logits, target), dynamic_shapes=(rows, rows))
    traced = torch.jit.trace(loss, (logits.requires_grad_(), target))
    torch.jit.save(traced, io.BytesIO())
    graphs = [exported, exported.run_decompositions(), traced.graph, make_fx(loss)(logits, target)]
    for graph in map(str, graphs):
        assert "pyutils" not in graph and ("cross_entropy_loss" in graph or "log_softmax" in graph)


@pytest.mark.slow
@pytest.mark.compiles
def test_compiled_code_is_left_to_the_compiler():
    logits, target = example()

    def compiled(x):
        torch.compiler.reset()
        return torch.compile(F.cross_entropy, backend="aot_eager", fullgraph=True)(x, target)

    assert accelerated(assert_same(with_gradient(compiled, logits))) == 0


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.filterwarnings("error")
def test_code_that_the_compiler_skips_is_accelerated():
    logits, target = example()
    skipped = torch.compiler.disable(lambda x: F.cross_entropy(x, target), recursive=False)
    compiled = torch.compile(lambda x: skipped(x * 2), backend="aot_eager")
    assert accelerated(assert_same(with_gradient(compiled, logits))) == 1


def test_the_copy_of_the_logits_becomes_their_gradient(handle):
    logits, target = torch.randn(64, 4096, requires_grad=True), torch.arange(64)
    peak = extra_peak_bytes(lambda: torch.autograd.grad(F.cross_entropy(logits, target), logits))
    assert peak < 1.1 * logits.nbytes


def rows(dtype=torch.float32, device="cpu", trailing=()):
    return [(10 * torch.randn(n, *trailing, device=device)).to(dtype) for n in (3, 0, 5, 1)]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_sequence(dtype, batch_first, side, device):
    sequences = rows(dtype, device, (2,))
    with kernels_run() as kernels:
        report = assert_same(lambda: pad_sequence(sequences, batch_first, 1, side), rtol=0, atol=0)
    assert accelerated(report) == 1 and kernels == {"pad"}


def test_pad_sequence_has_gradients(device):
    def padded(x):
        return pad_sequence(x.split([2, 1, 3]), padding_value=0.1)

    assert accelerated(assert_same(with_gradient(padded, example(device)[0]))) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ([torch.ones(2).long(), torch.tensor([0.5])],),
        (rows(torch.int64), True, 0.5),
        (rows(torch.int64), True, math.nan),
        (rows(torch.int64), True, 2.0**63),
        (rows(torch.uint8), True, -1),
        (rows(torch.bool), True, 2),
        (rows(torch.float16), True, 1e9),
        (rows(), True, -math.inf),
        (rows(), True, 0, "middle"),
        (rows(torch.complex64),),
        ([torch.ones(2, 3), torch.ones(1, 1)],),
        ([torch.ones(2, 3), torch.ones(1, 2)],),
        ([torch.ones(2, 3).T, torch.ones(1, 2)],),
        ([torch.ones(()), torch.ones(())],),
        (torch.ones(3, 2),),
        ([],),
    ],
)
def test_odd_padding_gives_torchs_result_or_error(arguments):
    assert_same(lambda: pad_sequence(*arguments), rtol=0, atol=0)


def test_our_own_calls_work_while_patched(handle, backend):
    logits, target = example()
    expected = -logits.log_softmax(1)[range(6), target].mean()
    for loss in (pyutils.cross_entropy, F.cross_entropy):
        torch.testing.assert_close(loss(logits, target), expected)
    for pad in (pyutils.pad_sequence, pad_sequence):
        assert pad([torch.ones(2), torch.ones(1)]).tolist() == [[1, 1], [1, 0]]
    assert ("no kernel for cpu" in handle.report()) == (backend == "python")
