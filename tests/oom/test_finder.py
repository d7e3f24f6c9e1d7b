import copy
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from pyutils import AverageMeter, dist, find_batch_size, fix_random_seeds
from support.ranks import rank_outcomes, run_ranks
from tests.oom.limits import MIB, exhaust_memory, in_child, limit_address_space, linux_only
from tests.versions import needs_torchscript


def fits_up_to(limit):
    return lambda size: exhaust_memory() if size > limit else None


class Counter(nn.Module):
    """Keeps state in the places that a plain state dict misses or cannot take back."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rebound", torch.zeros(1), persistent=False)
        self.register_buffer("resized", torch.zeros(1))
        self.register_buffer("expanded", torch.zeros(1).expand(3))
        self.calls = []

    def forward(self, x):
        self.rebound = self.rebound + 1
        self.resized.resize_(len(self.resized) + 1).fill_(1)
        self.calls.append(len(x))
        return x * self.rebound * len(self.resized) * len(self.calls)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class Run:
    def __init__(self, device, steps):
        fix_random_seeds(0)
        layers = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), Counter(), nn.Linear(3, 3)
        self.model = nn.Sequential(*layers).to(device)
        self.model[4].weight = self.model[0].weight
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        self.meter, self.device = AverageMeter(), device
        for _ in range(steps):
            self.step(4)
        self.model[2].eval()

    def step(self, size):
        self.model.train()
        self.optimizer.zero_grad(set_to_none=False)
        x = torch.randn(size + 1, 3, device=self.device) * random.random() * np.random.rand()
        loss = self.model(x).square().mean()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.meter.update(loss)

    def state(self):
        return copy.deepcopy(
            {
                "weights": list(self.model.parameters()),
                "buffers": list(self.model.buffers()),
                "gradients": [p.grad for p in self.model.parameters()],
                "modes": [module.training for module in self.model.modules()],
                "optimizer": self.optimizer.state_dict(),
                "epoch": self.scheduler.last_epoch,
                "meter": self.meter.state_dict(),
            }
        )


def assert_same_state(first, second):
    torch.testing.assert_close(first.state(), second, rtol=0, atol=0)


def search_under_a_real_limit():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def trial(size):
        activations = [torch.empty(32 * MIB, dtype=torch.uint8) for _ in range(size)]
        model(torch.ones(len(activations), 1)).sum().backward()
        optimizer.step()

    trial(1)
    before = model.weight.item()
    limit_address_space(11 * 32 * MIB + 16 * MIB)
    return find_batch_size(trial, preserve=[model, optimizer]), model.weight.item() - before


def search_with_limits(*limits):
    return find_batch_size(fits_up_to(limits[dist.get_rank()]))


@pytest.mark.parametrize(
    ("true_limit", "options", "expected"),
    [
        (1, {}, 1),
        (3, {}, 3),
        (37, {"start": 100}, 37),
        (10**9, {}, 65536),
        (100, {"limit": 5}, 5),
        (50, {"headroom": 0.34}, 33),
        (15, {"headroom": 0.1}, 13),
        (1, {"headroom": 0.5}, 1),
    ],
)
def test_result(true_limit, options, expected):
    assert find_batch_size(fits_up_to(true_limit), **options) == expected


def test_nothing_fits():
    with pytest.raises(RuntimeError, match=r"batch of 1 .*DefaultCPUAllocator"):
        find_batch_size(fits_up_to(0))


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
def test_the_search_leaves_no_trace(steps, error, device):
    undisturbed = Run(device, steps)
    before = undisturbed.state()
    undisturbed.step(4)
    run = Run(device, steps)
    tensors = [*run.model.parameters(), *run.model.buffers()]

    def trial(size):
        run.step(size)
        if size > 20:
            raise error or torch.OutOfMemoryError

    preserve = [run.model, run.optimizer, run.scheduler, run.meter]
    if error:
        with pytest.raises(error):
            find_batch_size(trial, preserve=preserve)
    else:
        assert find_batch_size(trial, preserve=preserve) == 20
    assert_same_state(run, before)
    assert list(map(id, tensors)) == list(map(id, [*run.model.parameters(), *run.model.buffers()]))
    run.step(4)
    assert_same_state(run, undisturbed.state())


@pytest.mark.parametrize("listed", [[], ["model"], ["optimizer"]])
@pytest.mark.parametrize("steps", [0, 3])
def test_what_is_not_listed_is_put_back_too(steps, listed):
    undisturbed, run = Run("cpu", steps), Run("cpu", steps)
    for each in (undisturbed, run):
        each.model.train().zero_grad()

    def trial(size):
        run.step(size)
        fits_up_to(20)(size)

    assert find_batch_size(trial, preserve=[run.meter, *(getattr(run, n) for n in listed)]) == 20
    assert_same_state(run, undisturbed.state())


def test_a_bare_weight_is_put_back_and_later_trials_run_beside_adams_state():
    weight = nn.Parameter(torch.ones(1))
    optimizer, had_state = torch.optim.Adam([weight], lr=0.1), {}

    def trial(size):
        had_state[size] = bool(optimizer.state)
        weight.sum().backward()
        optimizer.step()

    assert find_batch_size(trial, limit=16) == 16 and had_state[16]
    assert (weight.item(), weight.grad, optimizer.state) == (1, None, {})


def test_what_a_trial_makes_for_itself_is_not_kept():
    weights = []

    def trial(size):
        assert not any(weight() is not None for weight in weights)
        model = nn.Linear(1, 1)
        weights.append(weakref.ref(model.weight))
        model(torch.ones(size, 1)).sum().backward()
        torch.optim.Adam(model.parameters()).step()

    assert find_batch_size(trial, limit=32) == 32 and len(weights) == 3


@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore:.*global hooks")
def test_a_compiled_model_is_put_back():
    norm = nn.BatchNorm1d(1)
    model = torch.compile(nn.Sequential(norm), backend="eager", fullgraph=True)
    assert find_batch_size(lambda size: model(torch.ones(size, 1)), limit=8) == 8
    assert (norm.running_mean, norm.num_batches_tracked) == (0, 0)


def test_half_made_optimizer_state_is_dropped_and_whole_state_is_kept():
    weight = nn.Parameter(torch.ones(1))
    optimizer, had_state = torch.optim.Adam([weight]), {}

    def trial(size):
        had_state[size] = bool(optimizer.state)
        weight.sum().backward()
        if size > 6:
            optimizer.state[weight].setdefault("step", torch.tensor(0.0))
            exhaust_memory()
        optimizer.step()

    assert find_batch_size(trial, preserve=optimizer) == 6
    assert had_state == {8: False, 4: False, 6: True, 7: True}
    assert (weight.item(), weight.grad, optimizer.state) == (1, None, {})


def test_sparse_gradients_and_a_lone_module():
    model = nn.Sequential(nn.Embedding(4, 1, sparse=True))

    def trial(size):
        model(torch.tensor([size])).backward(torch.ones(1, 1))

    trial(0)
    find_batch_size(trial, start=1, limit=3, preserve=model)
    assert model[0].weight.grad.to_dense().tolist() == [[1], [0], [0], [0]]


@pytest.mark.filterwarnings("ignore:.*jit.script")
@needs_torchscript
def test_a_scripted_module_in_a_dict():
    model = torch.jit.script(nn.BatchNorm1d(1))
    find_batch_size(lambda size: model(torch.ones(size, 1)), limit=9, preserve={"model": model})
    assert (model.running_mean, model.num_batches_tracked) == (0, 0)


@linux_only
def test_real_allocation_failures():
    assert in_child(search_under_a_real_limit) == (11, 0)


def test_ranks_agree_on_the_smallest():
    assert run_ranks(search_with_limits, 64, 3) == [3, 3]


def test_a_rank_where_nothing_fits_fails_them_all():
    for error in rank_outcomes(search_with_limits, 10**9, 0):
        assert isinstance(error, RuntimeError)
        assert "batch of 1" in str(error)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"start": 0}, ValueError),
        ({"limit": 1.5}, TypeError),
        ({"headroom": 1}, ValueError),
        ({"headroom": "0.1"}, TypeError),
        ({"preserve": ["model"]}, TypeError),
        ({"preserve": [nn.LazyLinear(1)]}, ValueError),
    ],
)
def test_bad_input(options, error):
    with pytest.raises(error, match=next(iter(options))):
        find_batch_size(fits_up_to(8), **options)
