"""A run that is restored goes on bit for bit like one that never stopped."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from pyutils import Checkpointer, get_rank
from support.ranks import run_ranks
from tests.checkpoint.states import saved
from tests.checkpoint.training import (
    StatefulDataLoader,
    Training,
    assert_identical,
    make_model,
    whole,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:'set_vital'")

SHUFFLINGS = ["shuffle", "generator", "sampler", "stateful sampler"]


def check_resuming(directory, stops, options):
    """Compare 10 steps with a restart at each of ``stops``, and return this rank's outcome."""
    expected = Training(directory, 0, **options).train(10).everything()
    # Saving must not disturb a run either.
    assert_identical(Training(directory, 0, **options).train(10, stops).everything(), expected)
    for stop in stops:
        resumed = Training(directory, 1, **options).restore(stop).train(10)
        assert_identical(resumed.everything(), expected)
    return expected


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("shuffling", SHUFFLINGS)
def test_from_any_step(tmp_path, shuffling, background):
    check_resuming(tmp_path, range(1, 10), {"shuffling": shuffling, "background": background})


@pytest.mark.parametrize("shuffling", SHUFFLINGS)
def test_with_loader_workers(tmp_path, shuffling):
    check_resuming(tmp_path, [4, 7], {"shuffling": shuffling, "workers": 1})


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shuffling", SHUFFLINGS)
def test_from_between_two_epochs(tmp_path, shuffling, workers):
    options = {"shuffling": shuffling, "workers": workers}
    expected = Training(tmp_path, 0, **options).train(10, [4], between_epochs=True).everything()
    resumed = Training(tmp_path, 1, **options).restore(between_epochs=True)
    assert_identical(resumed.train(10).everything(), expected)


def test_from_before_the_first_step(tmp_path):
    run = Training(tmp_path, 0)
    run.checkpointer.save(0)
    expected = run.train(10).everything()
    resumed = Training(tmp_path, 1).restore(between_epochs=True)
    assert_identical(resumed.train(10).everything(), expected)


def test_across_several_restarts_and_in_a_used_process(tmp_path):
    expected = Training(tmp_path, 0).train(10, [2]).everything()
    Training(tmp_path, 1).restore().train(7, [7])
    Training(tmp_path, 2).restore().checkpointer.save(7)
    used = Training(tmp_path, 3).train(3).restore(2).restore()
    assert used.step == 7
    assert_identical(used.train(10).everything(), expected)


@pytest.mark.parametrize(
    ("parallel", "shuffling", "background"),
    [
        ("ddp", "sampler", False),
        ("ddp", "shuffle", True),
        ("fsdp", "shuffle", False),
        ("fsdp", "stateful sampler", True),
    ],
)
@pytest.mark.slow
def test_on_two_ranks(tmp_path, parallel, shuffling, background):
    options = {"parallel": parallel, "shuffling": shuffling, "background": background}
    first, second = run_ranks(check_resuming, tmp_path, [4, 7], options)
    assert first["draw"] != second["draw"] and first["meters"] != second["meters"]


class Accumulation:
    """Steps after every fourth micro-batch, and clears the gradients just before the next."""

    def __init__(self, directory, parallel=None, to_none=True, **options):
        torch.manual_seed(0)
        self.model, self.to_none = make_model(parallel).eval(), to_none
        self.optim = torch.optim.SGD(self.model.parameters(), lr=0.1, foreach=True)
        objects = {"model": self.model, "optim": self.optim}
        self.checkpointer = Checkpointer(directory, objects, keep=None, **options)

    def run(self, start, stop, sync=True):
        for index in range(start, stop):
            if index % 4 == 0:
                self.optim.zero_grad(self.to_none)
            with contextlib.nullcontext() if sync else self.model.no_sync():
                self.model(torch.full([8], index + get_rank() / 2)).sin().sum().backward()
            if index % 4 == 3:
                self.optim.step()
        return self

    def weights(self):
        return [whole(param.detach()) for param in self.model.parameters()]


def holds_gradients(directory):
    return "pending_gradients" in torch.load(saved(directory)[-1] / "rank-0.pt")["objects"]["optim"]


def check_accumulation(directory, parallel=None, **options):
    expected = Accumulation(directory, parallel, **options).run(0, 12).weights()
    for stop in (3, 4, 5, 8):
        with Accumulation(directory, parallel, **options).run(0, stop).checkpointer as saver:
            saver.save(stop)
        assert holds_gradients(directory) == bool(stop % 4)
        resumed = Accumulation(directory, parallel, **options).run(0, 2)
        resumed.checkpointer.restore()
        assert_identical(resumed.run(stop, 12).weights(), expected)


