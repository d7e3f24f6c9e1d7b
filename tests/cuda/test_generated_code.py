"""Reads the sm_90 machine code in the built library. Instruction counts are for people to judge."""

from pathlib import Path

import pytest

import pyutils
from tests.cuda.toolkit import give_up, import_tool

sass, counter = import_tool("sass"), import_tool("count_instructions")

pytestmark = pytest.mark.xdist_group("sass")


@pytest.fixture(scope="module")
def kernels():
    try:
        return sass.read_kernels(Path(pyutils.__file__).with_name(counter.LIBRARY.name))
    except sass.Unreadable as problem:
        give_up(f"the machine code cannot be read: {problem}")


def test_no_kernel_spills_or_keeps_arrays_in_local_memory(kernels):
    assert [kernel.name for kernel in kernels if kernel.spilled_bytes] == []


def test_main_loops_keep_within_their_registers(kernels):
    used = {kernel.name: kernel.registers for kernel in kernels}
    assert [loop.title for loop in counter.LOOPS if used[loop.kernel] > loop.registers] == []


def test_the_counter_finds_every_main_loop(kernels):
    table, _ = counter.report(kernels)
    assert len(table.splitlines()) == 2 + len(counter.LOOPS)


LISTING = """
    /*0000*/       MOV R1, RZ ;
    /*0010*/       LDG.E.128 R4, desc[UR4][R2.64] ;
    /*0020*/       LDG.E R9, desc[UR4][R10.64] ;
    /*0030*/  @!P0 BRA 0x70 ;
    /*0040*/       MUFU.EX2 R4, R4 ;
    /*0050*/       MUFU.RCP R4, R4 ;
    /*0060*/       BRA 0x80 ;
    /*0070*/       FADD R4, R4, R5 ;
    /*0080*/   @P1 BRA 0x10 ;
    /*0090*/       LDG.E.U16 R4, desc[UR4][R2.64] ;
    /*00a0*/       BRA P2, 0x90 ;
    /*00b0*/       EXIT ;
    /*00c0*/       BRA 0xc0;
"""


def test_the_counter_follows_both_sides_of_a_branch():
    loop = counter.forward("Forward", "index", counter.BF16, counter.PACKED)
    kernel = sass.Kernel(loop.kernel, 32, 0, sass.parse(LISTING))
    assert counter.count(loop, kernel) == (5 / 8, 7 / 8)
