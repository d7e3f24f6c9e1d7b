"""Train with DDP or FSDP2, on CPUs or GPUs. Kill it at any moment, and start it again.

    torchrun --nproc-per-node 2 examples/train_distributed.py --parallel fsdp

After SIGTERM, which is how Slurm ends a job, it saves that very step before it exits.
On the CPU the restarted run ends with exactly the weights of one that was never disturbed.
Needs the torchdata package, whose loader can resume in the middle of an epoch.
"""

import argparse
import signal
from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import pyutils

FEATURES, WIDTH, CLASSES = 32, 64, 5


def make_data(size: int, seed: int) -> TensorDataset:
    """Points whose class is the largest of their first few coordinates."""
    points = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, points[:, :CLASSES].argmax(dim=1))


def make_model() -> nn.Sequential:
    hidden = nn.Linear(FEATURES, WIDTH)
    return nn.Sequential(hidden, nn.GELU(), nn.Dropout(0.1), nn.Linear(WIDTH, CLASSES))


def parallelize(model: nn.Sequential, how: str, device: torch.device) -> nn.Module:
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (pyutils.dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@torch.no_grad()
def top1(model: nn.Module, data: TensorDataset, device: torch.device) -> float:
    points, labels = (tensor.to(device) for tensor in data.tensors)
    model.eval()
    (percent,) = pyutils.accuracy(model(points), labels)
    model.train()
    return percent.item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--output", default="checkpoints", help="directory for the checkpoints")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=25, help="steps between checkpoints")
    args = parser.parse_args(argv)

    gpu, rank, _ = pyutils.init_distributed_mode()
    device = torch.device(f"cuda:{gpu}" if torch.cuda.is_available() else "cpu")
    pyutils.fix_random_seeds(0)  # Every rank starts from the same weights,
    model = parallelize(make_model().to(device), args.parallel, device)
    pyutils.fix_random_seeds(1 + rank)  # and draws its own dropout masks.

    training, validation = make_data(1024, seed=0), make_data(512, seed=1)
    sampler = DistributedSampler(training)
    loader = StatefulDataLoader(training, batch_size=32, sampler=sampler)
    criterion = pyutils.LabelSmoothingCrossEntropy(0.1)
    optim = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optim, 0.998)
    ema = pyutils.EMA(model, decay=0.99)
    logger = pyutils.MetricLogger()

    objects = {"model": model, "optim": optim, "schedule": schedule, "ema": ema}
    objects |= {"loader": loader, "logger": logger}
    with pyutils.Checkpointer(
        args.output, objects, best="max", background=True, signals=[signal.SIGTERM]
    ) as checkpointer:
        step = checkpointer.restore() or 0
        print(f"Starting after step {step}")
        # The loader resumes in the epoch of the saved step, even if that step was its last.
        for epoch in range(max(step - 1, 0) // len(loader), args.epochs):
            sampler.set_epoch(epoch)
            for points, labels in loader:
                loss = criterion(model(points.to(device)), labels.to(device))
                optim.zero_grad()
                loss.backward()
                optim.step()
                schedule.step()
                ema.update()
                logger.update(loss=loss)
                step += 1
                is_last = step == args.epochs * len(loader)
                if checkpointer.due() or step % args.save_every == 0 or is_last:
                    with ema:
                        percent = top1(model, validation, device)
                    checkpointer.save(step, metric=percent)
                    print(f"step {step}  {logger}  top-1 of the average: {percent:.1f}%")
                if checkpointer.interrupted:
                    break
            if checkpointer.interrupted:
                print(f"Stopping after step {step}")
                break
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
