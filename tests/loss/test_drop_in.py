"""``CrossEntropyLoss`` and ``cross_entropy`` in place of torch's, and the paths that calls take."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

from pyutils import CrossEntropyLoss, LabelSmoothingCrossEntropy, cross_entropy, token_stats
from tests.loss.reference import loss_and_grads


@pytest.mark.parametrize(
    ("ours", "theirs"), [(cross_entropy, F.cross_entropy), (CrossEntropyLoss, nn.CrossEntropyLoss)]
)
def test_torchs_arguments_come_first(ours, theirs):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(theirs)


@pytest.mark.parametrize("legacy", [(False, None), (None, False), (True, True)])
def test_deprecated_arguments_act_as_in_torch(backend, legacy):
    logits, target = torch.randn(4, 5), torch.arange(4)
    arguments = (torch.rand(5), legacy[0], 2, legacy[1], "none", 0.1)
    with pytest.warns(UserWarning, match="size_average"):
        actual = cross_entropy(logits, target, *arguments)
    with pytest.warns(UserWarning, match="size_average"):
        criterion = CrossEntropyLoss(*arguments)
    with pytest.warns(UserWarning, match="size_average"):
        expected = F.cross_entropy(logits, target, *arguments)
    assert_close((actual, criterion(logits, target)), (expected, expected))


def test_the_module_stands_in_for_torchs(device, backend):
    theirs = nn.CrossEntropyLoss(torch.rand(5), ignore_index=2, label_smoothing=0.1).to(device)
    ours = CrossEntropyLoss(torch.ones(5), ignore_index=2).to(device)
    ours.load_state_dict(theirs.state_dict())
    ours.label_smoothing = 0.1
    assert isinstance(ours, nn.CrossEntropyLoss) and CrossEntropyLoss().state_dict() == {}
    logits, target = torch.randn(2, 5, 5, device=device), torch.randint(5, (2, 5), device=device)
    expected = loss_and_grads(theirs, [logits], target)
    for version in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(loss_and_grads(version, [logits], target), expected)


def test_the_module_passes_on_our_keywords(backend):
    options = {"class_dim": -1, "z_loss": 0.1, "softcap": 2.0, "dtype": torch.float64}
    logits, target = torch.randn(2, 3, 5), torch.randint(5, (2, 3))
    weights = {"token_weight": torch.rand(2, 3), "normalizer": 7}
    actual = CrossEntropyLoss(**options)(logits, target, **weights)
    assert_close(actual, cross_entropy(logits, target, **options, **weights), rtol=0, atol=0)


@pytest.mark.parametrize("module", [CrossEntropyLoss, LabelSmoothingCrossEntropy])
@pytest.mark.parametrize(
    ("option", "value"),
    [("softcap", 1e39), ("softcap", 1e-46), ("z_loss", 1e39), ("skip_masked", "no")],
)
def test_bad_options_are_named(module, option, value):
    with pytest.raises(ValueError, match=option):
        module(**{option: value})


@pytest.mark.parametrize(
    "criterion", [CrossEntropyLoss(label_smoothing=0.1), LabelSmoothingCrossEntropy(0.1)]
)
def test_the_weight_can_become_a_parameter(backend, criterion):
    criterion = copy.deepcopy(criterion)
    criterion.weight = weight = nn.Parameter(torch.rand(5))
    logits, target = torch.randn(4, 5), torch.arange(4)
    loss = criterion(logits, target)
    assert_close(loss, F.cross_entropy(logits, target, weight.detach(), label_smoothing=0.1))
    assert torch.autograd.grad(loss, weight)[0].all()


def test_class_weights_do_not_scale_the_z_loss(device, backend):
    logits = torch.randn(5, 9, dtype=torch.float64, device=device)
    target = torch.tensor([0, 3, -100, 8, 3], device=device)

    def z_term(x, weight):
        return cross_entropy(x, target, weight, z_loss=0.1) - cross_entropy(x, target, weight)

    expected = loss_and_grads(lambda x: 0.1 * x[target >= 0].logsumexp(1).square().mean(), [logits])
    for weight in (None, logits.new_full((9,), 10), logits.new_empty(9).uniform_(1, 9)):
        assert_close(loss_and_grads(z_term, [logits], weight), expected)


@pytest.mark.parametrize("learned", [False, True])
def test_a_batch_of_padding_with_a_normalizer_of_zero(device, backend, learned):
    logits, target = torch.randn(2, 9, device=device), torch.full((2,), -100, device=device)
    tokens = torch.ones(2, device=device, requires_grad=learned)
    for zero in (0, (target != -100).sum()):
        loss, grad = loss_and_grads(
            cross_entropy, [logits], target, token_weight=tokens, normalizer=zero
        )
        assert loss == 0 and not grad.any()
    assert cross_entropy(logits, target + 100, normalizer=0).isinf()


@pytest.mark.parametrize("probabilities", [False, True])
def test_per_sample_gradients(device, backend, probabilities):
    logits, weight = torch.randn(4, 9, device=device), torch.rand(9, device=device)
    target = torch.rand_like(logits) if probabilities else torch.arange(4, device=device)
    options = {"weight": weight, "label_smoothing": 0.1, "reduction": "sum"}
    per_sample = torch.func.vmap(torch.func.grad(lambda x, t: cross_entropy(x, t, **options)))
    whole = torch.func.grad(lambda x: F.cross_entropy(x, target, **options))
    assert_close(per_sample(logits, target), whole(logits))


def test_more_rows_than_one_batch(device, native_backend):
    logits = torch.randn(70_000, 3, dtype=torch.float64, device=device)
    target = torch.randint(3, (70_000,), device=device)
    for options in ({"reduction": "none"}, {"label_smoothing": 0.1}):
        ours, theirs = (
            loss_and_grads(f, [logits], target, **options) for f in (cross_entropy, F.cross_entropy)
        )
        assert_close(ours, theirs)


def test_ordinary_calls_reach_the_kernels_and_show_in_the_profiler(native_backend):
    logits, target = torch.randn(2, 5, 9, requires_grad=True), torch.randint(9, (2, 5))
    calls = [
        lambda: cross_entropy(logits[0], target[0]),
        lambda: cross_entropy(logits[:, :-1], target[:, 1:].int(), class_dim=-1, normalizer=3),
        lambda: cross_entropy(logits, logits.detach().double(), reduction="none").sum(),
        lambda: cross_entropy(logits[0], target[0], torch.rand(9), z_loss=0.1),
        lambda: token_stats(logits, target).entropy.sum(),
    ]
    with profile() as profiler:
        for call in calls:
            call().backward()
    counts = {event.key: event.count for event in profiler.key_averages()}
    assert counts["pyutils::cross_entropy"] == counts["pyutils::cross_entropy_backward_"] == 4
    assert "pyutils::token_stats_backward_" in counts and "aten::log_softmax" not in counts
