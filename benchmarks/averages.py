"""What the EMA's benchmarks share: contenders, each with the averages that it moves."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from benchmarks.harness import Contender
from pyutils import EMA

DECAY = 0.99

Entry = tuple[Contender, Iterable[Tensor]]


def local(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t.to_local() if hasattr(t, "to_local") else t for t in map(Tensor.detach, tensors)]


def checked(model: nn.Module, entries: list[Entry]) -> list[Contender]:
    """Change the weights, and see that one run of each contender follows them rightly."""
    expected = []
    for weight in local(model.parameters()):
        old = weight.to(torch.float64, copy=True)
        expected.append(old.lerp(weight.normal_().double(), 1 - DECAY).float())
    for contender, averages in entries:
        contender.run()
        torch.testing.assert_close(local(averages), expected, check_device=False)
    return [contender for contender, _ in entries]


def our_entry(model: nn.Module) -> Entry:
    ema = EMA(model, DECAY, warmup=False)
    return Contender("pyutils", "EMA.update", ema.update), ema.shadow.values()


def foreach_entry(model: nn.Module, target: float | None, copies: int = 1) -> Entry:
    weights = [weight.detach() for weight in model.parameters()]
    lists = [[weight.clone() for weight in weights] for _ in range(copies)]

    def run() -> None:
        for averages in lists:
            torch._foreach_lerp_(averages, weights, 1 - DECAY)

    return Contender("peer", "_foreach_lerp_", run, target), lists[-1]
