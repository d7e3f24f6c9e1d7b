"""Known values, memory, errors and the module."""

import copy
import math
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pyutils import LabelSmoothingCrossEntropy, cross_entropy
from support.memory import extra_peak_bytes
from tests.loss.reference import loss_and_grads, reference_loss


@pytest.fixture
def tensor(device):
    return lambda values, **options: torch.tensor(values, device=device, **options)


def about(value):
    return pytest.approx(value, abs=5e-5)


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
def test_known_values(device, backend, tensor, index_dtype):
    def loss(logits, target, smoothing=0.1):
        criterion = LabelSmoothingCrossEntropy(smoothing)
        return criterion(tensor(logits, dtype=torch.float32), tensor(target, dtype=index_dtype))

    # CUDA documents 2 units in the last place for expf, and 1 for logf. The loss is log(1.503) plus
    # 0.1. Of that sum, 0.503 comes from expf, and a unit of its logarithm is 2**-25.
    error = 1e-7 + (2 * 2**-23 * 0.503 / 1.503 + 2**-25 if device == "cuda" else 0)
    assert loss([[1, 2, 3]], [2]).item() == pytest.approx(0.5076060, abs=error)
    assert loss([1, 2, 3], 2).item() == pytest.approx(0.5076060, abs=error)
    assert loss([[0, 0, -math.inf]], [0], 0).item() == pytest.approx(0.693147, abs=1e-6)
    assert loss([[[5, 0], [0, 5]]], [[0, 1]]).item() == about(0.2567)
    assert loss([[[5, 0], [0, 5]]], [0, 1]).item() == about(0.2567)


@pytest.mark.parametrize("ignored", [[9, -9, 0], [-math.inf] * 3, [math.nan] * 3])
@pytest.mark.parametrize("extra_classes", [0, 20])
def test_rows_that_do_not_count_leave_no_trace(device, backend, tensor, ignored, extra_classes):
    logits = tensor([[2.0, 0, 0] + [0] * extra_classes, ignored + [0] * extra_classes])
    criterion = LabelSmoothingCrossEntropy()
    alone, grad_alone = loss_and_grads(criterion, [logits[:1]], tensor([0]))
    assert extra_classes or alone.item() == about(0.3729)
    for target, options in [([0, -100], {}), ([0, 0], {"token_weight": tensor([True, False])})]:
        loss, grad = loss_and_grads(criterion, [logits], tensor(target), **options)
        assert_close((loss, grad[:1]), (alone, grad_alone))
        assert not grad[1].any()


@pytest.mark.parametrize("class_dim", [1, -1])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"z_loss": 0.1, "softcap": 3}])
def test_nan_in_an_ignored_row_of_any_layout(device, backend, class_dim, options):
    logits, target = torch.randn(2, 5, 5, device=device), torch.randint(5, (2, 5), device=device)
    target[1, 3] = -100
    expected = loss_and_grads(cross_entropy, [logits], target, class_dim=class_dim, **options)
    logits[1, 3, 3] = math.nan
    actual = loss_and_grads(cross_entropy, [logits], target, class_dim=class_dim, **options)
    assert_close(actual, expected)


def test_a_mean_over_no_targets_is_nan_with_a_zero_gradient(device, backend, tensor):
    logits = torch.randn(2, 9, device=device)
    loss, grad = loss_and_grads(LabelSmoothingCrossEntropy(), [logits], tensor([-100, -100]))
    assert loss.isnan() and not grad.any()


@pytest.mark.parametrize(("shape", "expected"), [((1, 32000), 10.3735), ((128, 1000), 6.9078)])
def test_float16_does_not_overflow(device, backend, tensor, shape, expected):
    logits = torch.zeros(shape, dtype=torch.float16, device=device)
    loss = LabelSmoothingCrossEntropy()(logits, tensor([0] * shape[0]))
    assert_close(loss, tensor(expected, dtype=torch.float16), rtol=0, atol=0)


def test_the_loss_scale_comes_before_rounding(device, backend, tensor):
    logits = torch.zeros(4096, 32000, dtype=torch.float16, device=device, requires_grad=True)
    loss = LabelSmoothingCrossEntropy(dtype=torch.float32)(logits, tensor([0] * 4096))
    (loss * 65536).backward()
    assert loss.dtype == torch.float32
    for extreme in logits.grad[:, 1:].aminmax():
        assert extreme.item() == pytest.approx(0.9 * 65536 / 4096 / 32000, rel=1e-3)


