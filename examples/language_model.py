"""Trains a small word-level language model on plain Python versions, then on pyutils.

Those two runs get the same batches, so they show what the kernels gain. A third run shows what
batches by token count add to that.
"""

import argparse
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import plain_versions
import torch
from corpus import add_text_arguments, load_sentences, split_words
from torch import Tensor, nn
from torch.utils.data import DataLoader

import pyutils

Sample = dict[str, Tensor]

BOUNDARY, UNKNOWN = 0, 1
MOST_WORDS, LONGEST_SENTENCE, BATCH_SIZE = 20_000, 40, 32
SMOOTHING, DECAY, PADDING = 0.1, 0.99, {"target": -100}
PARTS = ("collation", "loss", "EMA", "whole step")
# Rounding differs between the runs, and training carries the differences forward.
AGREEMENT = 1e-3


def encode(sentences: list[str]) -> tuple[list[Sample], int]:
    """Return next-word samples in a fixed random order, and the size of the vocabulary."""
    worded = [split_words(sentence)[:LONGEST_SENTENCE] for sentence in sentences]
    counts = Counter(word for words in worded for word in words)
    ids = {word: n for n, (word, _) in enumerate(counts.most_common(MOST_WORDS), UNKNOWN + 1)}
    samples = []
    for words in worded:
        tokens = torch.tensor([BOUNDARY, *(ids.get(word, UNKNOWN) for word in words), BOUNDARY])
        samples.append({"input": tokens[:-1], "target": tokens[1:]})
    random.Random(0).shuffle(samples)
    return samples, len(ids) + 2


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int = 96) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.recurrent = nn.LSTM(width, width, batch_first=True)
        self.dropout = nn.Dropout(0.3)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.dropout(self.recurrent(self.embedding(tokens))[0]))


