"""Single calls to a library, with and without `pyutils.patch`."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import pyutils
from benchmarks.harness import Contender, Job, compare, wall_clock

timm = pytest.importorskip("timm")
pytest.importorskip("timm.loss")

EXTRA_SECONDS, HOST_SECONDS = 10e-6, 1e-3


class Patched:
    """A job that is timed with the patch on. Putting it on is not timed."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __call__(self) -> str:
        with pyutils.patch() as handle:
            self.job()
        return handle.report()


def timer(run: Job, calls: int) -> float:
    if not isinstance(run, Patched):
        return wall_clock(run, calls)
    with pyutils.patch():
        run.job()  # the first call fills the dispatcher's caches
        return wall_clock(run.job, calls)


def set_budget(benchmark: BenchmarkFixture, seconds: Callable[[float], float]) -> None:
    """State a time for the patched call, given the library's, as a target ratio."""
    library = benchmark.extra_info["contenders"][0]
    library["target"] = library["seconds"] / seconds(library["seconds"])


@pytest.mark.parametrize("name", ["F.cross_entropy", "pad_sequence", "timm's loss"])
def test_left_to_the_library(benchmark: BenchmarkFixture, name: str) -> None:
    logits, target = torch.randn(32, 10, requires_grad=True), torch.randint(10, (32,))
    rows, smoothed = [torch.ones(n) for n in (3, 5)], timm.loss.LabelSmoothingCrossEntropy()
    job = {
        "F.cross_entropy": lambda: F.cross_entropy(logits, target),
        "pad_sequence": lambda: pad_sequence(rows),
        "timm's loss": lambda: smoothed(logits, target),
    }[name]
    assert "1 left alone: too small" in Patched(job)()
    contenders = [Contender("peer", "unpatched", job), Contender("pyutils", "patch", Patched(job))]
    compare(benchmark, "Patched", f"{name}, too small to gain", contenders, timer=timer)
    set_budget(benchmark, lambda library: library + EXTRA_SECONDS)


def model_ema(model: nn.Module) -> tuple[Job, Any]:
    average = timm.utils.ModelEma(model, 0.9)
    return lambda: average.update(model), average.ema.state_dict()


def ema_model(model: nn.Module) -> tuple[Job, Any]:
    average = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters(), 0.9)
    return lambda: average.step(model.parameters()), average.shadow_params


@pytest.mark.parametrize("host_only", [False, True])
@pytest.mark.parametrize("name", ["timm's ModelEma", "diffusers' EMAModel"])
def test_average(benchmark: BenchmarkFixture, name: str, host_only: bool) -> None:
    model = timm.create_model("resnet50")
    if host_only:  # With one number in each tensor, the time left is what a GPU's host spends.
        for tensor in model.state_dict(keep_vars=True).values():
            tensor.data = tensor.data.flatten()[:1].clone() if tensor.ndim else tensor.data
    make = model_ema if name == "timm's ModelEma" else ema_model
    (theirs, expected), (ours, result) = make(model), make(model)
    for _ in range(3):
        for tensor in model.state_dict().values():
            tensor.add_(torch.randint_like(tensor, 50))
        theirs()
        assert "1 of 1 calls accelerated" in Patched(ours)()
    torch.testing.assert_close(result, expected)

    contenders = [
        Contender("peer", "unpatched", theirs, target=3),
        Contender("pyutils", "patch", Patched(ours)),
    ]
    workload = f"{name}, ResNet-50{', host time alone' * host_only}"
    compare(benchmark, "Patched", workload, contenders, timer=timer)
    if host_only:
        set_budget(benchmark, lambda _: HOST_SECONDS)