class TestGradientAccumulation:
    @pytest.mark.parametrize("options", [{}, {"to_none": False}, {"background": True}], ids=str)
    def test_pending_gradients_are_saved_and_applied_ones_are_not(self, tmp_path, options):
        check_accumulation(tmp_path, **options)

    def test_zeroed_gradients_are_not_saved(self, tmp_path):
        run = Accumulation(tmp_path).run(0, 4)
        run.optim.zero_grad(set_to_none=False)
        run.checkpointer.save(4)
        assert not holds_gradients(tmp_path)

    def test_a_checkpointer_made_after_the_step_knows_of_it(self, tmp_path):
        run = Accumulation(tmp_path)
        del run.checkpointer
        run.run(0, 4)
        Checkpointer(tmp_path, {"optim": run.optim}).save(4)
        assert not holds_gradients(tmp_path)

    @pytest.mark.slow
    def test_a_compiled_step_does_not_hold_due_back(self, tmp_path):
        run = Accumulation(tmp_path, interval=0)
        run.optim.step = torch.compile(run.optim.step, backend="eager")
        assert all(run.run(start, start + 4).checkpointer.due() for start in (0, 4))

    def test_due_waits_for_the_step(self, tmp_path):
        run = Accumulation(tmp_path, interval=0).run(0, 3)
        answers = [run.run(index, index + 1).checkpointer.due() for index in range(3, 9)]
        assert answers == [True, False, False, False, True, False]

    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:.*was saved by 2 ranks")
    def test_on_two_ranks(self, tmp_path):
        mean, _ = run_ranks(accumulate_on_ranks, tmp_path)
        alone = Accumulation(tmp_path / "no_sync")
        alone.checkpointer.restore()
        torch.testing.assert_close([param.grad for param in alone.model.parameters()], mean)


def accumulate_on_ranks(directory):
    check_accumulation(directory / "fsdp", "fsdp")
    check_accumulation(directory / "zeroed", "fsdp", to_none=False)
    run = Accumulation(directory / "unreduced", "fsdp", interval=0)
    run.model.set_requires_gradient_sync(False)
    assert not run.run(0, 3).checkpointer.due()
    with pytest.raises(RuntimeError, match="not reduced yet"):
        run.checkpointer.save(3)
    run.model.set_requires_gradient_sync(True)
    assert run.run(3, 4).checkpointer.due()

    run, resumed = (Accumulation(directory / "no_sync", "ddp") for _ in range(2))
    run.run(0, 3, sync=False).checkpointer.save(3)
    resumed.checkpointer.restore()
    assert_identical(resumed.run(3, 4).weights(), run.run(3, 4).weights())
    return [param.grad for param in Accumulation(directory, "ddp").run(0, 3).model.parameters()]


def read_epochs(directory, make_loader, seed, stop=None):
    """The documented loop over three epochs of five batches, with a draw for each."""
    torch.manual_seed(seed)
    loader, seen = make_loader(), []
    checkpointer = Checkpointer(directory, {"loader": loader})
    step = checkpointer.restore() or 0
    for _ in range(max(step - 1, 0) // 5, 3):
        for batch in loader:
            step += 1
            seen.append((batch.tolist(), nn.functional.dropout(torch.ones(9)).tolist()))
            if step == stop:
                checkpointer.save(step)
    return seen


def prepared(**options):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    loader = DataLoader(range(40), 8, shuffle=True)
    return prepare(loader, use_stateful_dataloader=True, **options)


SHUFFLED = {
    "accelerate": prepared,
    "RandomSampler": lambda: StatefulDataLoader(range(40), 8, sampler=RandomSampler(range(40))),
    "WeightedRandomSampler with a generator": lambda: StatefulDataLoader(
        range(40), 8, sampler=WeightedRandomSampler([1] * 40, 40, generator=torch.Generator())
    ),
}


@pytest.mark.slow
class TestSamplersWithNoState:
    @pytest.mark.parametrize("stop", [2, 5, 7, 10])
    def test_accelerates_seedable_sampler_resumes_anywhere(self, tmp_path, stop):
        def make_loader():
            return prepared(use_seedable_sampler=True)

        expected = read_epochs(tmp_path, make_loader, 0, stop)
        assert read_epochs(tmp_path, make_loader, 1) == expected[stop:]

    @pytest.mark.parametrize("make_loader", SHUFFLED.values(), ids=SHUFFLED)
    def test_others_resume_only_at_the_end_of_an_epoch(self, tmp_path, make_loader):
        expected = read_epochs(tmp_path / "end", make_loader, 0, stop=10)
        assert read_epochs(tmp_path / "end", make_loader, 1) == expected[10:]
        read_epochs(tmp_path / "middle", make_loader, 0, stop=7)
        with pytest.raises(RuntimeError, match="would draw a new order"):
            read_epochs(tmp_path / "middle", make_loader, 1)
