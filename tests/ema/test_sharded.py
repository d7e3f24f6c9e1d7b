"""The steady state, the exports and the post-hoc EMA under FSDP2."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from pyutils import EMA, Checkpointer, PostHocEMA, ema_update_, reconstruct_ema
from tests.ema.test_distributed import Net, shard, whole
from tests.ema.test_ema import fill, level
from tests.ema.test_steady_state import forbid_the_slow_path
from tests.memory import extra_peak_bytes
from tests.ranks import run_ranks

BATCH = torch.ones(2, 4), torch.arange(2)


def make_net():
    torch.manual_seed(0)
    model = Net()
    model.register_buffer("count", torch.zeros(3))
    model.gate.bias.requires_grad_(False)
    return model


def levels(ema):
    return {level(average) for average in whole(ema.shadow.values())}


def stays_on_the_fast_path():
    model, teacher = (fill(shard(Net()), 0) for _ in range(2))
    model.register_buffer("count", torch.zeros(3))
    ema = EMA(model, 0.5, warmup=False, buffers="average")
    ema.update()
    with pytest.MonkeyPatch.context() as monkeypatch, torch.no_grad():
        forbid_the_slow_path(monkeypatch)
        assert extra_peak_bytes(ema.update) == 0
        # FSDP2 pads uneven shards anew when it first runs, and leaves the root gathered.
        model.load_state_dict({k: v + 8 for k, v in model.state_dict().items()}, assign=True)
        model(*BATCH)
        ema.update()
        assert levels(ema) == {4}
        ema_update_(teacher.parameters(), model.parameters(), 0.75)
        assert set(map(level, whole(teacher.parameters()))) == {2}

    mesh, values = init_device_mesh("cpu", (2,)), torch.arange(8.0).view(4, 2)
    holder = nn.ParameterDict({"w": distribute_tensor(values, mesh, [Replicate()])})
    ema = EMA(holder, 0.5, warmup=False)
    for placement in (Replicate(), Shard(1), Shard(0)):
        holder["w"] = distribute_tensor(values, mesh, [placement])
        for _ in range(2):
            ema.update()
        assert torch.equal(ema.shadow["w"].to_local(), holder["w"].to_local())
    # This rank's part has the same shape as before.
    holder["w"] = distribute_tensor(values[:2], mesh, [Replicate()])
    with pytest.raises(ValueError, match=r"\(4, 2\) and \(2, 2\)"):
        ema.update()


def test_the_fast_path_follows_a_sharded_model():
    run_ranks(stays_on_the_fast_path)


def train(model, emas, steps):
    for step in steps:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += step * parameter.requires_grad
            model.count.fill_(step)
            model(*BATCH)
        for ema in emas:
            ema.update()
        if step % 3 == 0:
            emas[-1].snapshot()


def train_sharded(directory):
    def start():
        model = shard(make_net())
        emas = EMA(model, 0.5), PostHocEMA(model, directory / "ema")
        objects = {"model": model, "ema": emas[0], "posthoc": emas[1]}
        return model, emas, Checkpointer(directory / "run", objects)

    model, emas, checkpointer = start()
    train(model, emas, range(1, 5))
    with emas[1].applied(0.1):
        checkpointer.save(4)
    train(model, emas, [50, 51])
    model, emas, checkpointer = start()
    checkpointer.restore()
    train(model, emas, range(5, 10))
    exported = emas[0].model_state_dict()
    (loaded := EMA(model)).load_average(exported)
    assert_close(whole(loaded.shadow.values()), whole(emas[0].shadow.values()))
    return copy.deepcopy(exported)


@pytest.mark.filterwarnings("ignore:.*abandoned")
def test_snapshots_and_exports_equal_those_of_one_process(tmp_path):
    exports = run_ranks(train_sharded, tmp_path)
    emas = EMA(model := make_net(), 0.5), PostHocEMA(model, tmp_path / "alone")
    train(model, emas, range(1, 10))
    assert_close(exports, [emas[0].model_state_dict()] * 2, atol=0, rtol=0)
    ours, alone = (reconstruct_ema(tmp_path / name, 0.08) for name in ("ema", "alone"))
    assert_close(ours, alone, atol=0, rtol=0)
    make_net().load_state_dict(ours.weights)
    assert len(list((tmp_path / "ema" / "abandoned-1").glob("snapshot-6-*"))) == 1
