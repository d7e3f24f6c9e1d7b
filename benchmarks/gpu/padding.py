from functools import partial

import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch.nn.utils import rnn

from benchmarks.gpu.timing import DEVICE, measure
from benchmarks.harness import Contender, wall_clock
from pyutils import (
    pad_sequence,
)


def test_padding(benchmark: BenchmarkFixture) -> None:
    lengths = torch.randint(16, 513, (256,)).tolist()
    rows = [torch.randint(50_000, (length,), device=DEVICE) for length in lengths]
    theirs, ours = (partial(pad, rows, True) for pad in (rnn.pad_sequence, pad_sequence))
    result = ours()
    assert torch.equal(result, theirs())
    contenders = [
        Contender("peer", "torch's pad_sequence", theirs, 10),
        Contender("pyutils", "pad_sequence", ours),
        Contender("floor", "clone", result.clone),
    ]
    measure(benchmark, "Padding", "256 int64 rows of 16 to 512", contenders, timer=wall_clock)
