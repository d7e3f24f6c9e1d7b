"""The loss under torch's compilers, transforms and modes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from pyutils import LabelSmoothingCrossEntropy, cross_entropy
from pyutils.ops import native
from tests.loss.cases import assert_opcheck
from tests.loss.reference import loss_and_grads, reference_stats
from tests.versions import OP_ERROR


@pytest.mark.parametrize(("reduction", "dtype"), [(0, torch.float32), (1, torch.bfloat16)])
def test_opcheck(device, reduction, dtype):
    logits = torch.randn(2, 9, 3, device=device).to(dtype).movedim(1, -1)
    target = torch.randint(9, (2, 3), device=device)
    weight, tokens = torch.rand(9, device=device), torch.rand(2, 3, device=device)
    rest = (target, weight, tokens, None, -100, reduction, 0.1, 0.01, 5.0)
    assert_opcheck(torch.ops.pyutils.cross_entropy, logits.detach().requires_grad_(), *rest)

    loss, *saved = torch.ops.pyutils.cross_entropy(logits, *rest)
    for source in (logits, None):
        rest = (torch.ones_like(loss), target, weight, *saved, 5.0)
        assert_opcheck(torch.ops.pyutils.cross_entropy_backward_, logits.clone(), source, *rest)


def test_the_ops_check_their_own_arguments(device, native_backend):
    logits, target = torch.zeros(2, 3, device=device), torch.zeros(2, device=device).long()
    options = (-100, 1, 0.0, 0.0, 0.0)
    for tensors, message in [
        ((logits[0], target, None), "2-D or 3-D"),
        ((logits, target[:1], None), "target must have 2"),
        ((logits, target.int(), None), "target must be Long"),
        ((logits, target, logits[0, :2]), "weight must have 3"),
        ((logits.long(), target, None), "logits cannot be Long"),
    ]:
        with pytest.raises(OP_ERROR, match=message):
            torch.ops.pyutils.cross_entropy(*tensors, None, None, *options)
    loss, coefficients, divisor = torch.ops.pyutils.cross_entropy(
        logits, target, None, None, None, *options
    )
    for grad, saved, message in [
        (logits[:1].clone(), coefficients, "grad_logits"),
        (logits.clone(), coefficients[:3], "coefficients"),
    ]:
        with pytest.raises(OP_ERROR, match=message):
            torch.ops.pyutils.cross_entropy_backward_(
                grad, logits, loss, target, None, saved, divisor, 0.0
            )


def test_an_exported_graph_runs_where_there_is_no_kernel(monkeypatch):
    monkeypatch.setattr(native, "backend", "python")
    logits, target = torch.randn(4, 9), torch.tensor([0, 8, -100, 3])
    ops, ids, options = torch.ops.pyutils, target[:, None], (-100, 1, 0.1, 0.0, 0.0)
    graphs = [
        (ops.cross_entropy.default, (target, None, None, None, *options)),
        (ops.token_stats.default, (ids, -100, 1.0, 0.0)),
    ]
    expected = [
        loss_and_grads(F.cross_entropy, [logits], target, label_smoothing=0.1),
        loss_and_grads(lambda x: reference_stats(x, ids)[0], [logits]),
    ]
    for (op, rest), (loss, grad) in zip(graphs, expected, strict=True):
        assert_close(op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, logits, *rest)[0], loss)
        assert_close(loss_and_grads(lambda x, o=op, r=rest: o(x, *r)[0], [logits])[1], grad)


def test_compiled_module(device, compiling_backend):
    criterion = LabelSmoothingCrossEntropy()
    compiled = torch.compile(criterion, fullgraph=True)
    logits = torch.tensor([[2.0, 0, 0], [-math.inf] * 3], device=device)
    loss, grad = loss_and_grads(compiled, [logits], torch.tensor([0, -100], device=device))
    assert loss.item() == pytest.approx(0.3729, abs=5e-5) and not grad[1].any()
    # Another shape makes the sizes symbolic.
    logits, target = torch.randn(7, 20, device=device), torch.randint(20, (7,), device=device)
    assert_close(*(loss_and_grads(f, [logits], target) for f in (compiled, criterion)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_with_every_option(device, compiling_backend, dynamic):
    def loss(logits, target, weight, tokens):
        options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 4, "normalizer": 3.0}
        return cross_entropy(
            logits * 2, target, weight, token_weight=tokens, inplace_backward=True, **options
        )

    logits, target = torch.randn(2, 9, 3, 4, device=device), torch.randint(9, (2, 3, 4))
    rest = [x.to(device) for x in (target, torch.rand(9), torch.rand(2, 3, 4))]
    compiled = torch.compile(loss, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_close(*(loss_and_grads(f, [logits], *rest) for f in (compiled, loss)))


def test_a_changing_normalizer_does_not_compile_again(device, compiling_backend):
    logits, target = torch.randn(4, 9, device=device), torch.arange(4, device=device)
    compiled = torch.compile(cross_entropy, fullgraph=True, backend="aot_eager")
    total = cross_entropy(logits, target, reduction="sum")
    for count in range(3, 15):
        assert_close(compiled(logits, target, normalizer=float(count)), total / count)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, backend, dtype):
    logits = torch.randn(6, 50, device=device).to(dtype)
    target, weight = torch.randint(50, (6,), device=device), torch.rand(50, device=device)
    with torch.autocast(device, dtype):
        loss, grad = loss_and_grads(LabelSmoothingCrossEntropy(weight=weight), [logits], target)
    expected = loss_and_grads(
        F.cross_entropy, [logits.float()], target, weight, label_smoothing=0.1
    )
    assert_close((loss, grad), (expected[0], expected[1].to(dtype)))


def test_func_transforms(device, backend):
    logits = torch.randn(3, 4, 9, dtype=torch.float64, device=device)
    target = torch.randint(9, (3, 4), device=device)

    def results(loss):
        return (
            torch.func.vmap(torch.func.grad(loss))(logits, target),
            torch.func.jvp(lambda x: loss(x, target[0]), (logits[0],), (logits[1],)),
            torch.func.hessian(loss)(logits[0], target[0]),
        )

    theirs = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    assert_close(results(LabelSmoothingCrossEntropy()), results(theirs))


def test_meta_tensors_and_subclasses(backend):
    criterion = LabelSmoothingCrossEntropy()
    logits, target = torch.randn(4, 9), torch.randint(9, (4,))
    loss, grad = loss_and_grads(criterion, [logits.to("meta").half()], target.to("meta"))
    assert (loss.shape, loss.dtype, grad.shape, grad.is_meta) == ((), torch.half, (4, 9), True)

    class Tagged(torch.Tensor):
        pass

    tagged = criterion(logits.as_subclass(Tagged), target)
    assert isinstance(tagged, Tagged)
    assert tagged.item() == pytest.approx(criterion(logits, target).item())


def test_inference_mode_and_lazy_negation(device, backend):
    logits = torch.randn(4, 9, dtype=torch.complex64, device=device).conj().imag
    target = torch.randint(9, (4,), device=device)
    assert_close(*(loss_and_grads(f, [logits], target) for f in (cross_entropy, F.cross_entropy)))
    with torch.inference_mode():
        assert_close(cross_entropy(logits * 1, target), F.cross_entropy(logits, target))
