"""`export_weights`, and the commands of ``python -m pyutils``."""

import argparse
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pyutils
from pyutils import Checkpointer, export_weights, safe_torch_load
from pyutils.checkpoint import _objects, add_commands
from support.memory import extra_peak_bytes
from support.ranks import run_ranks
from tests.checkpoint.states import Run, saved
from tests.faults import flip_bit, names

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIXTURES = Path(__file__).with_name("format-1")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(7, 3), nn.BatchNorm1d(3)
        self.module, self.head = nn.Linear(3, 3), nn.Linear(3, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.norm(self.module(self.embedding(tokens))))


def train(directory, sharded=False, record_ties=True):
    torch.manual_seed(0)
    model = Tied()
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    if not record_ties:
        _objects.Model.annotate = _objects.Stateful.annotate
    ema, optim = pyutils.EMA(model, 0.5), torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.arange(7)).sin().sum().backward()
        optim.step()
        ema.update()
    Checkpointer(directory, {"model": model, "ema": ema, "optim": optim}).save(1)
    return ema.model_state_dict()


@pytest.mark.parametrize("saved_by", ["one process", "fsdp", "fsdp with no record of ties"])
def test_the_average_loads_strictly_with_its_ties(tmp_path, saved_by):
    pytest.importorskip("safetensors")
    directory = tmp_path / "run"
    if saved_by == "one process":
        expected = train(directory)
    else:
        expected, _ = run_ranks(train, directory, True, saved_by == "fsdp")
    for file in ("new/weights.safetensors", "weights.pt"):
        returned = export_weights(directory, tmp_path / file, ema="ema")
        for weights in (returned, safe_torch_load(tmp_path / file)):
            torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=0)
            Tied().load_state_dict(weights)
    assert names(tmp_path / "new") == ["weights.safetensors"]
    assert not torch.equal(export_weights(directory)["head.weight"], expected["head.weight"])


def test_an_equal_weight_that_is_not_tied_keeps_its_value(tmp_path):
    model = nn.ModuleDict({"online": nn.Linear(2, 2), "target": nn.Linear(2, 2)}).bfloat16()
    model.target.requires_grad_(False)
    ema = pyutils.EMA(model)
    model.online.load_state_dict(model.target.state_dict())
    model.online = torch.compile(model.online)
    Checkpointer(tmp_path, {"net": model, "ema": ema}).save(1)
    weights = export_weights(tmp_path, name="net", ema="ema")
    assert torch.equal(weights["target.weight"], model.target.weight)
    assert weights["online.weight"].dtype == torch.bfloat16
    assert not torch.equal(weights["online.weight"], model.target.weight)


@pytest.mark.parametrize("name", ["one-process", "two-ranks", "two-replicas"])
def test_the_released_format(name):
    weight = torch.tensor([[2.0, 4.0], [4.0, 8.0], [6.0, 12.0]])
    assert torch.equal(export_weights(FIXTURES / name, step="best")["weight"], weight)
    assert torch.equal(export_weights(FIXTURES / name, ema="ema")["weight"], weight / 2)


def value(directory, **options):
    return export_weights(directory, **options)["weight"].unique().item()


def test_which_checkpoints_are_taken(tmp_path, capsys):
    run = Run(tmp_path, keep=None, best="max").save(1, metric=0).save(3, metric=1).save(8, 9)
    run.save(5)  # The run has gone back to step 3.
    assert (value(tmp_path), value(tmp_path, step=8), value(saved(tmp_path)[0])) == (5, 8, 1)
    assert (value(tmp_path, step="best"), value(tmp_path, step="best", best="min")) == (3, 1)
    assert (value(tmp_path, average=3), value(tmp_path, step=8, average=3)) == (3, 4)
    assert capsys.readouterr().out == "Averaged steps 1, 3, 5\nAveraged steps 1, 3, 8\n"
    flip_bit(saved(tmp_path)[1] / "rank-0.pt", 100)
    with pytest.warns(UserWarning, match="damaged"):
        assert value(tmp_path, average=2) == 3


def test_abandoned_checkpoints_are_not_averaged(tmp_path):
    model = nn.Linear(1, 1).requires_grad_(False)
    for start, steps in [(None, [1, 2, 3]), (1, [4]), (None, [7])]:
        with Checkpointer(tmp_path, {"model": model}, keep=None) as checkpointer:
            checkpointer.restore(start)
            for step in steps:
                model.weight.fill_(step)
                checkpointer.save(step)
    assert (value(tmp_path, average=3), value(tmp_path, step=3, average=3)) == (4, 2)