@pytest.mark.huge
def test_more_than_two_billion_logits(device, native_backend, tensor):
    rows, classes = 16385, 131072
    logits = torch.zeros(rows, classes, dtype=torch.bfloat16, device=device, requires_grad=True)
    loss = LabelSmoothingCrossEntropy(dtype=torch.float32)(logits, tensor([classes - 1] * rows))
    loss.backward()
    assert loss.item() == about(11.7835)
    expected = torch.full((classes,), 0.9 / classes / rows, device=device)
    expected[-1] -= 0.9 / rows
    assert_close(logits.grad[-1].float(), expected, rtol=2**-8, atol=0)


def test_micro_batches_add_up_with_a_normalizer(device, backend, tensor):
    logits, target = tensor([[2.0, 0, 0]] * 4), tensor([1, 0, 0, 0])
    criterion = LabelSmoothingCrossEntropy()
    first = criterion(logits[:1], target[:1], normalizer=4)
    assert (first + criterion(logits[1:], target[1:], normalizer=torch.tensor(4))).item() == about(
        0.8229
    )


def test_logits_are_left_alone_unless_asked(device, native_backend, tensor):
    def through_tanh(z, inplace):
        return LabelSmoothingCrossEntropy(inplace_backward=inplace)(z.tanh(), tensor([0]))

    z = tensor([[1.0, 0, 0]], requires_grad=True)
    expected = [about(-0.1748), about(0.2081), about(0.2081)]
    assert torch.autograd.grad(through_tanh(z, False), z)[0][0].tolist() == expected
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        through_tanh(z, True).backward()
    checkpoint(through_tanh, z, True, use_reentrant=False).backward()
    assert z.grad[0].tolist() == expected

    with torch.autograd.graph.save_on_cpu():
        offloaded = z.tanh()
    compiled = torch.compile(lambda z: z.tanh().view(1, 1, 3), backend="aot_eager")(z)
    for logits in (offloaded, compiled):
        loss = LabelSmoothingCrossEntropy(inplace_backward=True)(logits, tensor([0]))
        assert torch.autograd.grad(loss, z)[0][0].tolist() == expected


