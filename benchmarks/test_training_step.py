"""A whole step of the demo: data, forward, loss, backward, optimizer and EMA."""

from functools import partial

import language_model as demo
import pytest
import torch
import torch.nn.functional as F
from corpus import load_sentences
from pytest_benchmark.fixture import BenchmarkFixture
from torch.optim.swa_utils import get_ema_multi_avg_fn

from benchmarks.harness import Contender, Job, compare, wall_clock

STEPS_PER_TURN = 10


def use_torchs_best(trainer: demo.Trainer) -> demo.Trainer:
    def collate(samples: list[demo.Sample]) -> demo.Sample:
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        return {
            key: pad([sample[key] for sample in samples], padding_value=demo.PADDING.get(key, 0))
            for key in samples[0]
        }

    def criterion(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(
            logits.flatten(0, 1), target.flatten(), label_smoothing=demo.SMOOTHING
        )

    trainer.collate, trainer.criterion = collate, criterion
    average = get_ema_multi_avg_fn(demo.DECAY)
    trainer.ema.update = partial(average, trainer.ema.averages, trainer.ema.weights, None)
    return trainer


def test_language_model(benchmark: BenchmarkFixture) -> None:
    make = partial(demo.Trainer, *demo.encode(load_sentences(None)), "cpu", by_tokens=False)
    plain, peer, ours = make(fast=False), use_torchs_best(make(fast=False)), make(fast=True)
    losses = []
    for trainer in (plain, peer, ours):
        torch.manual_seed(0)
        losses.append([trainer.step() for _ in range(3)])
    assert losses[1:] == [pytest.approx(losses[0], rel=1e-5)] * 2

    def timer(step: Job, calls: int) -> float:
        # Batches differ in length, so every contender must take the same steps.
        return wall_clock(step, STEPS_PER_TURN) / STEPS_PER_TURN * calls

    contenders = [
        Contender("plain", "plain versions", plain.step),
        Contender("peer", "torch's functions", peer.step),
        Contender("pyutils", "pyutils", ours.step),
    ]
    workload = "the demo's language model"
    compare(benchmark, "Training step", workload, contenders, timer=timer, memory_on="cpu")
