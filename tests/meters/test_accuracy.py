import pytest
import torch

from pyutils import accuracy

SCORES = torch.tensor([[3.0, 2, 1], [3, 2, 1], [3, 2, 1], [1, 2, 3]])
TARGET = torch.tensor([0, 1, 2, 2])


@pytest.mark.parametrize("target", [TARGET, TARGET[:, None], TARGET.int()])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_percentages(target, dtype):
    results = accuracy(SCORES.to(dtype), target, topk=(2, 1, 3, 5))
    assert type(results) is list
    torch.testing.assert_close(results, [torch.tensor([p]) for p in (75.0, 50.0, 100.0, 100.0)])


def test_a_perfect_score_is_exactly_100(device):
    for n in range(1, 100):
        assert accuracy(torch.eye(n, device=device), torch.arange(n, device=device))[0] == 100


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((SCORES, TARGET[:1]), ValueError, r"target .*\(1,\)"),
        ((SCORES, torch.zeros(4, 2)), ValueError, r"target .*\(4, 2\)"),
        ((SCORES[0], TARGET), ValueError, r"output .*\(3,\)"),
        ((SCORES[:, :0], TARGET), ValueError, r"output .*\(4, 0\)"),
        ((SCORES, TARGET, (0,)), ValueError, "topk .*0"),
        ((SCORES, TARGET, 5), TypeError, "topk .*5"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        accuracy(*arguments)


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ([0, -100], {}, [100, 100]),
        ([-100, -100], {}, [0, 0]),
        ([0, 1], {"ignore_index": 0}, [0, 100]),
    ],
)
def test_ignored_targets_do_not_count(target, options, expected, device):
    scores, target = SCORES[:2].to(device), torch.tensor(target, device=device)
    assert accuracy(scores, target, (1, 2), **options) == expected


def test_byte_targets_are_not_taken_for_the_ignored_one():
    target = torch.tensor([156, 1], dtype=torch.uint8)
    assert accuracy(torch.eye(200)[[156, 0]], target) == [50]


@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 1)])
def test_tokens(shape):
    scores = torch.cat([SCORES.view(2, 2, 3), torch.zeros(2, 1, 3)], dim=1)[:, :-1]
    target = torch.tensor([0, 1, -100, 2]).view(shape)
    expected = [torch.tensor([200 / 3]), torch.tensor([100.0])]
    torch.testing.assert_close(accuracy(scores, target, (1, 2)), expected)
    with pytest.raises(ValueError, match=r"target must have shape \(2, 2\)"):
        accuracy(scores, target.flatten())


def test_mixup_targets_count_as_their_likeliest_class():
    mixed = 0.7 * torch.eye(3)[TARGET] + 0.3 * torch.eye(3)[TARGET.flip(0)]
    assert accuracy(SCORES, mixed, (1, 2)) == accuracy(SCORES, TARGET, (1, 2)) == [50, 75]


@pytest.mark.parametrize("scores", [SCORES[:0], torch.empty(0)])
def test_an_empty_batch_scores_0(scores):
    torch.testing.assert_close(accuracy(scores, TARGET[:0], (1, 5)), [torch.zeros(1)] * 2)
