import argparse
import builtins
import contextlib
import io
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import pyutils
from pyutils import dist, find_free_port, init_distributed_mode
from pyutils.dist._launch import _slurm_meeting_point
from tests.ranks import LOOPBACK, run_ranks

SCRIPT = """
from pyutils import *

gpu, rank, world_size = init_distributed_mode("gloo")
print("only once")
print(f"rank {rank} of {world_size}: {gather_score(rank, 1)}\\n", end="", force=True)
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


def test_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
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
    assert result.stdout.count("only once") == 1
    assert "rank 0 of 2: 0.5" in result.stdout
    assert "rank 1 of 2: 0.5" in result.stdout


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
