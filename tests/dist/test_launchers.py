"""What ``init_distributed_mode`` tells a script about its launcher."""

import builtins
import os
from argparse import Namespace
from unittest import mock

import pytest

import pyutils
from support.ranks import run_ranks

SHELL = {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "4", "SLURM_PTY_PORT": "1"}
MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "{rank}",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
}


def launch(variables, args):
    rank = os.environ["RANK"]
    for name in list(os.environ):
        if name.startswith(("SLURM_", "MASTER_", "OMPI_", "RANK", "LOCAL_RANK", "WORLD_SIZE")):
            del os.environ[name]
    os.environ.update({k: v.format(rank=rank, pid=os.getpid()) for k, v in variables.items()})
    with mock.patch("torch.cuda.is_available", lambda: False):
        pyutils.init_distributed_mode(args)
    assert pyutils.is_dist_avail_and_initialized()
    return getattr(args, "distributed", None), args.rank, args.world_size


@pytest.mark.parametrize(
    ("variables", "before", "after"),
    [
        ({}, {}, False),
        ({}, {"distributed": True}, True),
        ({"RANK": "0", "WORLD_SIZE": "1"}, {"distributed": False}, True),
        (SHELL, {}, False),
        (SHELL | {"SLURM_TASK_PID": "1"}, {}, False),
    ],
)
def test_one_process(variables, before, after):
    results = run_ranks(launch, variables, Namespace(**before), world_size=1, start_group=False)
    assert results == [(after, 0, 1)]


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "{rank}", "WORLD_SIZE": "2"},
        MPIRUN,
        MPIRUN | {"SLURM_PROCID": "0", "SLURM_NTASKS": "1"},
        SHELL | {"SLURM_PROCID": "{rank}", "SLURM_NTASKS": "2", "SLURM_TASK_PID": "{pid}"},
    ],
    ids=["torchrun", "mpirun", "mpirun in a job", "srun typed into a shell"],
)
def test_two_ranks(variables, tmp_path):
    args = Namespace(distributed=False, dist_url=(tmp_path / "store").as_uri())
    assert run_ranks(launch, variables, args, start_group=False) == [(True, 0, 2), (True, 1, 2)]


class FixedFields:
    def __setattr__(self, name, value):
        if name not in ("gpu", "rank", "world_size"):
            raise AttributeError(name)
        vars(self)[name] = value


def test_a_config_that_takes_no_new_field_still_works():
    assert run_ranks(launch, {}, FixedFields(), world_size=1, start_group=False) == [(None, 0, 1)]


def test_print_is_wrapped_once(monkeypatch, capsys):
    monkeypatch.setattr(builtins, "print", print)
    pyutils.setup_for_distributed(False)
    pyutils.setup_for_distributed(False)
    print("silent")
    print("forced", force=True)
    pyutils.setup_for_distributed(True)
    print("master")
    assert capsys.readouterr().out.split() == ["forced", "master"]
