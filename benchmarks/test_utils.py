"""What a script that has switched calls on every step, beside the usual `utils.py`."""

import multiprocessing
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pytest_benchmark.fixture import BenchmarkFixture

import pyutils
from benchmarks.harness import Contender, compare

SCALARS = 25
STEPS = 100


def make_losses(seed: int) -> dict[str, torch.Tensor]:
    values = torch.rand(SCALARS, generator=torch.Generator().manual_seed(seed))
    return {f"loss_bbox_{index}": value.clone() for index, value in enumerate(values)}


class UsualMeter:
    def __init__(self) -> None:
        self.deque: deque[float] = deque(maxlen=20)
        self.total, self.count = 0.0, 0

    def update(self, value: float, n: int = 1) -> None:
        self.deque.append(value)
        self.count += n
        self.total += value * n


class UsualLogger:
    def __init__(self) -> None:
        self.meters: dict[str, UsualMeter] = defaultdict(UsualMeter)

    def update(self, **values: Any) -> None:
        for name, value in values.items():
            number = value.item() if isinstance(value, torch.Tensor) else value
            assert isinstance(number, (float, int))
            self.meters[name].update(number)


@pytest.mark.parametrize("kind", ["tensors", "floats"])
def test_update(benchmark: BenchmarkFixture, kind: str) -> None:
    losses = {k: v if kind == "tensors" else v.item() for k, v in make_losses(0).items()}
    usual, ours = UsualLogger(), pyutils.MetricLogger()
    for logger in (usual, ours):
        logger.update(**losses)
    assert all(ours.meters[name].total == usual.meters[name].total for name in losses)
    compare(
        benchmark,
        "Meters",
        f"`MetricLogger.update` of {SCALARS} {kind}",
        [
            Contender("plain", "the usual `utils.py`", partial(usual.update, **losses), target=1),
            Contender("pyutils", "MetricLogger", partial(ours.update, **losses)),
        ],
    )


@pytest.mark.parametrize("meter", [pyutils.SmoothedValue, pyutils.AverageMeter])
def test_one_meter(benchmark: BenchmarkFixture, meter: type) -> None:
    def feed(target: Any, value: float) -> None:
        for _ in range(STEPS):
            target.update(value)

    usual, ours = UsualMeter(), meter()
    for each in (usual, ours):
        feed(each, 0.5)
    assert (ours.avg, ours.count) == (usual.total / usual.count, STEPS)
    compare(
        benchmark,
        "Meters",
        f"{STEPS} updates of a lone `{meter.__name__}` with a float",
        [
            Contender("plain", "the usual `utils.py`", partial(feed, usual, 0.5)),
            Contender("peer", "its own general path", partial(feed, meter(), np.float64(0.5))),
            Contender("pyutils", meter.__name__, partial(feed, ours, 0.5)),
        ],
    )


@torch.no_grad()
def usual_reduce_dict(losses: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    names = sorted(losses)
    stacked = torch.stack([losses[name] for name in names])
    dist.all_reduce(stacked)
    stacked /= dist.get_world_size()
    return dict(zip(names, stacked, strict=True))


REDUCERS: dict[str, Any] = {"usual": usual_reduce_dict, "ours": pyutils.reduce_dict}


def reduce_repeatedly(name: str, losses: dict[str, torch.Tensor]) -> Any:
    for _ in range(STEPS):
        result = REDUCERS[name](losses)
    return result


def be_rank_1(url: str, orders: Connection) -> None:
    dist.init_process_group("gloo", url, rank=1, world_size=2)
    losses = make_losses(1)
    for name in iter(orders.recv, None):
        reduce_repeatedly(name, losses)
    dist.destroy_process_group()


@pytest.fixture
def rank_1(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Connection]:
    """Make this process rank 0 of 2. The other repeats whichever reduction it is sent."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    context, url = multiprocessing.get_context("spawn"), (tmp_path / "store").as_uri()
    orders, sender = context.Pipe(duplex=False)
    process = context.Process(target=be_rank_1, args=(url, orders), daemon=True)
    process.start()
    dist.init_process_group("gloo", url, rank=0, world_size=2)
    yield sender
    sender.send(None)
    process.join(60)
    dist.destroy_process_group()


def test_reduce_dict(benchmark: BenchmarkFixture, rank_1: Connection) -> None:
    losses = make_losses(0)

    def run(name: str) -> Any:
        rank_1.send(name)
        return reduce_repeatedly(name, losses)

    torch.testing.assert_close(run("ours"), run("usual"))
    compare(
        benchmark,
        "Meters",
        f"{STEPS} calls of `reduce_dict`, {SCALARS} scalars on two gloo ranks",
        [
            Contender("plain", "the usual `utils.py`", partial(run, "usual"), target=0.8),
            Contender("pyutils", "reduce_dict", partial(run, "ours")),
        ],
    )


def test_load(benchmark: BenchmarkFixture, tmp_path: Path) -> None:
    path = tmp_path / "checkpoint.pth"
    weights = {str(index): torch.rand(1 << 20) for index in range(60)}
    torch.save(weights, path)
    torch.testing.assert_close(pyutils.safe_torch_load(path), weights, rtol=0, atol=0)
    compare(
        benchmark,
        "Checkpoints",
        "Loading 252 MB from the page cache",
        [
            Contender("plain", "torch.load, unchecked", partial(torch.load, path), target=0.7),
            Contender("pyutils", "safe_torch_load", partial(pyutils.safe_torch_load, path)),
        ],
    )
    path.unlink()


def test_resume(benchmark: BenchmarkFixture, tmp_path: Path) -> None:
    def make_run() -> dict[str, Any]:
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(20)))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def usual_resume() -> None:
        checkpoint = torch.load(path)
        for key, target in usual.items():
            target.load_state_dict(checkpoint[key])

    path, saved, usual, ours = tmp_path / "checkpoint.pth", make_run(), make_run(), make_run()
    saved["model"](torch.rand(1024)).sum().backward()
    saved["optimizer"].step()
    torch.save({key: target.state_dict() for key, target in saved.items()}, path)
    resume = partial(pyutils.restart_from_checkpoint, path, **ours)
    resume()
    for key, target in saved.items():
        torch.testing.assert_close(ours[key].state_dict(), target.state_dict(), rtol=0, atol=0)
    compare(
        benchmark,
        "Checkpoints",
        "Resuming a model and AdamW from 252 MB",
        [
            Contender("plain", "torch.load, unchecked", usual_resume, target=0.7),
            Contender("pyutils", "restart_from_checkpoint", resume),
        ],
    )
    path.unlink()
