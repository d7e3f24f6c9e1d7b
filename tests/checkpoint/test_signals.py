"""Preemption, Ctrl-C and handlers that save."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

from pyutils import Checkpointer
from pyutils.checkpoint._store import Store
from pyutils.dist import get_rank
from support.processes import ROOT
from support.ranks import run_ranks
from tests.checkpoint.states import Box, Run, steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*fork:DeprecationWarning")

STOPS = (signal.SIGTERM, signal.SIGUSR1)


@pytest.fixture(autouse=True)
def _handlers():
    # A shell starts its background jobs with Ctrl-C ignored.
    previous = {signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler)}
    previous[signal.SIGUSR1] = signal.getsignal(signal.SIGUSR1)
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


def send_from_outside(number, pid):
    """Send a signal as a scheduler does, from a process that is nobody's parent here."""
    command = [sys.executable, "-S", "-c", f"import os; os.kill({pid}, {int(number)})"]
    subprocess.run(command, check=True, start_new_session=True)


def test_the_interval_counts_from_the_last_save(tmp_path, monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    checkpointer, untimed = Checkpointer(tmp_path, {}, interval=10), Checkpointer(tmp_path, {})
    for now in range(1, 35):
        if checkpointer.due():
            checkpointer.save(now)
    assert steps(tmp_path) == [10, 20, 30]
    assert not checkpointer.interrupted and not untimed.due()


def test_a_signal_only_sets_a_flag_and_only_inside_with(tmp_path):
    before = signal.getsignal(signal.SIGUSR1)
    run = Run(tmp_path, signals=STOPS, background=True)
    assert signal.getsignal(signal.SIGUSR1) is before
    with run.checkpointer as checkpointer:
        assert not checkpointer.due()
        signal.raise_signal(signal.SIGUSR1)
        assert not checkpointer.interrupted
        assert checkpointer.due() and checkpointer.interrupted
        run.save(1)
        assert steps(tmp_path) == [1] and checkpointer.due()
        checkpointer.interrupted = False
        assert not checkpointer.due()
    assert signal.getsignal(signal.SIGUSR1) is before


@pytest.mark.parametrize("is_noticed", [False, True])
def test_a_signal_after_the_last_due_goes_to_the_earlier_handler(tmp_path, is_noticed):
    heard = []
    signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    with Checkpointer(tmp_path, {}, signals=STOPS) as checkpointer:
        signal.raise_signal(signal.SIGUSR1)
        assert not is_noticed or checkpointer.due()
        signal.raise_signal(signal.SIGUSR1)
        assert heard == []
    assert heard == [signal.SIGUSR1] * (not is_noticed)


def test_a_second_ctrl_c_interrupts(tmp_path):
    with Checkpointer(tmp_path, {}, signals=[signal.SIGINT]) as checkpointer:
        signal.raise_signal(signal.SIGINT)
        assert checkpointer.due()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def during_the_write(monkeypatch):
    """Have a signal reach the main thread once, while a checkpoint is half written."""

    def arrange(number):
        commit, numbers = Store.commit, [number]

        def signal_then_commit(*args):
            if numbers:
                time.sleep(0.1)
                signal.pthread_kill(threading.main_thread().ident, numbers.pop())
                time.sleep(0.1)
            commit(*args)

        monkeypatch.setattr(Store, "commit", signal_then_commit)

    return arrange


def test_ctrl_c_while_with_waits_lets_the_save_finish(tmp_path, during_the_write):
    run = Run(tmp_path, background=True)
    during_the_write(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt), run.checkpointer:
        run.save(1)
    assert steps(tmp_path) == [1]


def test_ctrl_c_in_wait_starts_no_second_writer(tmp_path, during_the_write):
    run = Run(tmp_path, background=True)
    during_the_write(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run.save(1).checkpointer.wait()
    assert run.save(2).restore() == 2 and steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("background", [False, True])
def test_a_handler_that_saves_and_exits_loses_neither_save(tmp_path, during_the_write, background):
    run = Run(tmp_path, background=background)

    def save_and_exit(*_):
        run.save(2)
        sys.exit()

    signal.signal(signal.SIGUSR1, save_and_exit)
    during_the_write(signal.SIGUSR1)
    with pytest.raises(SystemExit), run.checkpointer:
        run.save(1)
    assert steps(tmp_path) == [1, 2] and Run(tmp_path).restore(1) == 1
    assert signal.getsignal(signal.SIGUSR1) is save_and_exit


def test_a_save_inside_a_save_is_refused(tmp_path):
    box = Box()
    checkpointer = Checkpointer(tmp_path, {"box": box})
    box.state_dict = lambda: checkpointer.save(2)
    with pytest.raises(RuntimeError, match="inside a save"):
        checkpointer.save(1)


def test_a_forked_child_can_still_be_ended(tmp_path):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    with Checkpointer(tmp_path, {}, signals=STOPS):
        child = context.Process(target=lambda: started.set() or time.sleep(60))
        child.start()
        assert started.wait(30)
        child.terminate()
        child.join(30)
    assert child.exitcode == -signal.SIGTERM


class Pids:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return os.getpid()


def start_worker(checkpointer):
    init = checkpointer.worker_init_fn
    loader = DataLoader(Pids(), num_workers=1, worker_init_fn=init, multiprocessing_context="fork")
    batches = iter(loader)
    pid = next(batches).item()
    [worker] = [child for child in multiprocessing.active_children() if child.pid == pid]
    for number in STOPS:
        send_from_outside(number, pid)
    assert len([next(batches) for _ in range(10)]) == 10 and worker.is_alive()
    return worker, batches


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_outlives_a_signal_while_it_starts(tmp_path, method):
    before = set(multiprocessing.active_children())
    with Checkpointer(tmp_path, {}, signals=STOPS):
        batches = iter(DataLoader(range(3), num_workers=1, multiprocessing_context=method))
        [worker] = set(multiprocessing.active_children()) - before
        send_from_outside(signal.SIGTERM, worker.pid)
        assert [batch.item() for batch in batches] == [0, 1, 2]
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()).isdisjoint(STOPS)


def terminate_a_worker_inside_the_block(directory):
    with Checkpointer(directory, {}, signals=STOPS) as checkpointer:
        worker, _batches = start_worker(checkpointer)
        worker.terminate()
        worker.join(30)
        return worker.exitcode


@pytest.mark.skipif(sys.platform != "linux", reason="needs to know who sent a signal")
def test_a_worker_outlives_signals_but_not_its_parents(tmp_path):
    # In a process of one thread, whose workers start no thread pool that could take the signal.
    alone = {"world_size": 1, "start_group": False}
    assert run_ranks(terminate_a_worker_inside_the_block, tmp_path, **alone) == [0]


@pytest.mark.parametrize("cause", ["no sigwaitinfo", "a thread pool"])
def test_a_worker_that_cannot_see_the_sender_ends_after_the_block(
    tmp_path, monkeypatch, set_threads, cause
):
    if cause == "a thread pool":
        set_threads(2)
    else:
        monkeypatch.delattr(signal, "sigwaitinfo", raising=False)
    with Checkpointer(tmp_path, {}, signals=STOPS) as checkpointer:
        worker, _batches = start_worker(checkpointer)
    worker.terminate()
    worker.join(30)
    assert worker.exitcode == 0


def job(directory, parallel, target):
    """Train for 3 epochs, unless ``target`` gets SIGTERM after the fifth."""
    from tests.checkpoint.training import STEPS_PER_EPOCH, Training

    # One process group for both ranks and their workers, and for nothing else.
    leader = torch.tensor(os.getpid())
    if get_rank() == 0:
        os.setpgid(0, 0)
    torch.distributed.broadcast(leader, 0)
    os.setpgid(0, leader.item())

    run = Training(directory, 0, parallel, "sampler", workers=1, background=True, signals=STOPS)
    with run.checkpointer as checkpointer:
        run.step = checkpointer.restore() or 0
        for epoch in range(max(run.step - 1, 0) // STEPS_PER_EPOCH, 3):
            run.loader.sampler.set_epoch(epoch)
            for batch in run.loader:
                run.take_step(*batch)
                if run.step == 5 and get_rank() == 1 and target is not None:
                    pid = -leader.item() if target == "group" else os.getpid()
                    send_from_outside(signal.SIGTERM, pid)
                if checkpointer.due():
                    checkpointer.save(run.step)
                    assert steps(directory) == [run.step]
                if checkpointer.interrupted:
                    assert len(multiprocessing.active_children()) == 1
                    job.left_running = run  # So that the exit has to end its workers.
                    return run.step
    return run.everything()


@pytest.mark.parametrize(("parallel", "target"), [("fsdp", "group"), ("ddp", "one rank")])
@pytest.mark.slow
def test_a_preempted_job_saves_exits_and_resumes_bit_for_bit(tmp_path, parallel, target):
    pytest.importorskip("torchdata")
    expected = run_ranks(job, tmp_path / "undisturbed", parallel, None)
    assert run_ranks(job, tmp_path / "preempted", parallel, target) == [5, 5]
    resumed = run_ranks(job, tmp_path / "preempted", parallel, None)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("status", "calls"), [(75, "requeue 12\n"), (0, ""), (1, "")])
def test_the_slurm_recipe_requeues_only_a_job_that_has_stopped_to_save(status, calls):
    page = (ROOT / "docs" / "checkpoints.md").read_text(encoding="utf-8")
    [recipe] = re.findall(r"^```sh\n(#!/bin/bash.*?)^```", page, re.M | re.S)
    assert "sys.exit(75)" in page
    slurm = f'SLURM_JOB_ID=12; srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}\n'
    result = subprocess.run(["bash", "-c", slurm + recipe], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, calls)
