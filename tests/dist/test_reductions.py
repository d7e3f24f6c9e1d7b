import math

import numpy as np
import pytest
import torch

from pyutils import dist, dist_all_gather_dict_avg, gather_score, reduce_dict
from support.ranks import rank_outcomes, run_ranks


def call_with_own_arguments(function, *arguments_by_rank):
    return function(*arguments_by_rank[dist.get_rank()])


def on_ranks(function, *arguments_by_rank, run=run_ranks):
    return run(
        call_with_own_arguments, function, *arguments_by_rank, world_size=len(arguments_by_rank)
    )


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_one_process():
    values, score = {"loss": torch.tensor(1.0), "step": 2}, object()
    assert reduce_dict(values) is values
    assert dist_all_gather_dict_avg(values) == values
    assert gather_score(score, 3) is score


def test_reduce_dict_averages_every_kind_of_value():
    def values(x):
        return {
            "vector": torch.full((2, 3), float(x), requires_grad=True),
            "half": torch.tensor(x * 30000, dtype=torch.float16),
            "bfloat": torch.tensor(x, dtype=torch.bfloat16),
            "int": torch.tensor(x),
            "number": x,
        }

    expected = {
        "bfloat": torch.tensor(1.5, dtype=torch.bfloat16),
        "half": torch.tensor(45000, dtype=torch.float16),
        "int": torch.tensor(1.5),
        "number": torch.tensor(1.5, dtype=torch.float64),
        "vector": torch.full((2, 3), 1.5),
    }
    for result in on_ranks(reduce_dict, [values(1)], [dict(reversed(values(2).items()))]):
        assert_same(result, expected)
        assert not result["vector"].requires_grad


@pytest.mark.parametrize("other", [torch.tensor(3.0), torch.tensor(3), 3])
@pytest.mark.parametrize("average", [True, False])
def test_reduce_dict_of_a_steps_losses(average, other):
    first = {"loss": torch.tensor(1.0, requires_grad=True), "error": torch.tensor([math.inf])}
    second = {"error": torch.tensor([1.0]), "loss": other}
    expected = {"error": torch.tensor([math.inf]), "loss": torch.tensor(2.0 if average else 4.0)}
    for result in on_ranks(reduce_dict, [first, average], [second, average]):
        assert_same(result, expected)
        assert not result["loss"].requires_grad


def test_reduce_dict_sums_integers_exactly():
    first = {
        "big": torch.tensor(2**60),
        "bool": torch.tensor(True),
        "byte": torch.tensor(200, dtype=torch.uint8),
        "int32": torch.tensor(1, dtype=torch.int32),
        "mixed": torch.tensor(0.5),
    }
    second = first | {"big": torch.tensor(1), "mixed": 0}
    expected = {
        "big": torch.tensor(2**60 + 1),
        "bool": torch.tensor(2),
        "byte": torch.tensor(400),
        "int32": torch.tensor(2, dtype=torch.int32),
        "mixed": torch.tensor(0.5),
    }
    for result in on_ranks(reduce_dict, [first, False], [second, False]):
        assert_same(result, expected)


def test_dict_average_covers_the_ranks_that_have_a_key():
    many = {f"key{index}": index for index in range(2000)}
    first = {"loss": 1, "tensor": torch.tensor([1.0]), "array": np.ones(2), **many}
    second = {"only": torch.tensor(7.0), "array": np.zeros(2), "tensor": torch.tensor([2.0])}
    for result in on_ranks(dist_all_gather_dict_avg, [first, 2, 0], [second | {"loss": 2}]):
        assert (result["loss"], type(result["loss"])) == (1.5, float)
        torch.testing.assert_close(result["tensor"], torch.tensor([1.5]))
        torch.testing.assert_close(result["only"], torch.tensor(7.0))
        assert result["array"].tolist() == [0.5, 0.5]
        assert result["key1999"] == 1999


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([(1, 1), (3, 3)], 2.5),
        ([(torch.tensor([1.0]), torch.tensor(1)), (np.float32(3), 3)], 2.5),
        ([(math.nan, 0), (3, 2)], 3.0),
        ([(1e30, 10**10), (1e30, 10**10)], 1e30),
        ([(1, 0), (1, 0)], math.nan),
    ],
)
def test_gather_score(arguments, expected):
    for result in on_ranks(gather_score, *arguments):
        torch.testing.assert_close(result, torch.tensor(expected), equal_nan=True)


@pytest.mark.parametrize(
    ("function", "first", "second", "kind", "message"),
    [
        (reduce_dict, [{"a": 1}], [{"a": 1, "b": 2}], ValueError, "'b' on rank(s) [0]"),
        (reduce_dict, [{"a": torch.ones(())}], [{"b": torch.ones(())}], ValueError, "no key 'a'"),
        (reduce_dict, [{"a": torch.ones(())}], [{"a": torch.ones(1)}], ValueError, "1: (1,)"),
        (reduce_dict, [{}], [{0: 1, "b": 2}], ValueError, "0 on rank(s) [0]"),
        (reduce_dict, [{"a": torch.ones(2)}], [{"a": torch.ones(3)}], ValueError, "1: (3,)"),
        (reduce_dict, [{"a": 1}], [{"a": "text"}], TypeError, "input_dict['a']"),
        (reduce_dict, [{"a": 1}], [None], TypeError, "mapping"),
        (dist_all_gather_dict_avg, [{"a": 1}], [{"a": np.ones(2)}], ValueError, "shape of 'a'"),
        (dist_all_gather_dict_avg, [{}], [{}, 4], ValueError, "world_size=4"),
        (gather_score, [1, 1], [torch.ones(2), 1], ValueError, "x must"),
        (gather_score, [1, 1], [1, -1], ValueError, "n must"),
    ],
)
def test_bad_input_gives_every_rank_the_same_error(function, first, second, kind, message):
    errors = on_ranks(function, first, second, run=rank_outcomes)
    assert [type(error) for error in errors] == [kind, kind]
    assert message in str(errors[0]) == str(errors[1])
