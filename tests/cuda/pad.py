"""Calls the emulated padding, and holds it against row copies."""

import itertools

import torch

from tests.cuda.emulator import at_offset


def check(emulator, sequences, length, batch_first=True, left=False, fill=99):
    dtype, step = sequences[0].dtype, sequences[0].shape[1:]
    expected = torch.full((len(sequences), length, *step), fill, dtype=dtype)
    for row, sequence in zip(expected, sequences, strict=True):
        row.narrow(0, length - len(sequence) if left else 0, len(sequence)).copy_(sequence)
    expected = expected if batch_first else expected.transpose(0, 1)

    out = torch.full(expected.shape, 123, dtype=dtype)
    fills = torch.full((16 // dtype.itemsize,), fill, dtype=dtype)
    sources = itertools.chain(*[(sequence, len(sequence)) for sequence in sequences])
    layout = (length, step.numel() * dtype.itemsize, batch_first, left)
    launches = emulator.launches(
        "pad", out, *layout, fills, dtype.itemsize, len(sequences), *sources
    )
    assert torch.equal(out, expected)
    return launches


def random_sequence(length, step=(), dtype=torch.int64, offset=0):
    return at_offset(torch.randint(90, (length, *step)).to(dtype), offset)
