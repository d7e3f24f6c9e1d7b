import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor
from torch.nn.utils import rnn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, default_collate

from benchmarks.harness import Contender, compare
from pyutils import (
    PackCollator,
    PadCollator,
    TokenBatchSampler,
    TokenLoader,
    collate_fn,
    pad_sequence,
)

SUBJECT = "Collation"
FIELDS = ("input_ids", "attention_mask", "token_type_ids", "labels")


def plain_collate(batch: Sequence[Any]) -> Any:
    first = batch[0]
    if isinstance(first, Mapping):
        return {key: plain_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, list):
        return plain_collate([torch.tensor(sample) for sample in batch])
    longest = max(sample.shape[0] for sample in batch)
    out = first.new_zeros(len(batch), longest, *first.shape[1:])
    for index, sample in enumerate(batch):
        out[index, : sample.shape[0]] = sample
    return out


def torch_collate(batch: Sequence[Any]) -> Any:
    first = batch[0]
    if isinstance(first, Mapping):
        return {key: torch_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, list):
        batch = [torch.tensor(sample) for sample in batch]
    return rnn.pad_sequence(batch, batch_first=True)


def random_lengths(count: int, shortest: int, longest: int) -> list[int]:
    return torch.randint(shortest, longest + 1, (count,)).tolist()


def tokens(length: int) -> Tensor:
    return torch.randint(50_000, (length,))


def token_dicts(count: int, shortest: int, longest: int) -> list[dict[str, Tensor]]:
    lengths = random_lengths(count, shortest, longest)
    return [{field: tokens(length) for field in FIELDS} for length in lengths]


def contenders_for(
    batch: Sequence[Any], name: str, ours: Callable[[], Any], target: float
) -> list[Contender]:
    expected = plain_collate(batch)
    for result in (ours(), torch_collate(batch)):
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
    outputs = list(expected.values()) if isinstance(expected, dict) else [expected]
    return [
        Contender("plain", "zeros and row copies", lambda: plain_collate(batch)),
        Contender("peer", "torch's pad_sequence", lambda: torch_collate(batch), target),
        Contender("pyutils", name, ours),
        Contender("floor", "clone", lambda: [output.clone() for output in outputs]),
    ]


@pytest.mark.parametrize("call", ["collate_fn", "pad_sequence"])
@pytest.mark.parametrize(("count", "shortest", "longest"), [(32, 8, 128), (256, 16, 512)])
def test_token_rows(
    benchmark: BenchmarkFixture, count: int, shortest: int, longest: int, call: str
) -> None:
    batch = [tokens(length) for length in random_lengths(count, shortest, longest)]
    ours = {
        "collate_fn": lambda: collate_fn(batch),
        "pad_sequence": lambda: pad_sequence(batch, batch_first=True),
    }
    workload = f"{count} int64 rows of {shortest} to {longest}, {call}"
    compare(benchmark, SUBJECT, workload, contenders_for(batch, call, ours[call], 10))


@pytest.mark.parametrize(("shortest", "longest"), [(8, 128), (16, 512)])
def test_token_dicts(benchmark: BenchmarkFixture, shortest: int, longest: int) -> None:
    batch = token_dicts(64, shortest, longest)
    contenders = contenders_for(batch, "collate_fn", lambda: collate_fn(batch), 10)
    compare(benchmark, SUBJECT, f"64 dicts of 4 rows of {shortest} to {longest}", contenders)


def test_mixed_dtypes(benchmark: BenchmarkFixture) -> None:
    rows = [tokens(length) for length in random_lengths(64, 16, 512)]
    batch = [row.int() if index % 2 else row for index, row in enumerate(rows)]
    contenders = contenders_for(batch, "pad_sequence", lambda: pad_sequence(batch, True), 1)
    compare(benchmark, SUBJECT, "64 int64 and int32 rows of 16 to 512", contenders)


def test_python_lists(benchmark: BenchmarkFixture) -> None:
    batch = [tokens(length).tolist() for length in random_lengths(64, 16, 512)]
    collator = PadCollator()
    contenders = contenders_for(batch, "PadCollator", lambda: collator(batch), 15)
    compare(benchmark, SUBJECT, "64 Python int lists of 16 to 512", contenders)


def make_tokenizer() -> Any:
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    vocabulary = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>")