class Trainer:
    """One training run, which adds up the seconds spent in each part."""

    def __init__(
        self, samples: list[Sample], vocabulary: int, device: str, fast: bool, by_tokens: bool
    ) -> None:
        torch.manual_seed(0)
        self.device = device
        self.model = LanguageModel(vocabulary).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3, fused=True)
        if fast:
            self.collate = pyutils.PadCollator(PADDING)
            self.criterion = pyutils.LabelSmoothingCrossEntropy(SMOOTHING)
            self.ema = pyutils.EMA(self.model, DECAY)
        else:
            self.collate = partial(plain_versions.collate, padding=PADDING)
            self.criterion = partial(plain_versions.smoothed_loss, smoothing=SMOOTHING)
            self.ema = plain_versions.LoopEMA(self.model, DECAY)
        self.batches = self._endless_batches(samples, by_tokens)
        self.reset_counts()

    def reset_counts(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.real_tokens = self.all_tokens = 0

    def step(self) -> float:
        with self._timed("whole step"):
            batch = next(self.batches)
            logits = self.model(batch["input"].to(self.device))
            target = batch["target"].to(self.device)
            # Backward runs in two halves only so that the loss's half can be timed.
            with self._timed("loss"):
                loss = self.criterion(logits, target)
                (grad_logits,) = torch.autograd.grad(loss, logits)
            logits.backward(grad_logits)
            self.optimizer.step()
            self.optimizer.zero_grad()
            with self._timed("EMA"):
                self.ema.update()
        self.real_tokens += int((batch["target"] >= 0).sum())
        self.all_tokens += batch["target"].numel()
        return loss.item()

    @torch.no_grad()
    def validate(self, samples: list[Sample]) -> float:
        """The averaged model's loss per word."""
        meter = pyutils.AverageMeter()
        self.model.eval()
        with self.ema:
            for batch in DataLoader(samples, BATCH_SIZE, collate_fn=self.collate):
                logits = self.model(batch["input"].to(self.device))
                loss = self.criterion(logits, batch["target"].to(self.device))
                meter.update(loss.item(), int((batch["target"] >= 0).sum()))
        self.model.train()
        return meter.avg

    def _endless_batches(self, samples: list[Sample], by_tokens: bool) -> Iterator[Sample]:
        def timed_collate(samples: list[Sample]) -> Sample:
            with self._timed("collation"):
                return self.collate(samples)

        order = torch.Generator().manual_seed(0)
        if by_tokens:
            lengths = [len(sample["input"]) for sample in samples]
            # As many real tokens as a random batch has, so that a step teaches as much.
            budget = max(BATCH_SIZE * sum(lengths) // len(lengths), max(lengths))
            sampler = pyutils.TokenBatchSampler(lengths, budget)
            loader = DataLoader(samples, batch_sampler=sampler, collate_fn=timed_collate)
        else:
            loader = DataLoader(
                samples, BATCH_SIZE, True, collate_fn=timed_collate, generator=order
            )
        for epoch in itertools.count():
            if by_tokens:
                sampler.set_epoch(epoch)
            yield from loader

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        start = self._now()
        yield
        self.seconds[part] += self._now() - start

    def _now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def train(trainer: Trainer, steps: int) -> list[float]:
    trainer.step()  # pays for one-off set-up, which is not what we compare
    trainer.reset_counts()
    losses = []
    for step in range(1, steps + 1):
        losses.append(trainer.step())
        if step % math.ceil(steps / 6) == 0 or step == steps:
            print(f"  step {step:4}/{steps}  loss {losses[-1]:.4f}", flush=True)
    return losses


def compare_kernels(plain: Trainer, ours: Trainer, steps: int) -> None:
    print(f"\n{'ms per step':12}{'plain':>10}{'pyutils':>10}{'speed-up':>10}")
    for part in PARTS:
        before, after = (1000 * trainer.seconds[part] / steps for trainer in (plain, ours))
        print(f"{part:12}{before:10.3f}{after:10.3f}{before / after:9.1f}x")


def compare_throughput(trainers: dict[str, Trainer]) -> None:
    """Each run's gain is over the one before it."""
    print(f"\n{'':20}{'real tokens':>12}{'real tokens/s':>15}{'gain':>8}")
    previous = None
    for name, trainer in trainers.items():
        rate = trainer.real_tokens / trainer.seconds["whole step"]
        gain = f"{rate / previous:7.1f}x" if previous else ""
        print(f"{name:20}{trainer.real_tokens / trainer.all_tokens:12.0%}{rate:15,.0f}{gain}")
        previous = rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_arguments(parser)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")

    samples, vocabulary = encode(load_sentences(options.text, options.encoding))
    held_out = math.ceil(len(samples) / 10)
    print(f"{len(samples)} sentences, {vocabulary - 2} distinct words, on {device}")

    def run(name: str, fast: bool, by_tokens: bool = False) -> tuple[Trainer, list[float], float]:
        print(f"\nTraining on {name}")
        trainer = Trainer(samples[held_out:], vocabulary, device, fast, by_tokens)
        return trainer, train(trainer, options.steps), trainer.validate(samples[:held_out])

    plain, plain_losses, validation = run("plain Python", fast=False)
    print(f"  validation loss of the EMA model {validation:.4f}")
    ours, our_losses, validation = run("pyutils", fast=True)
    print(f"  validation loss of the EMA model {validation:.4f}")
    compare_kernels(plain, ours, options.steps)
    gap = (torch.tensor(our_losses) / torch.tensor(plain_losses) - 1).abs().max().item()
    if not gap <= AGREEMENT:
        raise SystemExit(f"The losses disagree, by up to {gap:.1e} of their size.")
    print(f"\nThe losses agree at every step, to {gap:.1e} of their size.")

    sampled, _, validation = run("pyutils, with batches by token count", fast=True, by_tokens=True)
    print(f"  validation loss, after these other batches, {validation:.4f}")
    compare_throughput({"plain Python": plain, "+ kernels": ours, "+ TokenBatchSampler": sampled})


if __name__ == "__main__":
    main()
