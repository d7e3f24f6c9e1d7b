"""What each averaging callback adds to a step under Lightning."""

from typing import Any

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch.optim.swa_utils import get_ema_multi_avg_fn

from benchmarks.harness import Contender, compare
from benchmarks.models import build_model, resnet50

L = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging  # noqa: E402

from pyutils.integrations.lightning import EMACallback  # noqa: E402

DECAY = 0.99


class Steps:
    """Stands in for the trainer after a real ``fit``, so that only the callback is timed."""

    def __init__(self, callback: Any) -> None:
        self.callback, self.module = callback, Module()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(
            accelerator="cpu",
            callbacks=[callback],
            enable_checkpointing=False,
            max_epochs=1,
            **quiet,
        )
        trainer.fit(self.module, torch.utils.data.DataLoader(range(3)))
        self.global_step = trainer.global_step
        self.scaler = trainer.scaler

    def __call__(self) -> None:
        self.callback.on_train_batch_start(self, self.module, None, 0)
        self.global_step += 1
        self.callback.on_train_batch_end(self, self.module, None, None, 0)


class Module(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = build_model(resnet50())

    def training_step(self, batch: Any) -> torch.Tensor:
        return sum(parameter.square().sum() for parameter in self.parameters())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_update(benchmark: BenchmarkFixture) -> None:
    default = Steps(EMAWeightAveraging(decay=DECAY))
    foreach = Steps(WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(DECAY)))
    ours = Steps(EMACallback(DECAY, warmup=False, start_step=1))
    for theirs in (default, foreach):  # they leave the average in the module
        torch.testing.assert_close(ours.callback.ema.shadow, dict(theirs.module.state_dict()))
    contenders = [
        Contender("peer", "Lightning's EMAWeightAveraging", default),
        Contender("peer", "Lightning's WeightAveraging with torch's foreach EMA", foreach),
        Contender("pyutils", "EMACallback", ours),
    ]
    compare(benchmark, "EMA", "Lightning callback, ResNet-50", contenders)
