"""Each library's own class, beside its patched self."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn

import pyutils
from tests.patching.compare import accelerated, assert_same, kernels_run

pytestmark = pytest.mark.usefixtures("any_size")


class Timm:
    def __init__(self, name, model, **options):
        self.ema = getattr(pytest.importorskip("timm.utils"), name)(model, 0.9, **options)

    def update(self, model):
        self.ema.update(model)

    def state(self):
        return (getattr(self.ema, "ema", None) or self.ema.module).state_dict()

    def to(self, *where):
        (getattr(self.ema, "ema", None) or self.ema.module).to(*where)


class Diffusers:
    def __init__(self, model, **options):
        average = pytest.importorskip("diffusers.training_utils").EMAModel
        self.ema = average(model.parameters(), 0.95, update_after_step=3, **options)

    def update(self, model):
        self.ema.step(parameters=model.parameters())

    def state(self):
        return self.ema.state_dict() | {"decay now": self.ema.cur_decay_value}

    def to(self, dtype):
        self.ema.to(dtype=dtype)


class TorchEma(Diffusers):
    def __init__(self, model, **options):
        average = pytest.importorskip("torch_ema").ExponentialMovingAverage
        self.ema = average(model.parameters(), 0.95, **options)

    def update(self, model):
        self.ema.update(model.parameters())

    def state(self):
        return self.ema.state_dict()


LIBRARIES = {
    "ModelEma": lambda model: Timm("ModelEma", model),
    "ModelEmaV2": lambda model: Timm("ModelEmaV2", model),
    "ModelEmaV2 on the CPU": lambda model: Timm("ModelEmaV2", model, device="cpu"),
    "EMAModel": Diffusers,
    "EMAModel, warm-up": lambda model: Diffusers(model, use_ema_warmup=True, foreach=True),
    "torch_ema": TorchEma,
    "torch_ema, no warm-up": lambda model: TorchEma(model, use_num_updates=False),
}
each_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)


def network(device="cpu"):
    torch.manual_seed(0)
    layers = (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    return nn.Sequential(*layers).to(device)


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    model(torch.randn(8, 4).to(model[0].weight))


def resumed(average):
    torch.save(average.state(), states := io.BytesIO())
    torch.save(vars(average.ema) | {"_params_refs": None}, whole := io.BytesIO())
    assert b"pyutils" not in states.getvalue() + whole.getvalue()
    whole.seek(0)
    twin = copy.copy(average)
    twin.ema = object.__new__(type(average.ema))
    vars(twin.ema).update(torch.load(whole, weights_only=False))
    return twin


def run(make, model, steps=20, changes=None):
    """Returns the states along the way."""
    average, states = make(model), []
    for step in range(steps):
        average = (changes or {}).get(step, lambda *_: None)(model, average) or average
        train(model)
        average.update(model)
        if step % 10 == 9:
            states.append(copy.deepcopy(average.state()))
    return states


def replace_parameter(model, average):
    model[0].weight = nn.Parameter(model[0].weight.detach() + 1)


def replace_data(model, average):
    model[0].bias.data = model[0].bias.data + 1


def replace_layer(model, average):
    model[2] = nn.Linear(4, 4).to(model[0].weight)


def freeze(model, average):
    model[1].weight.requires_grad_(False)


def move(model, average):
    model.double()
    average.to(torch.float64)


@pytest.mark.slow
@each_library
def test_hundreds_of_steps_of_a_model_that_changes(make, device):
    changes = [replace_parameter, replace_data, replace_layer, freeze, move]
    changes = dict(zip(itertools.count(35, 40), [*changes, lambda _, ema: resumed(ema)]))
    report = assert_same(lambda: run(make, network(device), 300, changes), rtol=1e-5, atol=1e-5)
    assert accelerated(report) == 300


@each_library
def test_the_kernel_runs(make, device, handle):
    average = make(model := network(device))
    with kernels_run() as kernels:
        average.update(model)
    assert kernels == {"ema_update"}


@each_library
def test_tied_weights(make):
    def call():
        model = network()
        model[2].weight = model[0].weight
        return run(make, model)

    report = assert_same(call)
    is_timm = isinstance(make(network()), Timm)
    assert ("tied weights" in report, accelerated(report)) == (
        (True, 0) if is_timm else (False, 20)
    )


@each_library
def test_16_bit_averages_round_as_before(make):
    report = assert_same(lambda: run(make, network().bfloat16()), rtol=0, atol=0)
    assert "20 left alone: 16-bit" in report


@each_library
def test_zero_3_is_left_alone(make):
    def call():
        model = network()
        model[2].weight.ds_id = 0
        return run(make, model)

    assert "20 left alone: ZeRO-3" in assert_same(call, rtol=0, atol=0)


@each_library
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(2, nn.Linear(4, 1)),
        lambda model: model.__setitem__(2, nn.Linear(4, 3)),
        lambda model: model.__delitem__(3),
        lambda model: model.append(nn.Linear(4, 4)),
        lambda model: model[0].register_buffer("extra", torch.ones(4, 4)),
        lambda model: setattr(model[0], "bias", None),
    ],
    ids=["broadcast", "other shape", "fewer", "more", "added buffer", "no bias"],
)
def test_a_model_that_no_longer_fits(make, change):
    def call():
        average = make(model := network())
        average.update(model)
        train(model)
        change(model)
        average.update(model)
        return average.state()

    assert_same(call)


@pytest.mark.parametrize("name", ["ModelEma", "ModelEmaV2"])
def test_timm_truncates_integers_and_bools(name):
    def call():
        model = network()
        model.register_buffer("indices", torch.arange(0, 3000, 7))
        model.register_buffer("mask", torch.tensor([True, False]))
        return run(lambda model: Timm(name, model), model)

    assert accelerated(assert_same(call)) == 20


def test_timm_finds_a_wrapped_model_by_name():
    def call():
        average = Timm("ModelEma", model := network())
        train(model)
        average.update(nn.DataParallel(model) if not torch.cuda.is_available() else model)
        return average.state()

    assert accelerated(assert_same(call)) == 1


def test_a_state_dict_with_hooks_stays_timms():
    def double_the_bias(module, state, prefix, _):
        state[f"{prefix}bias"] = 2 * state[f"{prefix}bias"]

    def call():
        average = Timm("ModelEma", model := network())
        model[0].register_state_dict_post_hook(double_the_bias)
        average.update(model)
        return average.state()

    assert accelerated(assert_same(call)) == 0


def test_a_subclass_keeps_its_own_rule():
    class Copying(pytest.importorskip("timm.utils").ModelEmaV2):
        def _update(self, model, update_fn):
            super()._update(model, lambda average, value: value)

    average = Copying(model := network())
    train(model)
    with pyutils.patch():
        average.update(model)
    torch.testing.assert_close(average.module.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_torch_ema_with_the_parameters_that_it_was_given():
    def call():
        average = TorchEma(model := network())
        train(model)
        average.ema.update()
        return average.state()

    assert accelerated(assert_same(call)) == 1
