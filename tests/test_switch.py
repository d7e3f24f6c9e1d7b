"""``python -m pyutils switch``, with its diff applied by the real git."""

import runpy
import subprocess

import pytest

import pyutils
from pyutils.__main__ import main

UTILS = '''\
"""Helpers, naïvely."""
import os  # for the log folder
import random, time
from collections import deque, namedtuple
import json

import torch

Box = namedtuple("Box", "x y")


# The rank.
def get_rank():
    return int(os.environ.get("RANK", 0))


def stamp():
    return time.time(), get_rank()


@torch.no_grad()
def accuracy(output, target, topk=(1,)):
    return deque([random.random()])
'''
SWITCHED = '''\
"""Helpers, naïvely."""
# for the log folder
import time
from collections import namedtuple
import json

from pyutils import (  # noqa: F401
    accuracy, get_rank,
)

Box = namedtuple("Box", "x y")


# The rank.
def stamp():
    return time.time(), get_rank()
'''


@pytest.fixture
def switch(tmp_path, monkeypatch, capfdbinary):
    """Gives the file after `git apply`, and the notes."""
    monkeypatch.chdir(tmp_path)

    def run(source, name="utils.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(source := source.encode() if isinstance(source, str) else source)
        assert main(["switch", str(path)]) == 0
        diff, notes = capfdbinary.readouterr()
        assert path.read_bytes() == source
        if diff:
            subprocess.run(["git", "apply", "--whitespace=nowarn"], input=diff, check=True)
        return path.read_bytes(), notes.decode()

    return run


@pytest.mark.parametrize("name", ["utils.py", "my util/mi\"s'c é.py"])
def test_the_switched_file_runs_on_pyutils(switch, name):
    result, notes = switch(UTILS, name)
    assert result.decode() == SWITCHED
    assert "import these through it: deque, os, random, torch." in notes
    assert runpy.run_path(name)["accuracy"] is pyutils.accuracy


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "header"), [("utf-8-sig", ""), ("latin-1", "# coding: latin-1\n")]
)
def test_line_ends_and_the_encoding_stay(switch, newline, encoding, header):
    def saved(text):
        return (header + text).replace("\n", newline).encode(encoding)

    assert switch(saved(UTILS.rstrip()))[0] == saved(SWITCHED)


def test_a_file_that_starts_with_a_definition(switch):
    result, _ = switch("\ufeffdef get_rank(): return 0\n\n\nRANK = get_rank()")
    expected = "\ufefffrom pyutils import (  # noqa: F401\n    get_rank,\n)\n\n\nRANK = get_rank()"
    assert result.decode() == expected


@pytest.mark.parametrize(
    "statement",
    [
        "import os; import sys",
        "from os import (\n    sep,  # why\n    path as os,\n)",
        "import os\n__all__ = ['os']",
        "import os\ndef f(path: 'os.PathLike[str]'): ...",
    ],
)
def test_imports_that_must_stay_as_they_are(switch, statement):
    result, _ = switch(f"{statement}\ndef get_rank(): return os\n")
    assert all(line in result.decode().splitlines() for line in statement.splitlines())
    assert b"def get_rank" not in result


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            "def save_model(args, epoch, model, model_without_ddp, optimizer, loss_scaler,\n"
            "               ema_params=None, epoch_name=None): ...",
            "takes no ema_params, epoch_name",
        ),
        ("def save_checkpoint(config, epoch, model, optimizer, logger): ...", "takes no config"),
        ("def accuracy(target, output): ...", "in another order"),
        ("def accuracy(output): ...", "needs target"),
        ("def get_rank(**options): ...", "takes no **kwargs"),
        ("def collate_fn(batch): return tuple(zip(*batch))", "means something else"),
        ("def distillation_loss(input, teacher): ...", "means something else"),
        ("@registry.add\ndef get_rank(): ...", "builds on registry.add"),
        ("class AverageMeter:\n def reset(self): self.avg, self.min = 0, 0", "has no min"),
        ("class AverageMeter:\n def display(self): ...", "has no display"),
        ("class AverageMeter:\n def update(self, val, weight): ...", "takes no weight"),
        (
            "class SmoothedValue:\n def std(self): ...\n"
            "class MetricLogger:\n def update(self, **kwargs): SmoothedValue()",
            "Kept MetricLogger: it uses your SmoothedValue",
        ),
    ],
)
def test_a_definition_that_means_something_else_stays(switch, source, reason):
    result, notes = switch(source)
    assert result.decode() == source and reason in notes and "replace nothing" in notes


def test_the_usual_meter_goes_and_a_default_that_differs_is_named(switch):
    result, notes = switch(
        "class AverageMeter(object):\n"
        "    def __init__(self): self.reset()\n"
        "    def reset(self): self.val = self.avg = self.sum = self.count = 0\n"
        "    def update(self, val, n=1): self.val = val\n"
        "def fix_random_seeds(seed=31): ...\n"
    )
    assert b"class" not in result and b"def" not in result
    assert "In fix_random_seeds, seed will default to 0, not 31." in notes
    assert "AverageMeter" not in notes


def test_nothing_in_the_file_runs(switch, tmp_path):
    switch("open('ran', 'w')\ndef get_rank(): ...\n")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"x = 1\nprint 'hi'\n", "line 2"),
        (b"x = '\xe9'\n", "utf-8"),
        ("x".encode("utf-16"), "null"),
    ],
)
def test_a_file_that_does_not_parse(tmp_path, capsys, source, cause):
    (tmp_path / "utils.py").write_bytes(source)
    assert main(["switch", str(tmp_path / "utils.py")]) == 1
    out, error = capsys.readouterr()
    assert not out and "cannot parse" in error and cause in error
