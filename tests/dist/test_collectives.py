import errno
import threading

import pytest
import torch

from pyutils import dist
from pyutils._core.ranks import gather_results
from support.ranks import rank_outcomes, run_ranks


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def gather_unequal_objects():
    with torch.inference_mode():
        return gather_results(lambda: "x" * 10_000 * dist.get_rank())


def fail_above_rank_zero():
    def step():
        if dist.get_rank() == 1:
            raise OSError(errno.ENOSPC, "No space left on device", "model.pt")
        if dist.get_rank() == 2:
            raise KeyError("later")

    gather_results(step)


def send_what_cannot_be_pickled():
    def step():
        if dist.get_rank() == 1:
            raise NeedsTwoArguments("this", "that")

    with pytest.raises(TypeError, match="pickle"):
        gather_results(lambda: threading.Lock() if dist.get_rank() == 1 else None)
    with pytest.raises(Exception, match="this and that"):
        gather_results(step)
    return gather_results(dist.get_rank)


def test_without_a_group_the_object_comes_back_alone():
    lock = threading.Lock()
    assert gather_results(lambda: lock) == [lock]


def test_every_rank_gets_every_object():
    assert run_ranks(gather_unequal_objects) == [["", "x" * 10_000]] * 2


def test_every_rank_raises_the_first_failure():
    for error in rank_outcomes(fail_above_rank_zero, world_size=3):
        assert isinstance(error, OSError)
        assert (error.errno, error.filename) == (errno.ENOSPC, "model.pt")


def test_unpicklable_values_and_errors_leave_the_group_usable():
    assert run_ranks(send_what_cannot_be_pickled) == [[0, 1]] * 2
