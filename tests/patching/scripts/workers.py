"""Pads in each kind of worker, and computes a loss in a spawned process."""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


def collate(rows):
    return pad_sequence(rows, batch_first=True)


def train(rank):
    torch.nn.functional.cross_entropy(torch.ones(64, 4096), torch.arange(64))


if __name__ == "__main__":
    rows = [torch.ones(1 + n % 16) for n in range(32)]
    expected = collate(rows[:16])
    for method in ("fork", "spawn", "forkserver"):
        options = {"num_workers": 1, "multiprocessing_context": method}
        for batch in DataLoader(rows, 16, collate_fn=collate, **options):
            assert torch.equal(batch, expected) and batch.sum() == 136
    torch.multiprocessing.spawn(train)
