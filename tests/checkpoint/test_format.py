"""The committed checkpoints of format 1, which every version must open. Never write them again."""

import json
import random
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pyutils
from support.ranks import run_ranks
from tests.checkpoint.states import Box, saved
from tests.checkpoint.training import StatefulDataLoader, whole

FIXTURES = Path(__file__).with_name("format-1")


def make_objects(shard=True):
    model = nn.Linear(2, 3, bias=False)
    with torch.no_grad():
        model.weight.zero_()
    if shard and pyutils.dist.is_enabled():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return {
        "model": model,
        "optim": torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5),
        "ema": pyutils.EMA(model, 0.5, warmup=False),
        "meter": pyutils.AverageMeter(),
        "logger": pyutils.MetricLogger(),
        "loader": StatefulDataLoader(range(5), generator=torch.Generator()),
        "box": Box(),
    }


def write(directory, shard=True):
    """This is how the fixtures were made, in one process and on two ranks."""
    rank, objects = pyutils.dist.get_rank(), make_objects(shard)
    logits = objects["model"](torch.tensor([1.0, 2.0]))
    (logits @ torch.tensor([-4.0, -8.0, -12.0])).backward()
    objects["optim"].step()
    objects["optim"].zero_grad()
    objects["ema"].update()
    objects["meter"].update(10 + rank)
    objects["logger"].update(loss=20 + rank)
    batches = iter(objects["loader"])
    for _ in range(1 + rank):
        next(batches)
    objects["box"].state = torch.arange(256.0)
    pyutils.fix_random_seeds(rank)
    pyutils.Checkpointer(directory, objects).save(12, metric=0.5)


def check(directory, same_world_size=True, shard=True):
    rank, objects = pyutils.dist.get_rank(), make_objects(shard)
    if not same_world_size:
        with pytest.raises(RuntimeError, match=r"'loader'.*saved by 2 ranks.*leave it out"):
            pyutils.Checkpointer(directory, objects).restore()
        del objects["loader"]
    assert pyutils.Checkpointer(directory, objects).restore("best") == 12
    weight = torch.tensor([[2.0, 4.0], [4.0, 8.0], [6.0, 12.0]])
    momentum = objects["optim"].state[objects["model"].weight]["momentum_buffer"]
    assert torch.equal(whole(objects["model"].weight), weight)
    assert torch.equal(whole(momentum), -2 * weight)
    assert torch.equal(whole(objects["ema"].shadow["weight"]), weight / 2)
    assert objects["ema"].num_updates == 1
    assert (objects["meter"].avg, objects["logger"].loss.value) == (10 + rank, 20 + rank)
    assert torch.equal(objects["box"].state, torch.arange(256.0))
    assert not same_world_size or [*objects["loader"]] == [*range(1 + rank, 5)]
    assert random.random() == random.Random(rank).random()
    assert np.random.random() == np.random.RandomState(rank).random()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(rank))


def test_one_process():
    check(FIXTURES / "one-process")


def test_two_ranks():
    run_ranks(check, FIXTURES / "two-ranks")


def test_two_unsharded_ranks():
    run_ranks(check, FIXTURES / "two-replicas", True, False)


@pytest.mark.parametrize("name", ["two-ranks", "two-replicas"])
def test_two_ranks_in_one_process(name):
    with pytest.warns(UserWarning, match="saved by 2 ranks"):
        check(FIXTURES / name, same_world_size=False)


def test_a_run_goes_on_in_the_same_directory(tmp_path):
    directory = shutil.copytree(FIXTURES / "one-process", tmp_path / "run")
    checkpointer = pyutils.Checkpointer(directory, make_objects(), keep=1)
    checkpointer.save(checkpointer.restore() + 1)
    assert [path.name for path in saved(directory)] == [
        "save-000001-step-12",
        "save-000002-step-13",
    ]


def test_what_is_written_today_follows_the_description(tmp_path):
    run_ranks(write, tmp_path)
    [directory] = saved(tmp_path)
    manifest = json.loads((directory / "manifest.json").read_text())
    assert manifest.pop("crc32") == zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    files = {
        path.name: {"bytes": path.stat().st_size, "crc32": zlib.crc32(path.read_bytes())}
        for path in directory.iterdir()
        if path.name != "manifest.json"
    }
    assert manifest == {
        **{"format": 2, "step": 12, "metric": 0.5, "world_size": 2, "files": files, "run": 1},
        "objects": list(make_objects()),
        "retention": {"keep": 3, "keep_every": None, "best": "min"},
    }

    contents = torch.load(directory / "rank-1.pt", weights_only=True)
    assert contents.keys() == {"format", "objects", "shared", "sharded", "random", "generators"} | {
        *("ties", "buffers", "parameters", "samplers")
    }
    assert contents["shared"] == [("box",)] and contents["objects"]["box"] is None
    assert contents["sharded"] == {
        "model.weight": ("model", "weight"),
        "optim.state.0.momentum_buffer": ("optim", "state", 0, "momentum_buffer"),
        "ema.shadow.weight": ("ema", "shadow", "weight"),
    }
