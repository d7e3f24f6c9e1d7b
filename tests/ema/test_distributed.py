"""The EMA and the losses under DDP and FSDP2, against the same training in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from pyutils import EMA
from pyutils.ops import native
from support.ranks import run_ranks
from tests.ema.sharded import Net, shard, whole


def train(model, ema, rows):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    generator = torch.Generator().manual_seed(1)
    evaluations = []
    for _ in range(4):
        x, target = torch.randn(6, 4, generator=generator), torch.arange(6)
        optimizer.zero_grad()
        model(x[rows], target[rows]).backward()
        optimizer.step()
        # Each forward with no backward leaves FSDP2's root gathered.
        with torch.no_grad():
            model(x, target)
            with CommDebugMode() as communication:
                ema.update()
            assert communication.get_total_counts() == 0
            model(x, target)
            with ema:
                evaluations.append(model(x, target))
    return evaluations, whole(model.parameters()), whole(ema.shadow.values())


def agrees_with_one_process(wrap, backend, ema_comes_first):
    native.backend = backend
    torch.manual_seed(0)
    alone = Net()
    model = copy.deepcopy(alone)
    ema = EMA(model, 0.5) if ema_comes_first else None
    model = wrap(model)
    ema = ema or EMA(model, 0.5)
    rank = torch.distributed.get_rank()
    reference = EMA(alone, 0.5)
    assert_close(train(model, ema, slice(rank, None, 2)), train(alone, reference, slice(None)))

    ema.copy_to(exported := Net())
    assert_close(list(exported.parameters()), list(reference.shadow.values()))
    untrained = EMA(exported := Net())
    ema.load_state_dict(untrained.state_dict())
    assert_close(whole(ema.shadow.values()), list(exported.parameters()))
    return [
        tuple(average.to_local().shape) if isinstance(average, DTensor) else None
        for name, average in ema.shadow.items()
        if name.endswith("weight")
    ]


@pytest.mark.parametrize("kernels", ["native", "python"])
@pytest.mark.parametrize("ema_comes_first", [False, True])
def test_fsdp2(kernels, ema_comes_first):
    shapes = run_ranks(agrees_with_one_process, shard, kernels, ema_comes_first)
    assert shapes == [[(3, 4), (1, 5), (4, 5)], [(2, 4), (0, 5), (3, 5)]]


def test_ddp():
    wrap = nn.parallel.DistributedDataParallel
    assert run_ranks(agrees_with_one_process, wrap, "native", False) == [[None] * 3] * 2