def test_tokenizer_output(benchmark: BenchmarkFixture) -> None:
    batch = [
        {"input_ids": tokens(n).tolist(), "attention_mask": [1] * n, "labels": tokens(m).tolist()}
        for n, m in zip(random_lengths(64, 16, 512), random_lengths(64, 8, 128), strict=True)
    ]
    values = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    collator = PadCollator(values)

    def by_field() -> dict[str, Tensor]:
        return {
            key: rnn.pad_sequence([torch.tensor(sample[key]) for sample in batch], True, value)
            for key, value in values.items()
        }

    contenders = [
        Contender("peer", "torch's pad_sequence", by_field),
        Contender("pyutils", "PadCollator", lambda: collator(batch)),
    ]
    if importlib.util.find_spec("transformers"):
        from transformers import DataCollatorForSeq2Seq

        peer = DataCollatorForSeq2Seq(make_tokenizer())
        contenders.append(Contender("peer", "DataCollatorForSeq2Seq", lambda: peer(batch)))
    expected = by_field()
    for contender in contenders:
        torch.testing.assert_close(dict(contender.run()), expected, rtol=0, atol=0)
    contenders.append(Contender("floor", "clone", lambda: [t.clone() for t in expected.values()]))
    compare(benchmark, SUBJECT, "64 dicts of 3 Python int lists, labels padded", contenders)


def test_for_tokenizer(benchmark: BenchmarkFixture) -> None:
    tokenizer = make_tokenizer()
    from transformers import DataCollatorForSeq2Seq

    rows = [tokens(length).tolist() for length in random_lengths(64, 16, 512)]
    batch = [{"input_ids": row, "labels": row} for row in rows]
    ours, peer = PadCollator.for_tokenizer(tokenizer), DataCollatorForSeq2Seq(tokenizer)
    torch.testing.assert_close(ours(batch), dict(peer(batch)), rtol=0, atol=0)
    contenders = [
        Contender("peer", "DataCollatorForSeq2Seq", lambda: peer(batch)),
        Contender("pyutils", "PadCollator.for_tokenizer", lambda: ours(batch)),
    ]
    compare(benchmark, SUBJECT, "64 dicts of ids and labels, mask added", contenders)


def test_packing(benchmark: BenchmarkFixture) -> None:
    transformers = pytest.importorskip("transformers")
    batch = [{"input_ids": tokens(length).tolist()} for length in random_lengths(64, 16, 512)]
    ours = PackCollator()
    peer = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    expected = peer(batch)
    torch.testing.assert_close(ours(batch), expected | {"use_cache": False}, rtol=0, atol=0)
    outputs = [value for value in expected.values() if isinstance(value, Tensor)]
    contenders = [
        Contender("peer", "DataCollatorWithFlattening", lambda: peer(batch), 30),
        Contender("pyutils", "PackCollator", lambda: ours(batch)),
        Contender("floor", "clone", lambda: [output.clone() for output in outputs]),
    ]
    compare(benchmark, SUBJECT, "Packing 64 Python int lists of 16 to 512", contenders)


def test_token_files(benchmark: BenchmarkFixture) -> None:
    batch = [tokens(length).numpy().astype(np.uint16) for length in random_lengths(64, 16, 512)]
    collator = PadCollator(-100, dtype=torch.int64)

    def peer() -> Tensor:
        rows = [torch.from_numpy(row.astype(np.int64)) for row in batch]
        return rnn.pad_sequence(rows, True, -100)

    expected = peer()
    torch.testing.assert_close(collator(batch), expected, rtol=0, atol=0)
    contenders = [
        Contender("peer", "astype and torch's pad_sequence", peer),
        Contender("pyutils", "PadCollator", lambda: collator(batch)),
        Contender("floor", "clone", expected.clone),
    ]
    compare(benchmark, SUBJECT, "64 uint16 arrays of 16 to 512, to int64", contenders)


def test_images(benchmark: BenchmarkFixture) -> None:
    batch = [torch.randn(3, 224, 224) for _ in range(64)]
    expected = default_collate(batch)
    torch.testing.assert_close(collate_fn(batch), expected, rtol=0, atol=0)
    contenders = [
        Contender("peer", "default_collate", lambda: default_collate(batch), 1),
        Contender("pyutils", "collate_fn", lambda: collate_fn(batch)),
        Contender("floor", "clone", expected.clone),
    ]
    compare(benchmark, SUBJECT, "64 images of 3 x 224 x 224, nothing to pad", contenders)


def log_normal_lengths(count: int) -> Tensor:
    """Their mean is about 384."""
    return torch.empty(count).log_normal_(5.55, 0.9).clamp(1, 2048).long()


