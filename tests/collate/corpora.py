"""Small datasets whose samples can be told apart: each begins with its own number."""

import itertools
import random

import torch
from torch.utils.data import IterableDataset, get_worker_info

BUDGET, VOCABULARY = 24, 400


def sample(index):
    ids = [index, *(3 + (index * 7 + n) % 40 for n in range(1 + index * 5 % 11))]
    return {"input_ids": ids, "labels": ids}


def samples(count):
    return [sample(index) for index in range(count)]


def numbers_in(batch):
    ids = batch["input_ids"]
    return (ids[batch["position_ids"] == 0] if "position_ids" in batch else ids[:, 0]).tolist()


def all_numbers(batches):
    return sorted(itertools.chain.from_iterable(map(numbers_in, batches)))


def add_noise(item):
    """An augmentation, which draws from the global generators."""
    return item | {"noise": random.random() + torch.rand(()).item()}


class Noisy:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return add_noise(sample(index))


class Stream(IterableDataset):
    """Divides itself between workers, unevenly, and has no state."""

    def __init__(self, numbers):
        self.numbers, self.reads = numbers, 0

    def share(self):
        info = get_worker_info()
        return [n for n in self.numbers if not info or min(n % 3, info.num_workers - 1) == info.id]

    def __iter__(self):
        for number in self.share():
            self.reads += 1
            yield add_noise(sample(number))


class StatefulStream(Stream):
    position = start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for number in self.share()[self.position :]:
            self.position += 1
            self.reads += 1
            yield add_noise(sample(number))
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]


def streaming_dataset(count, shuffled=False):
    import datasets

    stream = datasets.Dataset.from_list(samples(count)).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=0, buffer_size=10) if shuffled else stream
