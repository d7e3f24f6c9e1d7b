"""Run a module-level function on several gloo ranks.

Each call forks fresh processes from a server that has already imported torch, so it takes a
fraction of a second and leaves no state behind. Ranks meet through a file, so parallel test
workers cannot collide on a port.
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_context = multiprocessing.get_context("forkserver")
# Optimizers import torch._dynamo on first use, which takes as long as torch itself.
_context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


class RankTraceback(Exception):
    """The cause of a rank's exception: its traceback, as text."""


def run_ranks(function, *args, world_size=2, timeout=60, start_group=True):
    """Return ``function(*args)`` from each rank, in rank order, or raise a rank's exception."""
    outcomes = rank_outcomes(
        function, *args, world_size=world_size, timeout=timeout, start_group=start_group
    )
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if errors:
        # A rank that fails takes the others down with it, so show them all.
        for error in errors[1:]:
            traceback.print_exception(error)
        raise errors[0]
    return outcomes


def rank_outcomes(function, *args, world_size=2, timeout=60, start_group=True):
    """Return each rank's result or exception. A rank that died gives `ChildProcessError`.

    With ``start_group=False`` the function starts its own group, or none. Either way RANK,
    LOCAL_RANK and WORLD_SIZE are set. Ranks still running at the timeout fail the test.
    """
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        job = pickle.dumps((function, args))
        common = (world_size, folder, dict(os.environ), timeout, start_group, job)
        processes = [
            _context.Process(target=_rank_main, args=(rank, *common)) for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        outcomes = [_read_outcome(folder, rank, p.exitcode) for rank, p in enumerate(processes)]
    assert not hung, f"ranks {hung} were still running after {timeout} s; outcomes: {outcomes}"
    return outcomes


def _rank_main(rank, world_size, folder, environment, timeout, start_group, job):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME=LOOPBACK)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    try:
        function, args = pickle.loads(job)
        if start_group:
            torch.distributed.init_process_group(
                "gloo",
                init_method=(folder / "store").as_uri(),
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=2 * timeout),
            )
            # Else a quick rank may exit while another is still connecting to it.
            torch.distributed.barrier()
        outcome = pickle.dumps((function(*args), None))
    except BaseException as error:
        trace = f"on rank {rank}\n{traceback.format_exc()}"
        try:
            outcome = pickle.dumps((error, trace))
            pickle.loads(outcome)
        except Exception:
            outcome = pickle.dumps((RuntimeError(repr(error)), trace))
    (folder / f"{rank}.pickle").write_bytes(outcome)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _read_outcome(folder, rank, exit_code):
    path = folder / f"{rank}.pickle"
    if not path.exists():
        return ChildProcessError(f"rank {rank} ended with exit code {exit_code}")
    outcome, trace = pickle.loads(path.read_bytes())
    if trace is not None:
        outcome.__cause__ = RankTraceback(trace)
    return outcome
