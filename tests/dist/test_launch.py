import argparse
import builtins
import contextlib
import io
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import pyutils
from pyutils import dist, find_free_port, init_distributed_mode
from pyutils.dist._launch import _slurm_meeting_point
from support.ranks import LOOPBACK, run_ranks

SCRIPT = """
from pyutils import *

gpu, rank, world_size = init_distributed_mode("gloo")
print("only once")
print(f"rank {rank} of {world_size}: {gather_score(rank, 1)}\\n", end="", force=True)
dist.destroy_process_group()
"""

RESTARTING_SCRIPT = """
import os, signal
from pyutils import *

_, rank, _ = init_distributed_mode("gloo")
state = {"total": 0}
with Checkpointer("run", {"state": state}, background=True) as checkpointer:
    start = checkpointer.restore() or 0
    print("from step", start, flush=True)
    for step in range(start + 1, 5):
        checkpointer.wait()
        if (start, step, rank) == (0, 3, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        state["total"] += all_reduce_mean(4 * rank)
        checkpointer.save(step)
print("total", state["total"])
dist.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "MASTER_")):
            monkeypatch.delenv(name)


def launch(variables, *args):
    """Start a group on a CPU-only machine whose launcher set ``variables``."""
    rank = os.environ.pop("RANK")
    del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
    os.environ.update({name: value.format(rank=rank) for name, value in variables.items()})
    with mock.patch("torch.cuda.is_available", lambda: False):
        place = init_distributed_mode(*args)
        assert init_distributed_mode(*args) == place
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        print("plain")
        print("forced", force=True)
    assert dist.get_backend() == "gloo"
    return place, output.getvalue().split(), args


def print_is_left_alone():
    original = builtins.print
    init_distributed_mode("gloo", quiet_ranks=False)
    return builtins.print is original


def queries():
    return dist.is_enabled(), dist.get_world_size(), dist.get_rank(), dist.is_main_process()


def test_queries():
    assert queries() == (False, 1, 0, True)
    assert run_ranks(queries) == [(True, 2, 0, True), (True, 2, 1, False)]


def test_other_names_are_torchs():
    assert dist.all_reduce is torch.distributed.all_reduce
    assert dist.group is torch.distributed.group
    assert dist.init_distributed_mode is init_distributed_mode
    with pytest.raises(AttributeError, match="all_reduse"):
        _ = dist.all_reduse


def torchrun(tmp_path, script, *options):
    (tmp_path / "train.py").write_text(script)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *options]
    command += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}", "train.py"]
    variables = {
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "PYTHONPATH": str(Path(pyutils.__path__[0]).parent),
    }
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_torchrun(tmp_path):
    printed = torchrun(tmp_path, SCRIPT)
    assert printed.count("only once") == 1
    assert "rank 0 of 2: 0.5" in printed and "rank 1 of 2: 0.5" in printed


@pytest.mark.slow
def test_torchrun_resumes_after_a_rank_is_killed(tmp_path):
    printed = torchrun(tmp_path, RESTARTING_SCRIPT, "--max-restarts=1", "--monitor-interval=0.1")
    assert printed.splitlines() == ["from step 0", "from step 2", "total 8.0"]


def join_torchruns_store(port):
    rank = os.environ["RANK"]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # The agent of a node whose own ranks did not fail has counted no restart.
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT=rank)
    time.sleep(0.2 * int(rank))
    init_distributed_mode("gloo")
    return pyutils.all_reduce_mean(int(rank), group=dist.new_group())


@pytest.mark.slow
def test_ranks_meet_again_whatever_their_number_and_their_count_of_restarts():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for ranks in (2, 3, 2):
        means = run_ranks(join_torchruns_store, store.port, world_size=ranks, start_group=False)
        assert means == [(ranks - 1) / 2] * ranks


def spawned_rank(variables, url, has_rank=True):
    rank = int(os.environ["RANK"]) if has_rank else -1
    return launch(variables, argparse.Namespace(rank=rank, world_size=2, dist_url=url))[0]


@pytest.mark.parametrize("variables", [{}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}])
def test_ranks_that_the_script_spawned_form_one_group(variables, tmp_path):
    url = (tmp_path / "store").as_uri()
    assert run_ranks(spawned_rank, variables, url, start_group=False) == [(0, 0, 2), (1, 1, 2)]
    with pytest.raises(ValueError, match="set its rank in each process"):
        run_ranks(spawned_rank, variables, url, False, world_size=1, start_group=False)


def listening_addresses():
    del os.environ["GLOO_SOCKET_IFNAME"]
    launch({})
    assert not {"GLOO_SOCKET_IFNAME", "MASTER_PORT"} & os.environ.keys()
    own = {os.path.realpath(link).rpartition("[")[2] for link in Path("/proc/self/fd").iterdir()}
    tables = "".join(path.read_text() for path in Path("/proc/self/net").glob("tcp*"))
    rows = [row for row in map(str.split, tables.splitlines()) if row[3] == "0A"]
    return [row[1].partition(":")[0] for row in rows if f"{row[9]}]" in own]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_plain_run_cannot_be_reached_from_the_network():
    # gloo cannot be made not to listen, but only on 127.0.0.1.
    assert run_ranks(listening_addresses, world_size=1, start_group=False) == [["0100007F"]]


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"WORLD_SIZE": "1"},
        {"ENVIRONMENT": "BATCH", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"},
    ],
)
def test_plain_runs_each_get_a_group_of_one(variables):
    results = run_ranks(launch, variables, start_group=False)
    assert results == [((0, 0, 1), ["plain", "forced"], ())] * 2


def test_srun():
    variables = {
        "ENVIRONMENT": "BATCH",
        "SLURM_PROCID": "{rank}",
        "SLURM_LOCALID": "0",
        "SLURM_NTASKS": "8",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": str(find_free_port()),
    }
    assert run_ranks(launch, variables, start_group=False) == [
        ((0, 0, 2), ["plain", "forced"], ()),
        ((0, 1, 2), ["forced"], ()),
    ]


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("r[1,3]n[08-11,20].x,b", "r1n08.x")]
)
def test_srun_meets_on_the_first_node(nodes, first, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", nodes)
    monkeypatch.setenv("SLURM_JOB_ID", "1234567")
    assert _slurm_meeting_point() == {"MASTER_ADDR": first, "MASTER_PORT": "24567"}


def test_config_object(tmp_path):
    config = argparse.Namespace(dist_url=(tmp_path / "store").as_uri())
    variables = {"RANK": "{rank}", "LOCAL_RANK": "{rank}", "WORLD_SIZE": "2"}
    results = run_ranks(launch, variables, config, start_group=False)
    for rank, (place, _, [filled]) in enumerate(results):
        assert place == (filled.gpu, filled.rank, filled.world_size) == (rank, rank, 2)


def test_quiet_ranks_can_be_turned_off():
    assert run_ranks(print_is_left_alone) == [True, True]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "1"}, "world size None"),
        ({"WORLD_SIZE": "2"}, "rank None"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "rank 2"),
        ({"RANK": "one"}, "RANK .*'one'"),
    ],
)
def test_a_broken_environment_raises_and_does_not_wait(variables, message):
    with pytest.raises(ValueError, match=message):
        run_ranks(launch, variables, world_size=1, start_group=False)


def test_the_free_port_can_be_bound():
    port = find_free_port()
    with socket.socket() as server:
        server.bind(("127.0.0.1", port))
        assert server.getsockname()[1] == port
