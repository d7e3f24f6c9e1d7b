"""What stays in a directory, and how writers and readers share one."""

import gc
import multiprocessing
import os
import pickle
import threading
import time
from collections import deque

import pytest

from pyutils import Checkpointer
from pyutils.checkpoint._format import Manifest, Retention
from support.ranks import rank_outcomes
from tests.checkpoint.states import Box, Run, saved, steps
from tests.faults import Disk, flip_bit, kill_when_ready

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*fork:DeprecationWarning")


def test_milestones_stay_and_are_listed(tmp_path):
    run = Run(tmp_path, keep=2, keep_every=4, background=True)
    assert run.checkpointer.checkpoints() == []
    run.save(0, 1, 2).save(3, metric=0.5).save(*range(4, 11))
    found = run.checkpointer.checkpoints()
    assert [(c.step, c.metric) for c in found] == [
        (step, 0.5 if step == 3 else None) for step in (0, 3, 4, 8, 9, 10)
    ]
    assert [c.path for c in found] == saved(tmp_path)


def test_what_failed_verification_outlasts_later_runs(tmp_path):
    Run(tmp_path).save(1, 2)
    flip_bit(saved(tmp_path)[-1] / "rank-0.pt", 100)
    with pytest.warns(UserWarning, match="damaged"):
        Run(tmp_path).restore()
    Run(tmp_path, keep=1).save(3, 4)
    assert steps(tmp_path) == [2, 4]

    flip_bit(saved(tmp_path)[0] / "rank-0.pt", 100)
    assert Run(tmp_path).restore(2) == 2
    Run(tmp_path, keep=1).save(5)
    assert steps(tmp_path) == [5]


def test_the_last_checkpoint_that_loads_safely_stays(tmp_path):
    box = Box([])
    checkpointer = Checkpointer(tmp_path, {"box": box}, keep=1)
    checkpointer.save(1)
    box.state = deque()
    with pytest.warns(UserWarning, match=r"collections\.deque"):
        checkpointer.save(2)
    checkpointer.save(3)
    with pytest.warns(UserWarning, match=r"collections\.deque"):
        Checkpointer(tmp_path, {"box": box}, keep=1).save(4)
    assert steps(tmp_path) == [1, 4] and checkpointer.restore(1) == 1
    checkpointer.save(5)
    assert steps(tmp_path) == [5]


@pytest.mark.parametrize("policy", [{"keep": None}, {"keep": 1, "keep_every": 2}])
def test_a_save_makes_no_more_file_calls_beside_more_checkpoints(tmp_path, policy):
    def calls_beside(count):
        directory = tmp_path / str(count)
        for serial in range(count):
            (path := directory / f"save-{serial:06}-step-{2 * serial}").mkdir(parents=True)
            Manifest(2 * serial, float(serial), 1, {}, 0, [], Retention()).write(path)
        run = Run(directory, **policy)
        run.checkpointer._store.join(0)
        run.save(1001, 1003)
        with Disk(directory).watching() as disk:
            run.save(1005)
        assert len(saved(directory)) == count + (policy["keep"] or 3)
        return len(disk.calls)

    assert calls_beside(100) == calls_beside(5)


@pytest.mark.parametrize("which", ["best", None])
def test_a_save_between_any_two_calls_of_a_reader(tmp_path, which):
    class Overtaken(Disk):
        def touch(self, operation, path):
            super().touch(operation, path)
            if len(self.calls) == n + 1 and not newer:
                newer.append(self)
                writer.save(2, metric=-2).save(3)

    for n in range(1000):
        directory, newer = tmp_path / str(n), []
        writer = Run(directory, keep=1).save(0, metric=-1).save(1, metric=0)
        with Overtaken(directory, reads=True).watching():
            assert Run(directory).restore(which) in ((0, 2) if which else (1, 3))
        if not newer:
            break
    assert 8 < n < 999


def save_once(directory):
    Run(directory).save(99)


def other_process_can_save(directory):
    [outcome] = rank_outcomes(save_once, directory, world_size=1, start_group=False)
    assert outcome is None or f"saving checkpoints into {directory}" in str(outcome)
    return outcome is None


def hold_beside_a_forked_child(ready, directory):
    run = Run(directory).save(1)
    if os.fork() == 0:
        while not (directory / "done").exists():
            time.sleep(0.05)
        os._exit(0)
    ready()
    time.sleep(60)
    return run


class TestTheLock:
    def test_from_the_first_save_until_the_block_ends(self, tmp_path):
        run = Run(tmp_path)
        with run.checkpointer:
            run.restore()
            assert other_process_can_save(tmp_path)
            run.save(1)
            Run(tmp_path).save(2)
            assert not other_process_can_save(tmp_path)
        assert other_process_can_save(tmp_path)

    def test_collection_frees_it_and_a_forked_worker_does_not_hold_it(self, tmp_path):
        run = Run(tmp_path).save(1)
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        worker.start()
        try:
            del run
            gc.collect()
            assert other_process_can_save(tmp_path)
        finally:
            worker.kill()
            worker.join()

    def test_death_frees_it_although_a_child_lives_on(self, tmp_path):
        try:
            kill_when_ready(hold_beside_a_forked_child, tmp_path, delay=0.2)
            Run(tmp_path).save(2)
        finally:
            (tmp_path / "done").touch()

    def test_a_new_checkpointer_leaves_a_running_save_alone(self, tmp_path):
        started, gate = threading.Event(), threading.Event()

        class Slow:
            def __deepcopy__(self, memo):
                return self

            def __reduce__(self):
                started.set()
                assert gate.wait(30)
                return set, ()

        with Checkpointer(tmp_path, {"box": Box(Slow())}, background=True) as first:
            first.save(1)
            assert started.wait(30)
            Run(tmp_path).save(2)
            gate.set()
        assert steps(tmp_path) == [1, 2]


def test_a_checkpointer_can_be_pickled_with_its_objects(tmp_path):
    run = Run(tmp_path, keep=1, background=True).save(1)
    run.checkpointer.wait()
    twin = pickle.loads(pickle.dumps(run))
    assert twin.save(2).restore() == 2 and run.holds(1) and steps(tmp_path) == [2]
