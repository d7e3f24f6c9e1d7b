"""Real runs of Lightning's `Trainer` on a tiny model."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from pyutils.integrations.lightning import EMACallback

DECAY = 0.7
DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
STEPS_PER_EPOCH = 2


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4))
        self.history = [weights(self)]
        self.validated = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, x):
        return (self(x) - x).square().mean()

    def validation_step(self, x):
        self.validated.append(weights(self))
        self.log("loss", self.training_step(x), sync_dist=True)

    test_step = validation_step

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.history.append(weights(self))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(DATA, batch_size=4 // self.trainer.world_size)

    def val_dataloader(self):
        return DataLoader(DATA, batch_size=16)

    test_dataloader = predict_dataloader = val_dataloader


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def average_of(history):
    average = history[0]
    for step in history[1:]:
        average = {name: average[name].lerp(step[name], 1 - DECAY) for name in average}
    return average


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def make_trainer(*callbacks, **options):
    defaults = {
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "accelerator": "cpu",
        "logger": False,
        "num_sanity_val_steps": 0,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks),
    }
    return L.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(*callbacks, ckpt_path=None, **options):
    model, callback = Model(), EMACallback(DECAY, warmup=False)
    trainer = make_trainer(*callbacks, callback, **options)
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer, model, callback


def saver(folder, **options):
    return ModelCheckpoint(folder, "{epoch}", auto_insert_metric_name=False, **options)


class Killer(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 * STEPS_PER_EPOCH + 1:
            raise ZeroDivisionError


def check_resume(folder, options=dict):
    _, unbroken, expected = fit(**options())
    with pytest.raises(ZeroDivisionError):
        fit(Killer(), saver(folder), **options())
    _, resumed, callback = fit(ckpt_path=folder / "1.ckpt", **options())
    assert_equal(resumed.state_dict(), unbroken.state_dict())
    assert_equal(callback.ema.state_dict(), expected.ema.state_dict())
    resumed.trainer.test(resumed, verbose=False)
    assert_equal(resumed.validated[-1], unbroken.validated[-1])
    return unbroken, expected
