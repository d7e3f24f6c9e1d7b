"""Short jobs beside processes that keep every core busy, as a data loader's workers do."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.testing import assert_close

from benchmarks.harness import Contender, Job, compare, wall_clock
from pyutils import EMA, cross_entropy, pad_sequence

# It ends by itself if the benchmark is killed.
SPIN = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"


@pytest.fixture(scope="module", autouse=True)
def _busy_processes() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(torch.get_num_threads()):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN]))
            stack.callback(process.kill)
        yield


def over_many_time_slices(run: Job, calls: int) -> float:
    """Stalls are rare and long, so the median of short turns would leave them out."""
    seconds, turns = 0.0, 0
    while seconds < 0.2:
        seconds, turns = seconds + wall_clock(run, calls), turns + 1
    return seconds / turns


def measure(benchmark: BenchmarkFixture, workload: str, theirs: Contender, ours: Contender) -> None:
    subject = "Beside busy processes"
    compare(benchmark, subject, workload, [theirs, ours], rounds=7, timer=over_many_time_slices)


def test_ema(benchmark: BenchmarkFixture) -> None:
    model = nn.ParameterList(torch.randn(256) for _ in range(300))
    ema = EMA(model, 0.99, warmup=False)
    weights = [weight.detach() for weight in model]
    averages = [weight.clone() for weight in weights]
    theirs = partial(torch._foreach_lerp_, averages, weights, 0.01)
    for weight in weights:
        weight.normal_()
    theirs()
    ema.update()
    assert_close(list(ema.shadow.values()), averages)
    peer = Contender("peer", "_foreach_lerp_", theirs, 1.3)
    measure(benchmark, "EMA of 300 x 256", peer, Contender("pyutils", "EMA.update", ema.update))


def test_padding(benchmark: BenchmarkFixture) -> None:
    rows = [torch.randint(50_000, (length,)) for length in torch.randint(16, 513, (256,)).tolist()]
    theirs, ours = (
        partial(pad, rows, batch_first=True) for pad in (rnn.pad_sequence, pad_sequence)
    )
    assert torch.equal(ours(), theirs())
    peer = Contender("peer", "torch's pad_sequence", theirs, 4)
    measure(benchmark, "padding 256 rows", peer, Contender("pyutils", "pad_sequence", ours))


@pytest.mark.parametrize("classes", [2, 4])
def test_segmentation_loss(benchmark: BenchmarkFixture, classes: int) -> None:
    logits = torch.randn(8, classes, 256, 256, requires_grad=True)
    target = torch.randint(classes, (8, 256, 256))

    def step(loss_of: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, ...]:
        loss = loss_of(logits, target)
        return loss.detach(), *torch.autograd.grad(loss, logits)

    theirs, ours = partial(step, F.cross_entropy), partial(step, cross_entropy)
    assert_close(ours(), theirs(), rtol=1e-4, atol=1e-11)
    peer, workload = Contender("peer", "eager", theirs, 1), f"loss on {tuple(logits.shape)}"
    measure(benchmark, workload, peer, Contender("pyutils", "cross_entropy", ours))
