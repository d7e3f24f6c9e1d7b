"""Averages on their way to a bare model, and from other libraries."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from pyutils import EMA
from pyutils._core.applied import trained_weights
from tests.ema.models import (
    constant,
    convnet,
    fill,
    level,
    saved_and_loaded,
    varied_model,
)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, torch.compile])
def test_model_state_dict_loads_strictly_into_the_bare_model(wrap):
    model = fill(varied_model().bfloat16(), 0)
    model[1], model[2] = checkpoint_wrapper(model[1]), torch.compile(model[2])
    ema = EMA(wrap(model), 0.5, warmup=False)
    fill(model, 2)[1].running_mean.fill_(7)
    ema.update()
    state = ema.model_state_dict()
    fill(model, 9)
    ema.update()
    varied_model().load_state_dict(state)
    levels = [level(state[name]) for name in ("0.weight", "2.weight", "3.weight", "1.running_mean")]
    assert levels == [1, 1, 2, 7]
    assert state["0.weight"].dtype == torch.bfloat16 and not state["3.weight"].requires_grad


def test_model_state_dict_keeps_a_layer_named_module():
    model = nn.ModuleDict({"module": constant(1)})
    assert list(EMA(model).model_state_dict()) == ["module.weight"]


@pytest.mark.parametrize("name", ["ModelEma", "ModelEmaV3"])
def test_load_average_from_timm(name):
    model = convnet()
    theirs = getattr(pytest.importorskip("timm.utils"), name)(model, 0.9)
    bare = theirs.ema if name == "ModelEma" else theirs.module
    theirs.update(fill(model, 1))
    ours = EMA(model, 0.9, buffers="average")
    ours.load_average(theirs)
    # The two go on alike only if our warm-up is over.
    theirs.update(fill(model, 2))
    ours.update()
    assert_close(ours.model_state_dict(), dict(bare.state_dict()))


def test_load_average_from_averaged_model():
    theirs = AveragedModel(model := convnet())
    for value in (1, 2, 6):
        theirs.update_parameters(fill(model, value))
    ema = EMA(model)
    ema.load_average(theirs.state_dict())
    assert (level(ema.shadow["0.weight"]), ema.num_updates) == (3, 3)
    ema.load_average(theirs, num_updates=50)
    assert ema.num_updates == 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"use_ema_warmup": True, "power": 0.75}, {"update_after_step": 5, "min_decay": 0.4}],
)
def test_diffusers_schedule_carries_on(options):
    model = convnet()
    library = pytest.importorskip("diffusers.training_utils")
    theirs = library.EMAModel(model.parameters(), 0.6, **options)
    assert_carries_on(model, theirs, lambda: theirs.step(model.parameters()))


@pytest.mark.parametrize("warms_up", [False, True])
def test_torch_emas_schedule_carries_on(warms_up):
    model = convnet()
    library = pytest.importorskip("torch_ema")
    theirs = library.ExponentialMovingAverage(model.parameters(), 0.6, warms_up)
    assert_carries_on(model, theirs, theirs.update)


def assert_carries_on(model, theirs, update):
    for step in range(3):
        fill(model, step)
        update()
    (first := EMA(model)).load_average(theirs.state_dict())
    (ours := EMA(model)).load_state_dict(saved_and_loaded(first.state_dict()))
    for step in range(20):
        fill(model, step)
        update(), ours.update()
        assert_close(list(ours.shadow.values()), theirs.shadow_params)


@pytest.mark.parametrize("only_trainable", [False, True])
def test_load_average_from_the_list_that_diffusers_saves(only_trainable):
    source, ema = varied_model(), EMA(model := varied_model())
    tensors = [p.detach() for p in source.parameters() if p.requires_grad or not only_trainable]
    ema.load_average({"decay": 0.9, "optimization_step": 12, "shadow_params": tensors})
    assert_close(ema.shadow, {n: p for n, p in source.named_parameters() if p.requires_grad})
    assert ema.num_updates == 12 and not torch.equal(model[0].weight, source[0].weight)
    with pytest.raises(ValueError, match="has 2 tensors"):
        ema.load_average({"shadow_params": tensors[:2]})


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 7),
        ({"warmup": False, "start_step": 3}, 3),
        ({"warmup": lambda n: n / 100, "start_step": 3}, 52),
    ],
)
def test_a_source_with_no_count_ends_the_warmup(options, count):
    ema = EMA(model := constant(0), 0.5, **options)
    ema.load_average(constant(8).state_dict())
    assert ema.num_updates == count
    ema.update()
    assert (level(ema.shadow["weight"]), level(model.weight)) == (4, 0)


def test_load_average_takes_either_name_of_a_tied_weight_and_names_misfits():
    ema = EMA(model := fill(varied_model(), 0))
    state = fill(copy.deepcopy(model), 1).state_dict()
    del state["0.weight"]
    for bad, error, message in [
        ({"model": state}, ValueError, r"lack '0\.weight'.*have 'model'"),
        ({**state, "2.bias": torch.ones(9)}, ValueError, r"'2\.bias'.*\(9,\)"),
        ("last.pth", TypeError, "state dict"),
    ]:
        with pytest.raises(error, match=message):
            ema.load_average(bad)
    assert {level(average) for average in ema.shadow.values()} == {0}
    with pytest.warns(UserWarning, match="no 'extra'"):
        ema.load_average({**state, "extra": torch.ones(1)})
    assert {level(average) for average in ema.shadow.values()} == {1}


def test_trained_weights_lifts_an_applied_average():
    ema = EMA(model := constant(1))
    fill(model, 5)
    with ema:
        with trained_weights([model, None, ema]):
            assert level(model.weight) == 5
        assert level(model.weight) == 1
    assert level(model.weight) == 5