@pytest.mark.parametrize("class_dim", [1, 2])
def test_inplace_backward(device, native_backend, class_dim):
    whole = torch.randn(3, 21, 20, device=device)
    last_step, logits = whole[:, -1].clone(), whole[:, :-1]
    target = torch.randint(20, (3, 20), device=device)
    options = {"class_dim": class_dim, "softcap": 3.0, "label_smoothing": 0.1}
    expected = loss_and_grads(cross_entropy, [logits], target, **options)
    actual = loss_and_grads(cross_entropy, [logits], target, inplace_backward=True, **options)
    assert_close(actual, expected, rtol=0, atol=0)
    assert torch.equal(logits, expected[1]) and whole._version > 0
    assert torch.equal(whole[:, -1], last_step)
    with pytest.raises(ValueError, match="share memory"):
        cross_entropy(logits[:1].expand(3, 20, 20).requires_grad_(), target, inplace_backward=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inplace", "limit"), [(False, 1.05), (True, 0.05)])
def test_extra_memory(device, native_backend, dtype, inplace, limit):
    logits = torch.randn(512, 1000, device=device).to(dtype).requires_grad_()
    target = torch.randint(1000, (512,), device=device)
    criterion = LabelSmoothingCrossEntropy(dtype=torch.float32, inplace_backward=inplace)
    peak = extra_peak_bytes(lambda: criterion(logits, target).backward(), device)
    assert 0 < peak <= limit * logits.nbytes


def test_views_are_read_without_a_copy(device, native_backend):
    sequences = torch.randn(4, 33, 1000, device=device)[:, :-1]
    images = torch.randn(2, 300, 8, 8, device=device)
    choices = torch.randn(2, 4, 9, 500, device=device)[:, :, :-1]
    for logits, class_dim in [(sequences, 2), (images, 1), (choices, 3)]:
        rows = logits.select(class_dim, 0).shape
        target = torch.randint(300, rows, device=device)
        loss = lambda: cross_entropy(logits, target, class_dim=class_dim)  # noqa: B023, E731
        assert extra_peak_bytes(loss, device) < 0.05 * logits.nbytes


def test_learned_weights_get_gradients(device, backend):
    shapes = [(5, 9), (9,), (5,), ()]
    inputs = [torch.rand(shape, dtype=torch.float64, device=device) + 0.5 for shape in shapes]
    inputs[2][1] = 0
    target = torch.tensor([0, 1, -100, 3, 8], device=device)

    def loss(logits, weight, tokens, normalizer):
        options = {"token_weight": tokens, "label_smoothing": 0.1}
        return cross_entropy(logits, target, weight, **options) + cross_entropy(
            logits, target, weight, normalizer=normalizer, **options
        )

    for learned in (1, 2, 3):
        leaves = [x.detach().requires_grad_(i in (0, learned)) for i, x in enumerate(inputs)]
        assert torch.autograd.gradcheck(loss, leaves)


@pytest.mark.parametrize("bad", [3, -1, 2**40, -(2**63)])
def test_a_target_out_of_range(backend, bad):
    with pytest.raises(IndexError, match=str(bad)):
        cross_entropy(torch.zeros(2, 3), torch.tensor([0, bad]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": [[0.0]]}, TypeError, "input.*list"),
        ({"input": torch.zeros(2, 3).long()}, TypeError, "input.*int64"),
        ({"input": torch.zeros(2, 3).to_sparse()}, TypeError, "input.*sparse"),
        ({"input": torch.zeros(())}, ValueError, "input.*0-d"),
        ({"input": torch.zeros(2, 0)}, ValueError, "no classes"),
        ({"target": torch.zeros(3).long()}, ValueError, r"target.*\(2,\).*\(3,\)"),
        ({"target": torch.zeros(2)}, TypeError, "target.*float32"),
        ({"target": torch.zeros(2, device="meta").long()}, ValueError, "target is on meta"),
        ({"input": torch.zeros(2, 4, 3), "target": torch.zeros(3, 2).long()}, ValueError, "target"),
        ({"weight": torch.ones(2)}, ValueError, r"weight.*\(3,\)"),
        ({"token_weight": torch.ones(3)}, ValueError, r"token_weight.*\(2,\)"),
        ({"normalizer": torch.ones(2)}, ValueError, "normalizer"),
        ({"normalizer": 2, "reduction": "sum"}, ValueError, "normalizer"),
        ({"normalizer": -1}, ValueError, "normalizer"),
        ({"ignore_index": 2**63}, ValueError, "ignore_index must be at most"),
        ({"class_dim": 2}, ValueError, "class_dim"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(**{"input": torch.zeros(2, 3), "target": torch.zeros(2).long(), **change})


@pytest.mark.parametrize("name", ["input", "target", "weight", "token_weight", "normalizer"])
def test_freed_storage_is_refused(device, backend, name):
    shapes = {"input": (2, 3), "target": 2, "weight": 3, "token_weight": 2, "normalizer": ()}
    arguments = {key: torch.ones(shape, device=device).half() for key, shape in shapes.items()}
    arguments["target"] = arguments["target"].int()
    arguments[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name}.*freed"):
        cross_entropy(**arguments)


def test_flat_token_weights_go_with_flat_targets(device, backend):
    logits, target = torch.randn(2, 3, 6, device=device), torch.arange(6, device=device)
    criterion = LabelSmoothingCrossEntropy()
    flat = criterion(logits.view(6, 6), target, token_weight=target)
    assert_close(criterion(logits, target, token_weight=target), flat)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("smoothing", 1),
        ("smoothing", -0.1),
        ("smoothing", "0.1"),
        ("weight", [1.0]),
        ("weight", torch.ones(2, 2)),
        ("ignore_index", 0.5),
        ("reduction", "avg"),
        ("z_loss", math.nan),
        ("softcap", 0),
        ("softcap", math.inf),
        ("dtype", torch.int32),
        ("inplace_backward", "no"),
    ],
)
def test_bad_module_options_are_named(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        LabelSmoothingCrossEntropy(**{option: value})


def test_the_module(device, backend):
    options = {"ignore_index": 2, "reduction": "sum", "z_loss": 0.1, "softcap": 2.0}
    criterion = LabelSmoothingCrossEntropy(weight=torch.rand(5), **options).to(device)
    assert repr(criterion).endswith("(label smoothing: 0.1)")
    assert (criterion.confidence, criterion.state_dict()) == (0.9, {})
    criterion.smoothing = 0.25
    assert criterion.confidence == 0.75
    with pytest.raises(ValueError, match="smoothing"):
        criterion.smoothing = 1
    logits, target = torch.randn(5, 5, device=device), torch.arange(5, device=device)
    exact = reference_loss(
        logits.double(), target, criterion.weight, label_smoothing=0.25, **options
    )
    for version in (criterion, copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion))):
        assert_close(version(logits, target), exact.float())
