"""The image example's training, with our loss and EMA and with timm's."""

from collections.abc import Callable

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import nn

import pyutils
from benchmarks.harness import Contender, compare


class Run:
    """Epochs of the example's steps: mixup, forward, loss, backward, AdamW and the average."""

    def __init__(self, criterion: nn.Module) -> None:
        self.example = example = pytest.importorskip("image_classifier")
        training, _ = example.load_data(torch.device("cpu"))
        self.batches = list(torch.utils.data.DataLoader(training, example.BATCH_SIZE))
        torch.manual_seed(0)
        self.model, self.criterion = example.make_model(), criterion
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=example.LEARNING_RATE)
        self.update_average: Callable[[], object] = lambda: None

    def step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, targets = self.example.mixup(*batch)
        loss = self.criterion(self.model(images), targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.update_average()
        return loss.detach()

    def epoch(self) -> None:
        for batch in self.batches:
            self.step(batch)


def test_image_classifier(benchmark: BenchmarkFixture) -> None:
    timm_loss, timm_utils = pytest.importorskip("timm.loss"), pytest.importorskip("timm.utils")
    # timm's loss has no smoothing of its own, so neither run smooths.
    peer, ours = Run(timm_loss.SoftTargetCrossEntropy()), Run(pyutils.CrossEntropyLoss())
    decay, images = ours.example.DECAY, ours.example.TRAINING_IMAGES
    their_ema = timm_utils.ModelEmaV3(peer.model, decay)
    our_ema = pyutils.EMA(ours.model, decay, warmup=False, buffers="average")
    peer.update_average, ours.update_average = lambda: their_ema.update(peer.model), our_ema.update

    losses = []
    for run in (peer, ours):
        torch.manual_seed(0)
        losses.append(torch.stack([run.step(batch) for batch in run.batches[:3]]))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    averages = our_ema.model_state_dict(), their_ema.module.state_dict()
    torch.testing.assert_close(averages[0], dict(averages[1]), rtol=0, atol=1e-4)

    contenders = [
        Contender("peer", "timm's SoftTargetCrossEntropy and ModelEmaV3", peer.epoch),
        Contender("pyutils", "pyutils", ours.epoch),
    ]
    compare(benchmark, "Whole run", f"the image example, an epoch of {images} digits", contenders)
    benchmark.extra_info["units"] = (images, "images")
