"""Calls the emulated EMA, and holds it against float64."""

import itertools
import math

import torch

from pyutils.ops.ema import MAX_DECAYS
from tests.cuda.emulator import DTYPE_CODES, at_offset, lead_is_intact


def update(emulator, pairs, *decays, device_decays=None):
    """The pairs take the decays in turn."""
    fields = [
        (a, s, a.numel(), DTYPE_CODES[a.dtype], DTYPE_CODES[s.dtype], i % len(decays))
        for i, (a, s) in enumerate(pairs)
    ]
    table = [*decays, *[math.nan] * (MAX_DECAYS - len(decays))]
    return emulator.launches("ema", *table, device_decays, len(pairs), *itertools.chain(*fields))


def check(emulator, pairs, *decays, device_decays=None):
    used = itertools.cycle(decays if device_decays is None else device_decays.tolist())
    before = [(a.double().clone(), s.clone()) for a, s in pairs]
    launches = update(emulator, pairs, *decays, device_decays=device_decays)
    for (average, source), (old, old_source) in zip(pairs, before, strict=True):
        weight = 1 - next(used)
        exact = old + weight * (old_source.double() - old)
        arithmetic = torch.finfo(torch.promote_types(average.dtype, torch.float32)).eps
        stored = torch.finfo(average.dtype)
        bound = 2 * arithmetic * (old.abs() + old_source.double().abs())
        bound += stored.eps / 2 * (exact.abs() + stored.tiny)
        assert ((average.double() - exact).abs() <= bound).all(), (average.shape, source.dtype)
        assert torch.equal(source, old_source)
        assert lead_is_intact(average)
    return launches


def random_pair(size, dtypes=(torch.float32, torch.float32), offsets=(0, 0)):
    return [
        at_offset(torch.randn(size, dtype=dtype), offset)
        for dtype, offset in zip(dtypes, offsets, strict=True)
    ]
