"""One update for each step that an optimizer really takes."""

import math

import pytest
import torch
from torch import nn

from pyutils import EMA, PostHocEMA
from support.devices import on_device
from support.ranks import run_ranks
from tests.ema.models import (
    constant,
    fill,
    level,
)


def train_with_accelerate(fused, scaled):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    if scaled:  # as mixed_precision="fp16" does on a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu")
    model = constant(8)
    model, optimizer = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=1, fused=fused)
    )
    ema = EMA(model, 0.5, warmup=False)
    ema.attach(optimizer)
    seen = []
    for gradient in [2, 2, 2, math.inf if scaled else 2, 2, 2]:
        with accelerator.accumulate(model):
            accelerator.backward(model.weight.sum() * gradient)
            optimizer.step()
            optimizer.zero_grad()
        seen.append((ema.num_updates, level(ema.shadow["weight"])))
    return seen


@pytest.mark.parametrize("fused", [False, True])
def test_accelerate_with_accumulation_and_skipped_steps(fused):
    pytest.importorskip("accelerate")
    plain, scaled = (train_with_accelerate(fused, scaled) for scaled in (False, True))
    assert plain == [(0, 8), (1, 7), (1, 7), (2, 5.5), (2, 5.5), (3, 3.75)]
    assert scaled == [(0, 8), (1, 7), (1, 7), (1, 7), (1, 7), (2, 5.5)]


@pytest.mark.parametrize("kind", ["float", "tensor", "post-hoc"])
def test_a_step_skipped_on_the_device_moves_nothing(device, backend, kind, tmp_path):
    model = constant(0, device)
    if kind == "post-hoc":
        ema = PostHocEMA(model, tmp_path, sigma_rels=[0.1, 12**-0.5])
        ema.update()
        shadow = ema.state_dict()["shadows"][repr(12**-0.5)]
    else:
        ema = EMA(model, 0.5 if kind == "float" else on_device(0.5, device), warmup=False)
        shadow = ema.shadow
    ema.attach(optimizer := torch.optim.SGD(model.parameters(), fused=True))
    levels = []
    for value, overflows in [(4, 0.0), (100, 1.0), (100, 2.0)]:
        fill(model, value)
        optimizer.found_inf = on_device(overflows, device)
        optimizer.step()
        levels.append(level(shadow["weight"]))
    assert levels == pytest.approx([2, 2, 2])
    ema.update()
    assert level(shadow["weight"]) > 20


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


class EveryOther(torch.optim.Optimizer):
    def __init__(self, *optimizers):
        super().__init__([p for o in optimizers for p in o.param_groups[0]["params"]], {})
        self.optimizers, self.calls = optimizers, 0

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            self.step_by_hand()

    def step_by_hand(self):
        for optimizer in self.optimizers:
            optimizer.step()


class Facade(EveryOther):
    def __init__(self, *optimizers):
        self.optimizers = optimizers
        self.param_groups = [group for o in optimizers for group in o.param_groups]

    def step(self):
        self.step_by_hand()


def lookahead(optimizer):
    return pytest.importorskip("timm.optim").Lookahead(optimizer)


def lightning(optimizer):
    module = pytest.importorskip("lightning.pytorch.core.optimizer")
    wrapper = module.LightningOptimizer(optimizer)
    wrapper.step_by_hand = optimizer.step
    return wrapper


def sgd(*parameters):
    return torch.optim.SGD(parameters)


@pytest.mark.parametrize(
    ("make", "method", "updates"),
    [
        (lambda w, b: (sgd(w), Subclass([w, b]))[1], "step", 4),
        (lambda w, b: EveryOther(sgd(w), sgd(b)), "step", 2),
        (lambda w, b: EveryOther(sgd(w, b)), "step_by_hand", 4),
        (lambda w, b: Facade(EveryOther(Facade(sgd(w, b)))), "step", 2),
        (lambda w, b: lookahead(sgd(w, b)), "step", 4),
        (lambda w, b: lightning(sgd(w, b)), "step_by_hand", 4),
    ],
)
def test_wrappers(make, method, updates):
    ema = EMA(model := nn.Linear(2, 2))
    step = getattr(optimizer := make(*model.parameters()), method)
    with ema.attach(optimizer):
        for _ in range(4):
            step()
    step(), step()
    assert ema.num_updates == updates


def test_what_cannot_be_followed_is_refused():
    ema = EMA(model := nn.Linear(2, 2))
    for optimizer in (Facade(), Facade(sgd(model.weight), sgd(model.bias)), model):
        with pytest.raises(TypeError, match=r"call update\(\) after each step"):
            ema.attach(optimizer)


def train_with_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ema = EMA(model := fill(nn.Linear(2, 2), 8), 0.5, warmup=False)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=2)
    ema.attach(optimizer)
    (model.weight.sum() + model.bias.sum()).backward()
    optimizer.step()
    return [ema.num_updates, *map(level, ema.shadow.values())]


def test_the_update_waits_for_the_other_ranks_share_of_a_zero_step():
    assert run_ranks(train_with_zero) == [[1, 7, 7]] * 2