@pytest.mark.parametrize(("pack", "budget"), [(False, 16384), (True, 2048)])
def test_sampler(benchmark: BenchmarkFixture, pack: bool, budget: int) -> None:
    count = 1_000_000
    lengths = log_normal_lengths(count)
    sampler = TokenBatchSampler(lengths, budget, pack=pack)
    assert sorted(index for batch in sampler for index in batch) == list(range(count))
    peer = BatchSampler(RandomSampler(range(count)), round(count / len(sampler)), drop_last=False)

    def plan_and_iterate() -> int:
        sampler.set_epoch(sampler.epoch + 1)
        return sum(map(len, sampler))

    contenders = [
        Contender("peer", "shuffled BatchSampler", lambda: sum(map(len, peer)), 1 / 2),
        Contender("pyutils", "TokenBatchSampler", plan_and_iterate),
    ]
    workload = f"An epoch of a million lengths, {'packed' if pack else 'padded'} to {budget}"
    compare(benchmark, SUBJECT, workload, contenders, rounds=7)


def test_lengths_from_a_column(benchmark: BenchmarkFixture) -> None:
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"length": log_normal_lengths(300_000).numpy()})

    def through_numpy() -> TokenBatchSampler:
        return TokenBatchSampler(dataset.with_format("numpy")["length"][:], 4096)

    def from_column() -> TokenBatchSampler:
        return TokenBatchSampler(dataset["length"], 4096)

    assert list(from_column()) == list(through_numpy())
    contenders = [
        Contender("peer", "through NumPy", through_numpy, 1),
        Contender("pyutils", "TokenBatchSampler", from_column),
    ]
    compare(benchmark, SUBJECT, "300,000 lengths from a datasets column", contenders, rounds=7)


def test_stream(benchmark: BenchmarkFixture) -> None:
    transformers = pytest.importorskip("transformers")
    samples = [{"input_ids": tokens(n).tolist()} for n in log_normal_lengths(5000).tolist()]
    flatten = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )

    def in_order() -> Iterator[Any]:
        row: list[Any] = []
        for sample in samples:
            if sum(len(each["input_ids"]) for each in (*row, sample)) > 2048:
                yield flatten(row)
                row = []
            row.append(sample)
        yield flatten(row)

    def ours() -> TokenLoader:
        return TokenLoader(iter(samples), 2048, pack=True)

    def contender(role: Any, name: str, batches: Callable[[], Any]) -> Contender:
        sizes = [batch["input_ids"].numel() for batch in batches()]
        assert sum(sizes) == sum(len(sample["input_ids"]) for sample in samples)
        fill = sum(sizes) / (2048 * len(sizes))
        return Contender(role, f"{name}, {fill:.1%} full", lambda: sum(1 for _ in batches()))

    contenders = [
        contender("peer", "in order with DataCollatorWithFlattening", in_order),
        contender("pyutils", "TokenLoader", ours),
    ]
    compare(benchmark, SUBJECT, "A stream of 5,000 samples, packed to 2048", contenders, rounds=5)


def test_audio_features(benchmark: BenchmarkFixture) -> None:
    batch = [torch.randn(length, 80) for length in random_lengths(32, 200, 1500)]
    contenders = contenders_for(batch, "collate_fn", lambda: collate_fn(batch), 1.4)
    compare(benchmark, SUBJECT, "32 float rows of (200 to 1500) x 80", contenders)


def test_data_loader(benchmark: BenchmarkFixture) -> None:
    dataset = token_dicts(64, 16, 512)
    expected = plain_collate(dataset)

    def endless_batches() -> Iterator[list[int]]:
        while True:
            yield list(range(len(dataset)))

    def contender(role: Any, name: str, collate: Any, target: float | None = None) -> Contender:
        loader = DataLoader(
            dataset, batch_sampler=endless_batches(), num_workers=1, collate_fn=collate
        )
        batches = iter(loader)
        torch.testing.assert_close(next(batches), expected, rtol=0, atol=0)

        def run() -> None:
            # Enough that the two batches prefetched between turns count for little.
            for _ in range(100):
                next(batches)

        return Contender(role, name, run, target)

    contenders = [
        contender("plain", "zeros and row copies", plain_collate),
        contender("peer", "torch's pad_sequence", torch_collate, 2.5),
        contender("pyutils", "collate_fn", collate_fn),
    ]
    workload = "100 batches of 64 dicts through a DataLoader worker"
    compare(benchmark, SUBJECT, workload, contenders, rounds=7)
