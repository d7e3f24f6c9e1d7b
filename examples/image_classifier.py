"""Classify scikit-learn's handwritten digits, with mixup and an EMA of the weights.

    python examples/image_classifier.py
    torchrun --nproc-per-node 2 examples/image_classifier.py
    python examples/image_classifier.py --output widths --post-hoc widths.png

Kill it at any moment and start it again: on the CPU, the weights and the log end up as those of an
unbroken run. Needs scikit-learn and tqdm, and matplotlib for --post-hoc.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pyutils

CLASSES, TRAINING_IMAGES = 10, 1024
BATCH_SIZE, LEARNING_RATE, DECAY, MIXUP_ALPHA = 64, 0.02, 0.98, 0.4
# Post-hoc EMA tracks averages of these widths, and makes those that are plotted from them.
TRACKED_WIDTHS = (0.04, 0.10, 0.24)
WIDTHS = (0.03, 0.05, 0.07, 0.09, 0.12, 0.15, 0.18, 0.21, 0.23, 0.25, 0.27)


def load_data(device: torch.device) -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device)[:, None] / 16
    labels = torch.tensor(digits.target, device=device)
    training = TensorDataset(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    return training, TensorDataset(images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:])


def make_model() -> nn.Sequential:
    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    features = [*block(1, 16, stride=1), *block(16, 32, stride=2), *block(32, 32, stride=2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(32 * 2 * 2, CLASSES))


def mixup(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Blend each image with another of the batch, and their labels into probabilities."""
    share = torch.distributions.Beta(MIXUP_ALPHA, MIXUP_ALPHA).sample().item()
    targets = F.one_hot(labels, CLASSES).float()
    return images.lerp(images.flip(0), share), targets.lerp(targets.flip(0), share)


@torch.no_grad()
def top1(model: nn.Module, data: TensorDataset) -> float:
    images, labels = data.tensors
    (percent,) = pyutils.accuracy(model.eval()(images), labels)
    return percent.item()


def plot_widths(
    snapshots: Path, picture: Path, training: TensorDataset, test: TensorDataset, unaveraged: float
) -> None:
    """Plot the accuracy of averages that were never tracked, each made from the snapshots."""
    from matplotlib.figure import Figure

    model = make_model().to(test.tensors[0].device)
    as_saved, refreshed = [], []
    for width in WIDTHS:
        weights, _ = pyutils.reconstruct_ema(snapshots, width)
        model.load_state_dict(weights)
        as_saved.append(top1(model, test))
        # The saved statistics are those of the last weights, not of their average.
        torch.optim.swa_utils.update_bn(DataLoader(training, batch_size=256), model)
        refreshed.append(top1(model, test))
        print(f"width {width:.2f}: {as_saved[-1]:.1f}%, with new statistics {refreshed[-1]:.1f}%")

    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(WIDTHS, refreshed, "o-", label="BatchNorm statistics recomputed")
    axes.plot(WIDTHS, as_saved, "s--", label="statistics of the last snapshot")
    axes.axhline(unaveraged, color="gray", linestyle=":", label="last weights, not averaged")
    axes.set(
        xlabel="width of the average (sigma_rel)",
        ylabel=f"top-1 on {len(test)} held-out digits (%)",
    )
    axes.set_title("Averages reconstructed from one run")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=120)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).expanduser()

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=path, default="digits", help="folder for the run's files")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument(
        "--post-hoc",
        type=path,
        metavar="PICTURE",
        help="also keep post-hoc EMA snapshots, and plot accuracy against the average's width",
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    checkpoints, snapshots = args.output / "checkpoints", args.output / "snapshots"
    gpu, rank, world_size = pyutils.init_distributed_mode()
    device = torch.device(f"cuda:{gpu}" if torch.cuda.is_available() else "cpu")
    pyutils.fix_random_seeds(rank)  # DDP gives every rank the weights of rank 0.

    training, test = load_data(device)
    sampler = DistributedSampler(training)
    loader = DataLoader(training, BATCH_SIZE // world_size, sampler=sampler)
    model = make_model().to(device)
    parallel = nn.parallel.DistributedDataParallel(model)
    criterion = pyutils.LabelSmoothingCrossEntropy(0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    ema = pyutils.EMA(model, DECAY, buffers="average")
    ema.attach(optimizer)
    logger = pyutils.MetricLogger(sinks=[pyutils.JsonLog(args.output / "log.jsonl")])
    objects = {"model": model, "optimizer": optimizer, "ema": ema, "logger": logger}
    if args.post_hoc:
        objects["post_hoc"] = post_hoc = pyutils.PostHocEMA(
            model, snapshots, sigma_rels=TRACKED_WIDTHS
        )
        post_hoc.attach(optimizer)

    with pyutils.Checkpointer(checkpoints, objects) as checkpointer:
        done = checkpointer.restore() or 0
        for epoch in range(done + 1, args.epochs + 1):
            sampler.set_epoch(epoch)
            logger.reset()
            model.train()
            for batch in logger.log_every(loader, 4, f"Epoch {epoch}", progress_bar=True):
                images, targets = mixup(*batch)
                loss = criterion(parallel(images), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                logger.update(loss=loss)
            logger.synchronize_between_processes()
            logger.update(top1=top1(model, test))
            with ema:
                logger.update(ema_top1=top1(model, test))
            logger.write(epoch, "global_avg")
            if args.post_hoc:
                post_hoc.snapshot()
            checkpointer.save(epoch)
    torch.distributed.destroy_process_group()

    if rank == 0:
        exported = args.output / "average.pt"
        pyutils.export_weights(checkpoints, exported, ema="ema")
        fresh = make_model().to(device)
        fresh.load_state_dict(torch.load(exported))
        print(f"The trained weights score {logger.top1.value:.2f}%")
        print(f"The average scores {logger.ema_top1.value:.2f}%")
        print(f"A fresh model with {exported} scores {top1(fresh, test):.2f}%")
        if args.post_hoc:
            plot_widths(snapshots, args.post_hoc, training, test, logger.top1.value)


if __name__ == "__main__":
    main()
