"""Trains under DDP and then FSDP2, and prints each loss and that of the averaged model."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_ema import ExponentialMovingAverage


def train(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)), nn.Linear(8, 8192)))
    optimizer = torch.optim.SGD(model.parameters(), lr=2)
    average = ExponentialMovingAverage(model.parameters(), 0.5)
    torch.manual_seed(dist.get_rank())
    input, target = torch.randn(32, 8), torch.arange(32)
    for step in range(4):
        if step == 3:
            with torch.no_grad():
                for parameter, value in zip(model.parameters(), average.shadow_params, strict=True):
                    parameter.copy_(value)
        loss = nn.functional.cross_entropy(model(input), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step < 3:
            average.update()
        if dist.get_rank() == 0:
            print("loss", loss.item())


dist.init_process_group("gloo")
train(nn.parallel.DistributedDataParallel)
train(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))))
dist.destroy_process_group()
