import copy
import io
import itertools
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from pyutils import PyutilsWarning, TokenLoader
from pyutils._core.random_state import get_random_state
from tests.collate import corpora
from tests.collate.corpora import BUDGET, all_numbers, numbers_in
from tests.collate.reference import assert_same

COUNT = 40
DATASETS = {
    "map": lambda: corpora.Noisy(COUNT),
    "stream": lambda: corpora.Stream(range(COUNT)),
    "stateful": lambda: corpora.StatefulStream(range(COUNT)),
    "datasets": lambda: corpora.streaming_dataset(COUNT),
    "shuffled datasets": lambda: corpora.streaming_dataset(COUNT, shuffled=True),
}


def make(kind, workers=0, **options):
    options |= {} if kind == "map" else {"window": 3}
    options |= {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    return TokenLoader(DATASETS[kind](), BUDGET, **options)


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run(loader):
    """What happens in two epochs, each event with the state after it."""
    for _ in range(loader.epoch, 2):
        for batch in loader:
            yield (loader.epoch, batch), stored(loader.state_dict())
        yield (loader.epoch, "evaluation"), stored(loader.state_dict())


def test_the_default_batches():
    samples = [
        {"input_ids": [5, 6], "labels": [6, 7], "label": 1},
        {"input_ids": [8], "labels": [9], "label": 0},
    ]
    (batch,) = TokenLoader(samples, 4)
    assert {key: value.tolist() for key, value in batch.items()} == {
        "input_ids": [[5, 6], [8, 0]],
        "labels": [[6, 7], [9, -100]],
        "label": [1, 0],
        "attention_mask": [[1, 1], [1, 0]],
    }
    (batch,) = TokenLoader(samples, 3, pack=True)
    assert batch["position_ids"].tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("make_dataset", [list, iter])
def test_pairs_and_seconds(make_dataset):
    pairs = [(torch.ones(n), torch.ones(9 - n)) for n in range(1, 9)] * 5
    batches = list(TokenLoader(make_dataset(pairs), 30, lengths=lambda p: tuple(map(len, p))))
    assert max(a.numel() + b.numel() for a, b in batches) <= 30
    assert sum(len(a) for a, _ in batches) == 40 and len(batches) < 20
    batches = list(TokenLoader(make_dataset(pairs), 2.0, lengths=lambda p: len(p[0]) / 16))
    assert max(a.numel() for a, _ in batches) == 32


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("kind", DATASETS)
def test_each_sample_comes_once_in_a_new_order_with_no_global_draw(kind, pack):
    loader = make(kind, pack=pack, accumulation=2)
    before = get_random_state()
    epochs = [list(loader) for _ in range(3)]
    assert_same(get_random_state(), before)
    for batches in epochs:
        assert all_numbers(batches) == list(range(COUNT)) and len(batches) % 2 == 0
        assert max(batch["input_ids"].numel() for batch in batches) <= BUDGET
        assert kind != "map" or len(batches) == len(loader)
    assert loader.epoch == len({str(list(map(numbers_in, batches))) for batches in epochs}) == 3


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", DATASETS)
def test_a_resume_from_any_point_repeats_the_run(kind, workers):
    events, states = zip(*run(make(kind, workers)), strict=True)
    end = events.index((1, "evaluation"))
    assert all_numbers(batch for _, batch in events[:end]) == list(range(COUNT))
    points = {end - 1, end, *random.Random(0).sample(range(len(events)), 4)}
    for point in points if workers or "datasets" in kind else range(len(events)):
        torch.manual_seed(0 if point == end else point)  # within an epoch, the state has the seed
        loader = make(kind, workers)
        loader.load_state_dict(states[point])
        resumed = (torch.manual_seed(0) and event for event, _ in run(loader))
        if point == end - 1:
            torch.manual_seed(0)
        assert_same(tuple(resumed), events[point + 1 :])


@pytest.mark.parametrize("kind", ["map", "stateful", "datasets"])
def test_a_loop_can_break_off_or_go_back(kind):
    whole, loader = list(make(kind)), make(kind)
    assert_same([next(iter(loader)) for _ in range(5)], whole[:5])
    state, seen = copy.deepcopy(loader.state_dict()), []
    for batch in loader:
        seen.append(batch)
        if len(seen) == 7:
            loader.load_state_dict(state)
    assert_same(seen, whole[5:12] + whole[5:])


def test_a_loop_that_takes_only_len_batches_still_moves_on():
    loader, epochs = make("map"), []
    while loader.epoch < 2:
        epochs.append(all_numbers(itertools.islice(loader, len(loader))))
    assert epochs == [list(range(COUNT))] * 2


@pytest.mark.slow
def test_the_batches_are_the_same_with_any_workers():
    expected = [event for event, _ in run(make("map"))]
    loader = pickle.loads(pickle.dumps(make("map", 2, persistent_workers=True)))
    assert_same([event for event, _ in run(loader)], expected)


def test_only_the_end_of_a_stream_is_ever_repeated_for_accumulation():
    full = [{"input_ids": [number] * 4} for number in range(31)]
    options = {"window": 4, "accumulation": 3}
    assert all_numbers(TokenLoader(iter(full[:30]), 4, **options)) == list(range(30))
    with pytest.warns(PyutilsWarning, match="has 2 repeats"):
        assert all_numbers(TokenLoader(iter(full), 4, **options)) == [*range(31), 30, 30]


def test_a_resume_rereads_one_window():
    loader = TokenLoader(corpora.StatefulStream(range(390)), BUDGET, window=3)
    list(itertools.islice(loader, 100))
    resumed = TokenLoader(corpora.StatefulStream(range(390)), BUDGET, window=3)
    resumed.load_state_dict(loader.state_dict())
    assert_same(next(iter(resumed)), next(iter(loader)))
    assert resumed.dataset.reads < 30 < 250 < loader.dataset.reads


def log_normal_stream(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        yield {"input_ids": np.ones(int(np.clip(random.lognormal(5.55, 0.9), 1, 2048)), np.int64)}


def test_a_packed_stream_fills_the_budget():
    sizes = [b["input_ids"].numel() for b in TokenLoader(log_normal_stream(9000), 2048, pack=True)]
    assert sum(sizes) / (2048 * len(sizes)) >= 0.99


def test_memory_and_state_do_not_grow_with_the_stream():
    def peak_and_state(count):
        loader = TokenLoader(log_normal_stream(count), 8192, window=4, collate_fn=len)
        tracemalloc.start()
        state = max(len(pickle.dumps(loader.state_dict())) for _ in loader)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak, state])

    assert (peak_and_state(4000) < 1.2 * peak_and_state(400)).all()


