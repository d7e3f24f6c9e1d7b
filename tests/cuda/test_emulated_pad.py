import itertools

import pytest
import torch

from tests.cuda.pad import check, random_sequence

SEQUENCES_PER_LAUNCH = 2040


@pytest.mark.parametrize(
    ("dtype", "step", "offset"),
    [
        (torch.uint8, (3,), 0),
        (torch.uint8, (16,), 1),
        (torch.bfloat16, (), 0),
        (torch.float32, (3,), 0),
        (torch.float32, (2, 4), 0),
        (torch.float32, (2, 4), 2),
        (torch.int64, (), 1),
        (torch.complex128, (), 1),
    ],
    ids=str,
)
def test_every_word_size_and_layout(emulator, dtype, step, offset):
    sequences = [random_sequence(n, step, dtype, offset * (n == 7)) for n in (0, 1100, 7, 1, 0)]
    for batch_first, left in itertools.product([False, True], repeat=2):
        assert len(check(emulator, sequences, 1103, batch_first, left)) == 1


def test_wide_steps_move_sixteen_bytes_at_a_time(emulator):
    (launch,) = check(emulator, [random_sequence(5, (1024,), torch.float32)], 8)
    assert launch.blocks_x == 8 * 1024 * 4 // (16 * 1024)


def test_the_fill_is_exact(emulator):
    check(emulator, [random_sequence(2, (2,)), random_sequence(1, (2,))], 2, fill=2**63 - 1)


@pytest.mark.parametrize("batch_first", [False, True])
def test_more_sequences_than_one_launch_holds(emulator, batch_first):
    sequences = [random_sequence(i % 4) for i in range(SEQUENCES_PER_LAUNCH + 3)]
    launches = check(emulator, sequences, 3, batch_first)
    assert [launch.blocks_y for launch in launches] == [SEQUENCES_PER_LAUNCH, 3]


@pytest.mark.parametrize(("length", "step"), [(0, ()), (3, (0,))])
def test_an_empty_result_needs_no_launch(emulator, length, step):
    assert check(emulator, [random_sequence(length, step)], length) == []
