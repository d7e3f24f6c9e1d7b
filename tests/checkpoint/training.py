"""A small training run that draws on every source of state."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DistributedSampler, TensorDataset

import pyutils
from pyutils._core.nested import map_nested
from pyutils.checkpoint._tensors import snapshot

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")

STEPS_PER_EPOCH = 4


def make_model(parallel):
    # No width divides by two or three, and the one-row layer leaves some ranks an empty shard.
    layers = [nn.Linear(8, 35), nn.Dropout(0.3), nn.Linear(35, 1), nn.Linear(1, 5)]
    if parallel == "ddp":
        return nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    model = nn.Sequential(*layers)
    if parallel == "fsdp":
        mesh = init_device_mesh("cpu", (pyutils.dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def make_loader(shuffling, workers):
    ranks, rank = pyutils.dist.get_world_size(), pyutils.dist.get_rank()
    size = 3 * STEPS_PER_EPOCH * (ranks if "sampler" in shuffling else 1)
    points = torch.randn(size, 8, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(points, points[:, :5].argmax(1))
    options = {
        "shuffle": {"shuffle": True},
        "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(rank)},
        "sampler": {"sampler": DistributedSampler(data, ranks, rank)},
        "stateful sampler": {"sampler": samplers.StatefulDistributedSampler(data, ranks, rank)},
    }[shuffling]
    context = "fork" if workers else None
    return StatefulDataLoader(
        data, batch_size=3, num_workers=workers, multiprocessing_context=context, **options
    )


class Training:
    def __init__(
        self,
        directory,
        seed,
        parallel=None,
        shuffling="shuffle",
        workers=0,
        with_loader=True,
        **checkpointing,
    ):
        pyutils.fix_random_seeds(seed)
        self.model = make_model(parallel)
        pyutils.fix_random_seeds(seed + 100 + pyutils.dist.get_rank())
        self.loader = make_loader(shuffling, workers)
        self.optim = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optim, 0.1, total_steps=30)
        self.ema = pyutils.EMA(self.model, 0.9)
        self.logger, self.meter = pyutils.MetricLogger(), pyutils.AverageMeter()
        names = ("model", "loader", "optim", "schedule", "ema", "logger", "meter")
        objects = {name: getattr(self, name) for name in names}
        objects["loader"] = self.loader if with_loader else None
        self.checkpointer = pyutils.Checkpointer(directory, objects, keep=None, **checkpointing)
        self.step = self.epoch = 0

    def restore(self, which=None, between_epochs=False):
        self.step = self.checkpointer.restore(which)
        self.epoch = (self.step if between_epochs else self.step - 1) // STEPS_PER_EPOCH
        return self

    def train(self, until, save_at=(), between_epochs=False):
        while self.step < until:
            if hasattr(self.loader.sampler, "set_epoch"):
                self.loader.sampler.set_epoch(self.epoch)
            for points, labels in self.loader:
                self.take_step(points, labels)
                if self.step in save_at and not between_epochs:
                    self.checkpointer.save(self.step)
                if self.step == until:
                    break
            if self.step in save_at and between_epochs:
                self.checkpointer.save(self.step)
            self.epoch += 1
        self.checkpointer.wait()
        return self

    def take_step(self, points, labels):
        logits = self.model(points * random.random() + np.random.normal())
        loss = pyutils.cross_entropy(logits, labels, label_smoothing=0.1)
        self.optim.zero_grad()
        loss.backward()
        self.optim.step()
        self.schedule.step()
        self.ema.update()
        self.logger.update(loss=loss)
        self.meter.update(loss.item())
        self.step += 1

    def weights(self):
        """Return what all ranks share, whole, under names that no wrapper changes."""
        state = {
            "model": list(self.model.state_dict().values()),
            "optim": self.optim.state_dict()["state"],
            "ema": [self.ema.num_updates, *self.ema.shadow.values()],
            "lr": self.schedule.get_last_lr(),
        }
        return snapshot(map_nested(whole, state))

    def everything(self):
        meters = [self.logger.loss.global_avg, self.logger.loss.median, self.meter.avg]
        return self.weights() | {"meters": meters, "draw": torch.rand(1)}


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