@pytest.mark.parametrize("form", ["plain", "shuffled", "torch", "transform"])
def test_lengths_from_arrow(form):
    datasets = pytest.importorskip("datasets")
    samples = corpora.samples(COUNT)
    dataset = datasets.Dataset.from_list([s | {"n": len(s["input_ids"])} for s in samples])
    dataset = {
        "plain": dataset,
        "shuffled": dataset.shuffle(seed=0),
        "torch": dataset.with_format("torch"),
        "transform": dataset.with_transform(lambda rows: rows),
    }[form]
    expected = list(TokenLoader(list(dataset), BUDGET))
    assert_same(list(TokenLoader(dataset, BUDGET)), expected)
    assert_same(list(TokenLoader(dataset, BUDGET, lengths=dataset["n"])), expected)


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (corpora.samples(9), {}, ValueError, "sample 2 has 12 tokens, more .* truncate or drop"),
        (iter(corpora.samples(9)), {"window": 1}, ValueError, "sample 2 has 12 tokens"),
        ([{"ids": [1]}], {}, ValueError, "no 'input_ids', so pass lengths"),
        ([{"input_ids": [[1, 2]]}], {}, ValueError, "without return_tensors"),
        ([[1]], {"lengths": [1, 1]}, ValueError, "lengths has 2 entries, but the dataset has 1"),
        (iter([]), {"lengths": [1]}, TypeError, "lengths must be a function"),
        (iter([]), {}, ValueError, "has no samples in epoch 0"),
        ({"train": []}, {}, TypeError, "one dataset of samples, got dict"),
        ([], {"batch_size": 8}, TypeError, "takes no batch_size"),
        ([], {"in_order": False}, TypeError, "takes no in_order"),
        ([[1]], {"lengths": len, "collate_fn": lambda _: next(iter(()))}, RuntimeError, "StopIter"),
    ],
)
def test_bad_input(dataset, options, error, message):
    with pytest.raises(error, match=message):
        list(TokenLoader(dataset, 9, **options))


def test_a_spent_generator_is_an_error():
    loader = TokenLoader(iter(corpora.samples(9)), BUDGET)
    assert all_numbers(loader) == list(range(9))
    with pytest.raises(ValueError, match="can be read only once"):
        list(loader)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: make("stream", 2), "num_workers was 0 and is now 2"),
        (lambda: make("stream", rank=0, world_size=2), "the world size was 1 and is now 2"),
        (lambda: make("map"), "only one is for an iterable dataset"),
        (lambda: TokenLoader(corpora.Stream(range(1, 99)), BUDGET, window=3), "no longer gives"),
    ],
)
def test_a_streams_state_is_refused_where_it_would_be_wrong(other, message):
    next(iter(loader := make("stream")))
    with pytest.raises(ValueError, match=message):
        (other := other()).load_state_dict(loader.state_dict())
        list(other)


def take_share(worker):
    dataset = get_worker_info().dataset
    dataset.items = dataset.items[worker::2]


@pytest.mark.slow
def test_workers_must_divide_a_stream():
    class Whole:
        items = corpora.samples(COUNT)

        def __iter__(self):
            return iter(self.items)

    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    with pytest.raises(ValueError, match="two ranks or workers read the same samples"):
        list(TokenLoader(Whole(), BUDGET, **options))
    divided = TokenLoader(Whole(), BUDGET, worker_init_fn=take_share, **options)
    assert all_numbers(divided) == list(range(COUNT))
