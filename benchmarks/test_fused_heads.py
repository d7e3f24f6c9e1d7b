"""A training step (forward, backward and AdamW) of each kind of model, stock and fused."""

import copy
from typing import Any

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import pyutils
from benchmarks.harness import Contender, compare

transformers = pytest.importorskip("transformers")

Batch = dict[str, Tensor]


class Step:
    def __init__(self, model: Any, batch: Batch) -> None:
        self.model, self.batch = model.train(), batch
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def __call__(self) -> float:
        torch.manual_seed(0)  # the same dropout for both
        loss = self.model(**self.batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def compare_steps(
    benchmark: BenchmarkFixture, workload: str, model: Any, batch: Batch, rounds: int = 5
) -> None:
    stock, fused = Step(copy.deepcopy(model), batch), Step(model, batch)
    handle = pyutils.fuse_loss(model)
    assert fused() == pytest.approx(stock(), rel=1e-4)
    with pytest.raises(RuntimeError, match="the head has changed"):  # so the step was fused
        handle.token_stats()
    contenders = [
        Contender("peer", "the stock model", stock),
        Contender("pyutils", "fuse_loss", fused),
    ]
    compare(benchmark, "Fused head", workload, contenders, rounds=rounds, memory_on="cpu")


def ids(rows: int, length: int) -> Tensor:
    return torch.randint(1000, 30000, (rows, length))


def uneven_labels(rows: int, length: int) -> Tensor:
    """The rows' lengths are spread evenly from half of ``length`` to all of it."""
    lengths = torch.linspace(length / 2, length, rows).unsqueeze(1)
    return ids(rows, length).masked_fill(torch.arange(length) >= lengths, -100)


def test_masked(benchmark: BenchmarkFixture) -> None:
    model = transformers.AutoModelForMaskedLM.from_pretrained("distilbert/distilbert-base-uncased")
    text, hidden, mask_id = ids(4, 128), torch.rand(4, 128) < 0.15, 103
    batch = {"input_ids": text.masked_fill(hidden, mask_id), "labels": text.where(hidden, -100)}
    compare_steps(benchmark, "DistilBERT, 4 x 128, 15% masked", model, batch)


def test_sequence_to_sequence(benchmark: BenchmarkFixture) -> None:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    batch = {"input_ids": ids(8, 64), "labels": uneven_labels(8, 64)}
    compare_steps(benchmark, "t5-small, 8 x 64 to 8 x 64", model, batch)


def test_speech(benchmark: BenchmarkFixture) -> None:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    batch = {"input_features": torch.randn(2, 80, 3000), "labels": uneven_labels(2, 128)}
    compare_steps(benchmark, "whisper-tiny, 2 clips of 30 s to 2 x 128", model, batch)


def test_a_head_too_small_to_gain(benchmark: BenchmarkFixture) -> None:
    sizes = {"n_layer": 4, "n_embd": 128, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=65, **sizes))
    text = torch.randint(65, (12, 64))
    workload = "a GPT over 65 characters, 4 layers of width 128, 12 x 64"
    compare_steps(benchmark, workload, model, {"input_ids": text, "labels": text}, rounds=25)
