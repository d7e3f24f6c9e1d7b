"""Fine-tuning distilgpt2 on sentences of uneven length, in real (not padding) tokens a second.

An epoch takes minutes. So each way of batching plans the whole corpus, and is timed on those of
its batches that are nearest to its mean batch, in both real and padded tokens.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pytest
import torch
from corpus import load_sentences
from pytest_benchmark.fixture import BenchmarkFixture
from torch.utils.data import BatchSampler, RandomSampler

import pyutils
from benchmarks.harness import Contender, compare, wall_clock

transformers = pytest.importorskip("transformers")

from finetune_gpt2 import MODEL, Sample, load, tokenize  # noqa: E402
from transformers.trainer_pt_utils import LengthGroupedSampler  # noqa: E402

from pyutils.integrations.hf import fuse_loss  # noqa: E402

BATCH_SIZE = 16
SMOOTHING = 0.1
TRAINER_STEPS, TRAINER_ROUNDS = 2, 3
LOOP_ROUNDS = 5

Batch = list[Sample]


@pytest.fixture(scope="module")
def tokenizer() -> Any:
    return load(MODEL)[1]


@pytest.fixture(scope="module")
def samples(tokenizer: Any) -> list[Sample]:
    return tokenize(tokenizer, load_sentences(None))


def lengths_of(samples: list[Sample]) -> list[int]:
    return [len(sample["input_ids"]) for sample in samples]


def real_tokens(batch: Batch) -> int:
    return sum(lengths_of(batch))


def padded_tokens(batch: Batch) -> int:
    return len(batch) * max(lengths_of(batch))


def plan(samples: list[Sample], batch_sampler: Iterable[list[int]]) -> list[Batch]:
    """An epoch's batches, the most typical first."""
    batches = [[samples[index] for index in indices] for indices in batch_sampler]
    sizes = torch.tensor([[real_tokens(batch), padded_tokens(batch)] for batch in batches]).float()
    distances = (sizes / sizes.mean(0) - 1).norm(dim=1)
    return [batches[index] for index in distances.argsort(stable=True)]


def random_batches(samples: list[Sample]) -> list[Batch]:
    return plan(samples, BatchSampler(RandomSampler(samples), BATCH_SIZE, drop_last=False))


def real_share(batches: list[Batch]) -> float:
    return sum(map(real_tokens, batches)) / sum(map(padded_tokens, batches))


class TrainerRun(transformers.TrainerCallback):
    """Each call trains on the same batches, and times all but ``Trainer``'s setting up."""

    def __init__(self, folder: Path, model: Any, collate: Any, data: Batch, **options: Any) -> None:
        arguments = transformers.TrainingArguments(
            str(folder),
            max_steps=TRAINER_STEPS,
            per_device_train_batch_size=BATCH_SIZE,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
            **options,
        )
        self.trainer = transformers.Trainer(
            model, arguments, data_collator=collate, train_dataset=data, callbacks=[self]
        )
        self.trainer.remove_callback(transformers.PrinterCallback)
        self.losses: list[float] = []

    def __call__(self) -> float:
        torch.manual_seed(0)  # the same dropout for both
        self.trainer.train()
        self.losses += [entry["loss"] for entry in self.trainer.state.log_history[:-1]]
        return self.seconds

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.start


def test_trainer(
    benchmark: BenchmarkFixture, tokenizer: Any, samples: list[Sample], tmp_path: Path
) -> None:
    data = list(itertools.chain(*random_batches(samples)[:TRAINER_STEPS]))
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    stock = TrainerRun(tmp_path, load(MODEL)[0], collate, data, label_smoothing_factor=SMOOTHING)
    fuse_loss(model := load(MODEL)[0], label_smoothing=SMOOTHING)
    ours = TrainerRun(tmp_path, model, pyutils.PadCollator.for_tokenizer(tokenizer), data)

    def timer(run: Any, calls: int) -> float:
        return sum(run() for _ in range(calls))

    contenders = [
        Contender("peer", "transformers' loss and collator", stock, target=1.5),
        Contender("pyutils", "fuse_loss and for_tokenizer", ours),
    ]
    workload = f"distilgpt2 under Trainer, with smoothing, batches of {BATCH_SIZE}"
    options: dict[str, Any] = {"rounds": TRAINER_ROUNDS, "timer": timer, "memory_on": "cpu"}
    compare(benchmark, "Whole run", workload, contenders, **options)
    assert ours.losses == pytest.approx(stock.losses, rel=1e-4)
    benchmark.extra_info["units"] = (real_tokens(data), "real tokens")


class Learner:
    def __init__(self, collate: Callable[[Batch], Any], fused: bool) -> None:
        self.collate = collate
        self.model = load(MODEL)[0].train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5, fused=True)
        if fused:
            fuse_loss(self.model)

    def step(self, batch: Batch) -> float:
        loss = self.model(**self.collate(batch), use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


class Loop:
    """Each call is a step on the next batch."""

    def __init__(self, learner: Learner, batches: list[Batch]) -> None:
        self.learner = learner
        self.batches = itertools.cycle(batches[:LOOP_ROUNDS])
        self.tokens = 0

    def __call__(self) -> None:
        batch = next(self.batches)
        self.tokens += real_tokens(batch)
        self.learner.step(batch)


def test_loop(benchmark: BenchmarkFixture, tokenizer: Any, samples: list[Sample]) -> None:
    lengths = lengths_of(samples)
    padded = random_batches(samples)
    by_length = LengthGroupedSampler(BATCH_SIZE, lengths=lengths)
    grouped = plan(samples, BatchSampler(by_length, BATCH_SIZE, drop_last=False))
    # The mean batch's real tokens as the budget, so that no contender gains by fewer steps.
    budget = round(statistics.mean(map(real_tokens, padded)))
    budgeted = plan(samples, pyutils.TokenBatchSampler(lengths, budget))

    stock = Learner(transformers.DataCollatorForSeq2Seq(tokenizer), fused=False)
    fused = Learner(pyutils.PadCollator.for_tokenizer(tokenizer), fused=True)
    losses = []
    for learner in (stock, fused):
        torch.manual_seed(0)
        losses.append([learner.step(padded[0][:2]) for _ in range(2)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)

    def timer(loop: Any, calls: int) -> float:
        # Batches differ by a few tokens, so each time is scaled to the same count.
        loop.tokens = 0
        return wall_clock(loop, calls) * calls * budget / loop.tokens

    contenders = [
        Contender("peer", "random batches, stock loss", Loop(stock, padded), target=2.5),
        Contender("peer", "transformers' length grouping, stock loss", Loop(stock, grouped)),
        Contender("peer", "kernels only: random batches, fuse_loss", Loop(fused, padded)),
        Contender("peer", "less padding only: TokenBatchSampler", Loop(stock, budgeted)),
        Contender("pyutils", "TokenBatchSampler and fuse_loss", Loop(fused, budgeted)),
    ]
    workload = f"distilgpt2 in a loop, {budget} real tokens a step"
    options: dict[str, Any] = {"rounds": LOOP_ROUNDS, "timer": timer, "memory_on": "cpu"}
    compare(benchmark, "Whole run", workload, contenders, **options)
    benchmark.extra_info["units"] = (budget, "real tokens")
    plans = {"random": padded, "length grouping": grouped, "TokenBatchSampler": budgeted}
    benchmark.extra_info["real_share"] = {name: real_share(each) for name, each in plans.items()}
