import pickle

import pytest
import torch
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy

from tests.patching.compare import accelerated, assert_same, kernels_run, with_gradient

pytestmark = pytest.mark.usefixtures("any_size")

X, Y = torch.linspace(-3, 3, 54).view(6, 9), torch.tensor([0, 8, 3, 3, 1, 7])
P = X.flip(0).softmax(1)
SMOOTH, SOFT = LabelSmoothingCrossEntropy(0.2), SoftTargetCrossEntropy()


def compare(loss, logits, target, **tolerance):
    return assert_same(with_gradient(lambda x: loss(x, target), logits), **tolerance)


@pytest.mark.parametrize(("loss", "target"), [(SMOOTH, Y), (SOFT, P), (SOFT, 3 * P - 0.1)])
def test_the_kernel_gives_timms_loss(loss, target, device):
    with kernels_run() as kernels:
        assert accelerated(compare(loss, X.to(device), target.to(device))) == 1
    assert kernels == {"cross_entropy", "cross_entropy_backward"}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("loss", "target"), [(SMOOTH, Y), (SOFT, P), (SOFT, P.bfloat16())])
def test_dtypes_are_promoted_as_by_timm(loss, target, autocast, device):
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        report = compare(loss, X.to(device).bfloat16(), target.to(device), rtol=0.02, atol=0.004)
    assert accelerated(report) == 1


@pytest.mark.parametrize(
    ("loss", "logits", "target"),
    [
        (SMOOTH, X, torch.full((6,), -100)),
        (SMOOTH, X, Y + 1),
        (SMOOTH, X, Y[:1]),
        (SMOOTH, X, Y.int()),
        (SMOOTH, X, P),
        (SMOOTH, X.view(2, 3, 9), Y.view(2, 3)),
        (SMOOTH, X, Y.tolist()),
        (LabelSmoothingCrossEntropy(-0.1), X, Y),
        (SOFT, X, P[0]),
        (SOFT, X, P[:, :1]),
        (SOFT, X, P.double()),
        (SOFT, X, torch.eye(9).long()[Y]),
        (SOFT, X[:, :6], Y),
        (SOFT, X.view(2, 3, 9), P.view(2, 3, 9)),
    ],
)
def test_what_timm_broadcasts_or_refuses_stays_timms(loss, logits, target):
    assert accelerated(compare(loss, logits, target)) == 0


def test_a_smoothing_that_was_changed_without_its_confidence():
    loss = LabelSmoothingCrossEntropy(0.1)
    loss.smoothing = 0.3
    assert accelerated(compare(loss, X, Y)) == 0


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_can_be_scripted_traced_compiled_and_pickled(handle):
    expected = torch.nn.functional.cross_entropy(X, Y, label_smoothing=0.2)
    scripted, traced = torch.jit.script(SMOOTH), torch.jit.trace(SMOOTH, (X, Y))
    for loss in (scripted, traced, torch.compile(SMOOTH, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(loss(X, Y), expected)
    assert "log_softmax" in str(scripted.graph) and "log_softmax" in str(traced.graph)
    assert b"pyutils" not in pickle.dumps(SMOOTH.forward)
