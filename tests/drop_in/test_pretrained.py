import copy

import pytest
import torch
from torch import nn

from pyutils import load_pretrained_weights


def network(classes=2, **extra):
    layers = {"conv": nn.Linear(3, 4), "bn": nn.BatchNorm1d(4), "fc_norm": nn.LayerNorm(4)}
    model = nn.ModuleDict({**layers, "fc": nn.Linear(4, classes), **extra})
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def assert_loads(path, source, key=None, wrap=lambda model: model, **extra):
    model = network(**extra)
    expected = source.state_dict() | copy.deepcopy(prefixed("fc.", model["fc"]))
    assert load_pretrained_weights(wrap(model), path, key) is None
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pretrained.pth"


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("prefix", ["encoder.", "encoder_q.", "backbone.", ""])
def test_loads_the_backbone_and_leaves_fc(path, wrapper, prefix):
    source = network(classes=7)
    others = prefixed(f"{wrapper}encoder_k.", network()) | prefixed(f"{wrapper}head.", network())
    torch.save({"teacher": others | prefixed(wrapper + prefix, source), "epoch": 1}, path)
    assert_loads(path, source, "teacher")


@pytest.mark.parametrize("key", [None, "absent"])
def test_without_the_key_takes_the_whole_file(path, key):
    source = network()
    torch.save(prefixed("module.encoder.", source), path)
    assert_loads(str(path), source, key, wrap=nn.DataParallel)


def test_a_model_with_its_own_encoder_takes_bare_names(path):
    source = network(encoder=network())
    torch.save(source.state_dict(), path)
    assert_loads(path, source, encoder=network())


def test_weights_from_before_batch_norm_counted_batches(path):
    source = network()
    torch.save({k: v for k, v in source.state_dict().items() if "num_batches" not in k}, path)
    assert_loads(path, source)


def test_lazy_layers_take_their_shape_from_the_file(path):
    source = network()
    torch.save(source.state_dict(), path)
    model = nn.ModuleDict({"conv": nn.LazyLinear(4)})
    load_pretrained_weights(model, path, None)
    assert torch.equal(model["conv"].weight, source["conv"].weight)


@pytest.mark.parametrize("fault", ["lacks", "other shapes"])
def test_a_missing_or_misshapen_weight_raises_by_name_and_changes_nothing(path, fault):
    saved = network().state_dict() | {"bn.bias": torch.ones(9)}
    if fault == "lacks":
        del saved["bn.bias"]
    torch.save(saved, path)
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=rf"pretrained\.pth.*{fault}.*bn\.bias"):
        load_pretrained_weights(model, path, None)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_wrong_key_shows_the_keys_that_are_there(path):
    torch.save({"student": network().state_dict(), "epoch": 3}, path)
    with pytest.raises(RuntimeError, match=r"checkpoint_key='teacher'.*'student'"):
        load_pretrained_weights(network(), path, "teacher")
    with pytest.raises(ValueError, match="checkpoint_key='epoch' must name a state dict"):
        load_pretrained_weights(network(), path, "epoch")


def test_only_an_empty_path_keeps_the_random_weights(path, capsys):
    load_pretrained_weights(network(), "", None)
    assert "No pretrained weights" in capsys.readouterr().out
    for wrong, error in (path, FileNotFoundError), (path.parent, IsADirectoryError):
        with pytest.raises(error, match=wrong.name):
            load_pretrained_weights(network(), wrong, None)


@pytest.mark.parametrize("name", ["lm_head", "head"])
def test_a_tied_weight_may_be_saved_under_one_name(path, name):
    source, model = (network(**{name: nn.Linear(3, 4, bias=False)}) for _ in range(2))
    for each in (source, model):
        each[name].weight = each["conv"].weight
    pytest.importorskip("safetensors.torch").save_model(source, path)
    load_pretrained_weights(model, path, None)
    assert torch.equal(model[name].weight, source["conv"].weight)


@pytest.mark.parametrize("prefix", ["model.", "model.backbone.", "model._orig_mod."])
def test_lightnings_prefix(path, prefix):
    source = network()
    torch.save({"state_dict": prefixed(prefix, source)}, path)
    assert_loads(path, source, "state_dict")


@pytest.mark.parametrize(
    ("saved_head", "is_loaded"),
    [(nn.Identity(), False), (nn.Linear(4, 7), False), (nn.Linear(9, 2), False), (None, True)],
)
def test_a_head_is_loaded_only_if_it_fits(path, saved_head, is_loaded):
    source, model = network(head=saved_head or nn.Linear(4, 2)), network(head=nn.Linear(4, 2))
    expected = copy.deepcopy((source if is_loaded else model)["head"].state_dict())
    torch.save(source.state_dict(), path)
    load_pretrained_weights(model, path, None, "vit_small", 16)
    torch.testing.assert_close(model["head"].state_dict(), expected, rtol=0, atol=0)
    assert torch.equal(model["conv"].weight, source["conv"].weight)


def test_asking_for_a_download_raises():
    with pytest.raises(FileNotFoundError, match="vit_small with patch size 16"):
        load_pretrained_weights(network(), "", "teacher", "vit_small", 16)