def test_another_runs_checkpoints_are_not_averaged(tmp_path):
    Run(tmp_path).save(1, 9)
    Run(tmp_path).save(5, 7)
    with pytest.raises(ValueError, match="has only 2"):
        value(tmp_path, average=3)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_whose_name_is_not_utf_8(tmp_path):
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    Run(directory).save(1, 3)
    assert value(directory, average=2) == 2 and Run(directory).restore() == 3


def test_an_ema_of_a_submodule_overwrites_no_other_layer(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    objects = {"model": model, "part": pyutils.EMA(model[1]), "whole": pyutils.EMA(model)}
    Checkpointer(tmp_path, objects).save(1)
    with pytest.raises(ValueError, match="submodule '1'"):
        export_weights(tmp_path, ema="part")
    torch.testing.assert_close(export_weights(tmp_path, ema="whole"), model.state_dict())


def test_a_layer_that_was_trained_and_then_frozen_survives_pruning(tmp_path):
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    nn.init.constant_(model.weight, 5)
    for step in range(3):
        with Checkpointer(tmp_path, {"model": model}, frozen=False, keep=1) as checkpointer:
            checkpointer.save(step)
        model.requires_grad_(False)
    assert list(export_weights(tmp_path)) == ["weight"]
    model.weight.zero_()
    Checkpointer(tmp_path, {"model": model}, frozen=False).restore()
    assert model.weight.item() == 5


def test_a_mean_is_exact_and_takes_integers_from_the_newest(tmp_path):
    model = nn.BatchNorm1d(2).bfloat16()
    model.running_var[0] = -torch.inf
    checkpointer = Checkpointer(tmp_path, {"model": model}, keep=None)
    for step, mean in enumerate([256, 1, 1, 1, 1]):
        model.running_mean.fill_(mean)
        model.num_batches_tracked.fill_(step)
        checkpointer.save(step)
    weights = export_weights(tmp_path, average=5)
    assert weights["running_mean"].tolist() == [52, 52] and weights["num_batches_tracked"] == 4
    assert weights["running_var"].tolist() == [-torch.inf, 1]


def test_averaging_ten_takes_no_more_memory_than_two(tmp_path):
    Run(tmp_path, size=200_000, keep=None).save(*range(10))
    two, ten = (extra_peak_bytes(lambda n=n: export_weights(tmp_path, average=n)) for n in (2, 10))
    assert 0 < ten <= two


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": "net"}, ValueError, r"no state for \['net'\], only for \['model'"),
        ({"name": "ema"}, ValueError, "goes in ema"),
        ({"ema": "optim"}, ValueError, "not an average of this model"),
        ({"average": 2}, ValueError, "has only 1"),
        ({"average": 0}, ValueError, "average must be at least 1"),
        ({"step": 2}, FileNotFoundError, r"steps are \[1\]"),
    ],
)
def test_bad_input(tmp_path, options, error, message):
    train(tmp_path / "run")
    with pytest.raises(error, match=message):
        export_weights(tmp_path / "run", tmp_path / "weights.pt", **options)
    assert names(tmp_path) == ["run"]


def test_models_of_different_shapes_are_not_averaged(tmp_path):
    Run(tmp_path, size=1).save(1)
    Run(tmp_path, size=2).save(2)
    with pytest.raises(ValueError, match="'weight' has another shape"):
        export_weights(tmp_path, average=2)


def command(*arguments):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    args = parser.parse_args(map(str, arguments))
    return args.run(args)


def test_list_shows_and_verifies(tmp_path, capsys):
    Run(tmp_path).save(1, metric=0.25).save(2)
    assert command("list", tmp_path) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [(row[1], row[2], row[-1]) for row in rows] == [("1", "0.25", "ok"), ("2", "-", "ok")]
    flip_bit(saved(tmp_path)[0] / "rank-0.pt", 100)
    assert command("list", tmp_path) == 1
    assert "damaged: " in capsys.readouterr().out.splitlines()[1]
    shutil.rmtree(tmp_path)
    with pytest.raises(FileNotFoundError, match="no checkpoints"):
        command("list", tmp_path)


def test_export_takes_the_functions_options(tmp_path):
    Run(tmp_path / "run").save(1).save(3, metric=0).save(8)
    assert command("export", tmp_path / "run", tmp_path / "w.pt", "--step=best", "--average=2") == 0
    assert torch.load(tmp_path / "w.pt")["weight"].eq(2).all()
