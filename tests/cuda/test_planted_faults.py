"""The emulation must fail when the kernels are wrong."""

import pytest
import torch

from tests.cuda import pad
from tests.cuda.emulator import EmulationError
from tests.cuda.logits import random_logits
from tests.cuda.token_stats import random_stats


def run_wide_row(emulator):
    """Of the kernels with teams, this is the quickest to build."""
    random_stats(random_logits(1, 1, 1001)).forward(emulator)


@pytest.mark.xdist_group("address")
def test_an_overrun_is_caught(build_emulator, tmp_path):
    fault = ("pad.cu", "from < source_words", "from <= source_words")
    emulator = build_emulator("address").with_fault(tmp_path, *fault)
    with pytest.raises(EmulationError, match=r"(?s)heap-buffer-overflow.*pad_kernel"):
        pad.check(emulator, [pad.random_sequence(2)], 3)


@pytest.mark.xdist_group("address")
def test_a_misaligned_word_is_caught(build_emulator, tmp_path):
    fault = ("pad.cu", "args.sources[i].length > 0", "false")
    emulator = build_emulator("address").with_fault(tmp_path, *fault)
    with pytest.raises(EmulationError, match=r"misaligned address .* requires 16 byte alignment"):
        pad.check(emulator, [pad.random_sequence(2, (4,), torch.float32, offset=1)], 3)


@pytest.mark.xdist_group("thread")
def test_a_removed_barrier_is_caught(build_emulator, tmp_path):
    fault = ("teams.cuh", "__syncthreads();", "")
    with pytest.raises(EmulationError, match=r"(?s)data race.*reduce_team"):
        run_wide_row(build_emulator("thread").with_fault(tmp_path, *fault))


@pytest.mark.xdist_group("address")
def test_a_barrier_that_some_threads_miss_is_caught(build_emulator, tmp_path):
    barrier = "__syncthreads();"
    fault = ("teams.cuh", barrier, f"if (threadIdx.x > 0) {barrier}")
    with pytest.raises(EmulationError, match="that the others never reach"):
        run_wide_row(build_emulator("address").with_fault(tmp_path, *fault))


@pytest.mark.xdist_group("thread")
def test_blocks_that_overlap_are_caught(build_emulator, tmp_path):
    fault = ("pad.cu", "(blockIdx.x) * kChunkWords", "(blockIdx.x) * (kChunkWords - 1)")
    emulator = build_emulator("thread").with_fault(tmp_path, *fault)
    with pytest.raises(EmulationError, match=r"(?s)data race.*pad_kernel"):
        pad.check(emulator, [pad.random_sequence(1500)], 1500)
