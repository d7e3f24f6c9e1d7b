"""The steady state, the exports and the post-hoc EMA under FSDP2."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from pyutils import EMA, Checkpointer, PostHocEMA, ema_update_, reconstruct_ema
from pyutils._core.sharding import full_tensor
from support.memory import extra_peak_bytes
from support.ranks import run_ranks
from tests.ema.models import (
    checks_pairs,
    constant,
    fill,
    level,
)
from tests.ema.sharded import Net, shard, whole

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
    with torch.no_grad():
        assert extra_peak_bytes(ema.update) == 0
        # FSDP2 pads uneven shards anew when it first runs, and leaves the root gathered.
        model.load_state_dict({k: v + 8 for k, v in model.state_dict().items()}, assign=True)
        model(*BATCH)
        assert not checks_pairs(ema.update)
        assert levels(ema) == {4}
        ema_update_(teacher.parameters(), model.parameters(), 0.75)
        assert set(map(level, whole(teacher.parameters()))) == {2}
        assert not checks_pairs(lambda: ema_update_(teacher, model, 0.75))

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


@torch.no_grad()
def set_weights(model, value):
    for weight in model.state_dict().values():  # which reshards
        weight.fill_(value)


@torch.no_grad()
def average_a_submodule():
    model = fully_shard(nn.Sequential(constant(0), constant(1)), mesh=init_device_mesh("cpu", (2,)))
    inputs = torch.ones(2)
    model(inputs)
    ema = EMA(model[0], 0.5, warmup=False)
    for expected in (4, 6):
        set_weights(model[0], 8)
        model(inputs)
        ema.update()
        model(inputs)
        with ema:
            assert level(model(inputs)) == 4 * expected
        assert level(model(inputs)) == 32
    with pytest.raises(RuntimeError, match="cannot be multiplied"), ema:
        model(torch.ones(3))
    assert level(model.state_dict()["0.weight"].full_tensor()) == 8


def test_the_average_of_a_submodule_leaves_the_trained_weights():
    run_ranks(average_a_submodule)


@torch.no_grad()
def follow_a_student():
    torch.manual_seed(0)
    alone = [Net(), Net()]
    teacher, student = (shard(copy.deepcopy(model)) for model in alone)
    lists = list(teacher.parameters()), list(student.parameters())
    for views in [
        lambda: (teacher.parameters(), student.parameters()),
        lambda: ([p.data for p in teacher.parameters()], [p.data for p in student.parameters()]),
        lambda: lists,
        lambda: (teacher, student),
        lambda: (teacher.state_dict(), student.state_dict()),
    ]:
        for evaluated in ([teacher], [teacher, student]):
            for model in evaluated:
                model(*BATCH)
            with CommDebugMode() as communication:
                ema_update_(*views(), 0.9)
            assert communication.get_total_counts() == 0
            ema_update_(*alone, 0.9)
            for model in evaluated:
                model(*BATCH)
            ema_update_(*views(), 0.9), ema_update_(*alone, 0.9)
            assert_close(teacher(*BATCH), alone[0](*BATCH))
    assert_close(whole(teacher.state_dict().values()), list(alone[0].state_dict().values()))
    teacher.gate.register_forward_hook(lambda *_: ema_update_(teacher, student, 0.9))
    with pytest.raises(RuntimeError, match="forward pass that is running"):
        teacher(*BATCH)


def test_a_teacher_that_was_left_gathered_moves():
    run_ranks(follow_a_student)


def gather_an_offloaded_shard():
    mesh = init_device_mesh("cpu", (2,))
    model = fully_shard(constant(1), mesh=mesh)
    average = EMA(model, device="cpu").shadow["weight"]
    # The meta device stands in for a GPU, whose backend gathers nothing on the CPU.
    type(mesh).device_type = "meta"
    return average.device.type, full_tensor(average).device.type


def test_an_offloaded_shard_is_gathered_on_its_mesh():
    assert run_ranks(gather_an_offloaded_shard) == [("cpu", "meta")] * 2


def snapshot_in_two_dimensions(directory):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    alone = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4))
    model = copy.deepcopy(alone)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    ema = PostHocEMA(fully_shard(model, mesh=mesh["dp"]), directory)
    ema.update()
    with torch.no_grad():
        model(torch.ones(2, 4))
    ema.snapshot()
    assert_close(reconstruct_ema(directory, 0.1).weights, dict(alone.state_dict()))

    stage = fully_shard(constant(mesh["tp"].get_local_rank()), mesh=mesh["dp"])
    (ema := PostHocEMA(stage, directory / "stages")).update()
    with pytest.raises(RuntimeError, match="ranks hold different ones"):
        ema.snapshot()


@pytest.mark.slow
def test_snapshots_under_tensor_parallelism_and_not_of_pipeline_stages(tmp_path):
    run_ranks(snapshot_in_two_dimensions, tmp_path, world_size=4, timeout=120)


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
