import itertools
import math

import pytest
import torch

from tests.cuda.ema import check, random_pair, update
from tests.cuda.emulator import FLOATS, at_offset, lead_is_intact

PAIRS_PER_LAUNCH = 1050
# Shorter than a head, around a pack, and around one and two blocks' worth.
SIZES = [1, 2, 7, 8, 9, 257, 4095, 4096, 4097, 8203]


@pytest.mark.parametrize("offsets", [(0, 0), (1, 1), (3, 7), (0, 1), (5, 0)], ids=str)
def test_every_mix_of_dtypes_in_one_launch(emulator, offsets):
    mixes = itertools.product(FLOATS, repeat=2)
    pairs = [random_pair(size, dtypes, offsets) for dtypes in mixes for size in SIZES]
    assert len(check(emulator, pairs, 0.75)) == 1


def test_bytes_are_copied(emulator):
    pairs = [
        [at_offset(torch.randint(256, (size,), dtype=torch.uint8), offset) for offset in offsets]
        for size in SIZES
        for offsets in [(0, 0), (9, 9), (0, 3)]
    ]
    expected = [source.clone() for _, source in pairs]
    update(emulator, pairs, 0.9)
    for (average, _), values in zip(pairs, expected, strict=True):
        assert torch.equal(average, values)
        assert lead_is_intact(average)


def averages_of_one_source(size, dtypes, offsets):
    source = random_pair(size, dtypes)[1]
    return [(random_pair(size, dtypes, (offset, 0))[0], source) for offset in offsets]


def test_decays_on_the_device_replace_the_others(emulator):
    pairs = [*averages_of_one_source(100, FLOATS[1:3], [0, 0]), random_pair(100)]
    decays = torch.tensor([0.9, 0.2, 0], dtype=torch.float64)
    check(emulator, pairs, 0.5, 0.5, 0.5, device_decays=decays)


@pytest.mark.parametrize(("offsets", "passes"), [([0, 0, 8], 1), ([0, 1, 1], 2), ([3, 0, 3], 3)])
def test_averages_that_are_aligned_alike_share_a_pass(emulator, offsets, passes):
    mixes = list(itertools.product(FLOATS, repeat=2))
    pairs = [p for mix in mixes for n in SIZES for p in averages_of_one_source(n, mix, offsets)]
    (launch,) = check(emulator, pairs, 0.75, 0.1, 0.0)
    assert launch.blocks_x == passes * len(mixes) * sum(math.ceil(n / 4096) for n in SIZES)


def test_the_averages_of_one_source_may_fall_into_two_launches(emulator):
    mix = FLOATS[1], FLOATS[1]
    pairs = [pair for _ in range(263) for pair in averages_of_one_source(5, mix, [0] * 4)]
    assert [launch.blocks_x for launch in check(emulator, pairs, 0.9, 0.7, 0.5, 0.3)] == [263, 1]


def test_weight_is_subtracted_in_double(emulator):
    average = torch.zeros(9)
    update(emulator, [(average, torch.ones(9))], 0.9999)
    assert torch.equal(average, torch.full((9,), 1e-4))


@pytest.mark.parametrize(("pairs", "launches"), [(PAIRS_PER_LAUNCH, 1), (2200, 3)])
def test_more_pairs_than_one_launch_holds(emulator, pairs, launches):
    sizes = [5000 if i % 500 == 0 else 1 + i % 11 for i in range(pairs)]
    assert len(check(emulator, [random_pair(size) for size in sizes], 0.75)) == launches


@pytest.mark.parametrize("sizes", [[], [0, 0], [0, 5, 0, 0, 4100, 0], [0] * 3000 + [3]], ids=len)
def test_empty_tensors_take_no_room(emulator, sizes):
    assert len(check(emulator, [random_pair(size) for size in sizes], 0.75)) == any(sizes)


def test_infinities_stay_and_an_average_may_be_its_own_source(emulator):
    constant = torch.tensor([0, -math.inf, math.inf] * 5)
    apart, shared = constant.clone(), constant.clone()
    update(emulator, [(apart, constant), (shared, shared)], 0.9)
    assert torch.equal(apart, constant)
    assert torch.equal(shared, constant)
