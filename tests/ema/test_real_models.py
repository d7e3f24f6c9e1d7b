"""Models and calls that an EMA could get wrong in silence."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from pyutils import EMA, PostHocEMA, ema_update_
from tests.ema.test_ema import constant, fill, level
from tests.ema.test_exchange import varied_model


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


def test_copy_to_warns_of_what_it_leaves_different():
    model = varied_model()
    model(torch.randn(4, 3))
    with pytest.warns(UserWarning, match=r"'3\.weight'.*'1\.running_mean'.*model_state_dict"):
        EMA(model).copy_to(varied_model())
    with pytest.warns(UserWarning, match=r"write '3\.weight', '3\.bias', which"):
        EMA(model, buffers="copy").copy_to(varied_model())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        EMA(model).copy_to(model)
        EMA(model).copy_to(copy.deepcopy(model))
    orphan = EMA(varied_model(), buffers="copy")
    with pytest.warns(UserWarning, match="model_state_dict"):
        orphan.copy_to(model)


def test_state_dict_warns_while_applied(tmp_path):
    ema, posthoc = EMA(model := constant(1)), PostHocEMA(model, tmp_path)
    for average, block in [(ema, ema), (posthoc, posthoc.applied(0.1))]:
        with block, pytest.warns(UserWarning, match="lacks the trained weights"):
            average.state_dict()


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
