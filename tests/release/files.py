"""Files that a release writes, each with a check that they still give all that they hold."""

import argparse
import contextlib
import functools
import json
import os

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import pyutils
from support.ranks import run_ranks
from tests.release.objects import LENGTHS, remaining_samples

SCORES = {1: 0.5, 2: 0.9, 3: 0.6, 4: 0.7}


@contextlib.contextmanager
def inside(folder):
    """Relative paths keep the recording machine's folders out of the files."""
    previous = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)


def make_run(frozen_base=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[1].weight
    for index, parameter in enumerate(model.parameters()):
        parameter.data = torch.linspace(-1, 1 + index, parameter.numel()).view_as(parameter)
    model[0].requires_grad_(not frozen_base)
    if pyutils.dist.is_enabled():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optim = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.125)
    return {"model": model, "optim": optim, "ema": pyutils.EMA(model, 0.5, warmup=False)}


def train(run, steps=1):
    for _ in range(steps):
        run["model"](torch.tensor([[1.0, 2.0]])).square().mean().backward()
        run["optim"].step()
        run["optim"].zero_grad()
        run["ema"].update()
    return run


def values(run, names=("model", "optim", "ema")):
    def gathered(state):
        return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}

    found = {
        "model": gathered(run["model"].state_dict()),
        "optim": {i: gathered(s) for i, s in run["optim"].state_dict()["state"].items()},
        "ema": [gathered(run["ema"].shadow), run["ema"].num_updates],
    }
    return [found[name] for name in names]


def write_checkpoints(folder, frozen_base=False):
    run = make_run(frozen_base)
    with pyutils.Checkpointer(folder, run, keep=2, best="max", frozen=not frozen_base) as saver:
        for step, score in SCORES.items():
            train(run)
            saver.save(step, metric=score)


def check_checkpoints(folder, frozen_base=False):
    for which, step in [(None, 4), (3, 3), ("best", 2)]:
        run = make_run(frozen_base)
        assert pyutils.Checkpointer(folder, run, best="max").restore(which) == step
        assert_close(values(run), values(train(make_run(frozen_base), step)))
    if not (frozen_base or pyutils.dist.is_enabled()):
        assert_close(pyutils.export_weights(folder, step="best"), run["model"].state_dict())


def check_sharded_checkpoints(folder):
    run_ranks(check_checkpoints, folder)
    weights = pyutils.export_weights(folder)
    assert_close(weights, train(make_run(), 4)["model"].state_dict())


def write_one_file(folder):
    run, rank = train(make_run(), 2), pyutils.get_rank()
    pyutils.save_checkpoint(
        run["model"], run["optim"], None, True, 7, folder / f"rank-{rank}", args={"lr": 0.125}
    )


def check_one_file(folder):
    for load_best in (False, True):
        run, path = make_run(), folder / f"rank-{pyutils.get_rank()}"
        progress = pyutils.load_checkpoint(run["model"], run["optim"], path, load_best=load_best)
        assert progress == (7, -1)
        names = ("model", "optim")
        assert_close(values(run, names), values(train(make_run(), 2), names))


def write_model_file(folder):
    run, args = train(make_run(), 2), argparse.Namespace(output_dir=".")
    scaler = pyutils.NativeScalerWithGradNormCount()
    with inside(folder):
        pyutils.save_model(args, 7, run["model"], run["model"], run["optim"], scaler, run["ema"])


def check_model_file(folder):
    run, scaler = make_run(), pyutils.NativeScalerWithGradNormCount()
    args = argparse.Namespace(output_dir=str(folder), auto_resume=True, resume="", model_ema=True)
    pyutils.auto_load_model(args, run["model"], run["model"], run["optim"], scaler, run["ema"])
    assert args.start_epoch == 8
    expected = train(make_run(), 2)
    assert_close(values(run, ("model", "optim")), values(expected, ("model", "optim")))
    assert_close(run["ema"].shadow, expected["ema"].shadow)


def average_post_hoc(run, ema, steps):
    for _ in range(steps):
        train(run)
        ema.update()
        ema.snapshot()


def write_snapshots(folder):
    run = make_run(frozen_base=True)
    ema = pyutils.PostHocEMA(run["model"], folder / "snapshots")
    average_post_hoc(run, ema, 6)
    torch.save(ema.state_dict(), folder / "state.pt")


def check_snapshots(folder):
    run = make_run(frozen_base=True)
    unbroken = pyutils.PostHocEMA(run["model"], folder / "unbroken")

    def compare(time):
        old, new = (
            pyutils.reconstruct_ema(folder / name, 0.1, time=time).weights
            for name in ("snapshots", "unbroken")
        )
        assert old.keys() == run["model"].state_dict().keys()
        assert_close(old, new)

    average_post_hoc(run, unbroken, 6)
    compare(time=3)
    resumed = pyutils.PostHocEMA(run["model"], folder / "snapshots")
    resumed.load_state_dict(torch.load(folder / "state.pt"))
    average_post_hoc(run, unbroken, 1)
    resumed.update()
    resumed.snapshot()
    compare(time=7)


def make_sampler(pack, rank=0, world_size=2):
    return pyutils.TokenBatchSampler(LENGTHS, 32, pack=pack, rank=rank, world_size=world_size)


def write_sampler_states(folder):
    records = []
    for pack in (False, True):
        samplers = [make_sampler(pack, rank) for rank in range(2)]
        for sampler in samplers:
            sampler.set_epoch(1)
            sampler.step()
            sampler.step()
        remaining = sorted(index for sampler in samplers for index in remaining_samples(sampler))
        records.append({"pack": pack, "state": samplers[0].state_dict(), "remaining": remaining})
    torch.save(records, folder / "states.pt")


def check_sampler_states(folder):
    for record in torch.load(folder / "states.pt"):
        for world_size in (1, 2, 3):
            seen = []
            for rank in range(world_size):
                sampler = make_sampler(record["pack"], rank, world_size)
                sampler.load_state_dict(record["state"])
                assert sampler.epoch == 1
                seen += remaining_samples(sampler)
            assert sorted(seen) == record["remaining"]


def write_log(folder):
    log = pyutils.JsonLog(folder / "log.jsonl")
    for step in range(1, 5):
        log(step, {"loss": step / 2})
        if step == 2:
            torch.save(log.state_dict(), folder / "state.pt")


def check_log(folder):
    log = pyutils.JsonLog(folder / "log.jsonl")
    log.load_state_dict(torch.load(folder / "state.pt"))
    log(3, {"loss": 9})
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    assert [(line["step"], line["loss"]) for line in lines] == [(1, 0.5), (2, 1), (3, 9)]


def on_two_ranks(function):
    return functools.partial(run_ranks, function)


# By name: how a release wrote the folder, and how to check a copy of it.
CASES = {
    "checkpoints": (write_checkpoints, check_checkpoints),
    "sharded_checkpoints": (on_two_ranks(write_checkpoints), check_sharded_checkpoints),
    "checkpoints_without_frozen": (
        functools.partial(write_checkpoints, frozen_base=True),
        functools.partial(check_checkpoints, frozen_base=True),
    ),
    "one_file": (write_one_file, check_one_file),
    "one_file_for_each_rank": (on_two_ranks(write_one_file), on_two_ranks(check_one_file)),
    "model_file": (write_model_file, check_model_file),
    "snapshots": (write_snapshots, check_snapshots),
    "sampler_states": (write_sampler_states, check_sampler_states),
    "log": (write_log, check_log),
}
