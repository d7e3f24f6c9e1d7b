import pytest

from pyutils import (
    get_effective_batch_size,
    get_effective_num_gpus,
    get_num_train_optimization_steps,
)
from support.ranks import run_ranks


def sizes_in_a_group():
    return get_effective_num_gpus(0, 1), get_effective_batch_size(64, 0, 1, 4)


def test_one_process():
    assert [get_effective_num_gpus(-1, n) for n in (0, 4)] == [0, 4]
    assert get_effective_batch_size(100, -1, 4, 3) == 8
    assert get_effective_batch_size(32, -1, 0) == 32


def test_a_group_counts_its_ranks():
    assert run_ranks(sizes_in_a_group) == [(2, 8)] * 2


@pytest.mark.parametrize(
    ("items", "batch", "epochs", "steps"), [(10, 4, 3, 7), (7, 5, 45, 63), (100, 1, 0.29, 29)]
)
def test_optimization_steps(items, batch, epochs, steps):
    result = get_num_train_optimization_steps(range(items), batch, epochs)
    assert (result, type(result)) == (steps, int)


def test_bad_input():
    with pytest.raises(ValueError, match="batch_size 7"):
        get_effective_batch_size(7, -1, 4, 2)
    with pytest.raises(ValueError, match=r"gradient_accumulation_steps .*0"):
        get_effective_batch_size(8, -1, 1, 0)
    with pytest.raises(ValueError, match=r"batch_size .*0"):
        get_num_train_optimization_steps([1], 0, 1)
    with pytest.raises(ValueError, match=r"num_train_epochs .*-1"):
        get_num_train_optimization_steps([1], 1, -1)
