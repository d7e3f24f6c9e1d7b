"""Models and calls that an EMA could get wrong in silence."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from pyutils import EMA, PostHocEMA, ema_update_
from tests.ema.models import (
    constant,
    fill,
    level,
    saved_and_loaded,
    varied_model,
)


@pytest.mark.parametrize("normalize", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_keeps_its_gain_when_buffers_are_averaged(backend, normalize):
    model = nn.Sequential(*(normalize(nn.Linear(8, 8, bias=False)) for _ in range(4)))
    model.append(nn.BatchNorm1d(8))
    ema = EMA(model, 0.5, warmup=False, buffers="average")
    inputs = torch.randn(64, 8)
    # Singular vectors are only known up to their sign, and their mean can vanish.
    for name, buffer in model.named_buffers():
        if name.endswith(("_u", "_v")):
            buffer.neg_()
    model[4].running_var.fill_(3)
    ema.update()
    live = model.eval()[:4](inputs)
    with ema:
        torch.testing.assert_close(model[:4](inputs), live)
        assert level(model[4].running_var) == 2


def test_a_pruning_mask_is_copied():
    model = prune.identity(constant(1), "weight")
    ema = EMA(model, 0.5, warmup=False, buffers="average")
    model.weight_mask.zero_()
    ema.update()
    assert level(ema.shadow["weight_mask"]) == 0


def test_copy_to_gives_the_model_that_the_block_gives():
    model, twin, inputs = varied_model(), varied_model(), 5 * torch.randn(16, 3)
    for each, scale in ((model, 2), (twin, 0)):
        each.register_buffer("graph", (scale * torch.eye(2)).to_sparse())
    ema = EMA(model, 0.5)
    fill(model, 0.3)(inputs)
    ema.update()
    ema.copy_to(twin)
    with ema:
        assert torch.equal(twin.eval()(inputs), model.eval()(inputs))
    assert torch.equal(twin.graph.to_dense(), 2 * torch.eye(2))
    with pytest.raises(RuntimeError, match="freed"):
        EMA(varied_model()).copy_to(twin)


@pytest.mark.parametrize("order", [("model", "ema"), ("ema", "model"), ("ema",)])
@pytest.mark.parametrize("post_hoc", [False, True])
def test_the_trained_weights_survive_a_save_inside_the_block(tmp_path, order, post_hoc):
    def start(value):
        model = constant(value, dtype=torch.bfloat16)
        return {"model": model, "ema": PostHocEMA(model, tmp_path) if post_hoc else EMA(model)}

    run, resumed = start(4), start(1)
    fill(run["model"], 8)
    with run["ema"].applied(0.1) if post_hoc else run["ema"]:
        saved = saved_and_loaded({name: each.state_dict() for name, each in run.items()})
    for name in order:
        resumed[name].load_state_dict(saved[name])
    assert level(resumed["model"].weight) == (8 if "model" in order else 1)
    # Once training goes on, the model is free to load the average.
    resumed["ema"].update()
    resumed["model"].load_state_dict(saved["model"])
    assert level(resumed["model"].weight) == 4


def test_a_state_dict_hook_that_hides_a_weight_is_refused():
    def transpose(module, state, prefix, metadata):
        state["weight"] = state["weight"].T

    (model := constant(1)).register_state_dict_post_hook(transpose)
    with pytest.raises(RuntimeError, match="in place of 'weight'"):
        EMA(model).model_state_dict()


def test_parameters_emptied_by_zero_3_are_refused(backend):
    ema = EMA(model := constant(1))
    ema.update()
    teacher = copy.deepcopy(model)
    for parameter in (model.weight, teacher.weight):
        parameter.data, parameter.ds_id = torch.empty(0), 0
    for call in (ema.update, lambda: EMA(model)):
        with pytest.raises(ValueError, match="ZeRO-3"):
            call()
    with pytest.raises(ValueError, match="ZeRO-3"):
        ema_update_(teacher.parameters(), model.parameters(), 0.5)


def test_one_graph_serves_fresh_tensors(compiling_backend):
    graphs, kept = [], []
    update = torch.compile(ema_update_, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(12):
        averages = [torch.zeros(3), torch.zeros(2)]
        update(averages, [torch.ones(3), torch.ones(2)], 0.75)
        kept.append(averages)  # or the next ones could have the same ids
        assert list(map(level, averages)) == [0.25, 0.25]
    assert len(graphs) == 1


def test_a_compiled_update_with_a_tensor_decay(compiling_backend):
    ema = EMA(model := constant(0), torch.tensor(0.5), warmup=False)
    update = torch.compile(ema.update, fullgraph=True, backend="aot_eager")
    fill(model, 8)
    for expected in (4, 6, 7):
        update()
        assert (level(ema.shadow["weight"]), float(ema.current_decay)) == (expected, 0.5)


def test_current_decay():
    def make():
        return EMA(model, 0.3, start_step=1, every=2)

    model = constant(0)
    ema, seen = make(), []
    for _ in range(7):
        (resumed := make()).load_state_dict(ema.state_dict())
        assert resumed.current_decay == ema.current_decay
        seen.append(ema.current_decay)
        ema.update()
    assert seen == [None, 0, 0, 0.25**2, 0.25**2, 0.3**2, 0.3**2]
    ema.decay = 0.1
    assert ema.current_decay == 0.3**2
