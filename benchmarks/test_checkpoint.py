"""What safety costs when saving 1 GiB, beside `torch.save` followed by an fsync."""

import itertools
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import nn

from benchmarks.harness import Contender, compare
from pyutils import Checkpointer, export_weights


@pytest.fixture
def directory(tmp_path: Path) -> Iterator[Path]:
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("tensors", [64, 2048])
def test_save(benchmark: BenchmarkFixture, directory: Path, tensors: int) -> None:
    model = nn.ParameterList(torch.rand(2**28 // tensors) for _ in range(tensors))
    # Both keep one checkpoint, so both also pay for deleting the one before.
    checkpointer = Checkpointer(directory / "run", {"model": model}, keep=1)
    steps = itertools.count()

    def plain() -> None:
        torch.save(model.state_dict(), directory / "plain.pt")
        with open(directory / "plain.pt", "r+b") as file:
            os.fsync(file.fileno())

    def ours() -> None:
        checkpointer.save(next(steps))

    def ours_on_one_thread() -> None:
        with mock.patch("pyutils.checkpoint._format._WORTH_A_THREAD", math.inf):
            ours()

    plain()
    ours()
    (ours_file,) = directory.glob("run/*/rank-0.pt")
    for saved in (
        torch.load(directory / "plain.pt", mmap=True),
        torch.load(ours_file, mmap=True)["objects"]["model"],
    ):
        assert all(torch.equal(saved[name], value) for name, value in model.state_dict().items())
    del saved  # A mapped file's blocks cannot be freed.

    compare(
        benchmark,
        "Checkpoints",
        f"1 GiB in {tensors} tensors",
        [
            Contender("plain", "torch.save + fsync", plain, target=1 / 1.25),
            Contender("peer", "checksums on the writing thread", ours_on_one_thread),
            Contender("pyutils", "Checkpointer.save", ours),
        ],
        rounds=5,
        memory_on="cpu",
    )


def test_save_without_frozen(benchmark: BenchmarkFixture, directory: Path) -> None:
    base = nn.ParameterList(torch.rand(2**20) for _ in range(64)).requires_grad_(False)
    objects = {"model": nn.ModuleDict({"base": base, "adapter": nn.Linear(256, 256)})}
    whole = Checkpointer(directory / "whole", objects, keep=1)
    adapter = Checkpointer(directory / "adapter", objects, keep=1, frozen=False)
    steps = itertools.count()

    def ours() -> None:
        adapter.save(next(steps))

    def ours_on_one_thread() -> None:
        with mock.patch("pyutils.checkpoint._tensors._WORTH_A_THREAD", math.inf):
            ours()

    ours()
    assert list(export_weights(directory / "adapter")) == ["adapter.weight", "adapter.bias"]
    compare(
        benchmark,
        "Checkpoints",
        "an adapter beside 256 MiB of frozen weights",
        [
            Contender("plain", "saving them too", lambda: whole.save(next(steps))),
            Contender("peer", "digests on one thread", ours_on_one_thread),
            Contender("pyutils", "frozen=False", ours),
        ],
        rounds=5,
    )
