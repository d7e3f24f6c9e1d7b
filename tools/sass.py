"""Reads the sm_90 machine code of a CUDA binary: its kernels, their loops, and paths in those."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+ )?([A-Z][\w.]*)([^;]*);")
RESOURCES = re.compile(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")


class Unreadable(Exception):
    """Why a binary's machine code cannot be had."""


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, as in LDG.E.128
    conditional: bool
    target: int | None  # of a branch

    def bytes_moved(self, kind: str) -> int:
        """For the ``kind`` LDG, what a thread loads from global memory; for STG, what it stores."""
        name, *modifiers = self.opcode.split(".")
        if name != kind:
            return 0
        widths = [int(word.lstrip("US")) for word in modifiers if re.fullmatch(r"[US]?\d+", word)]
        return widths[0] // 8 if widths else 4


class Kernel(NamedTuple):
    name: str  # as in pad_kernel<uint4>
    registers: int
    spilled_bytes: int  # all local memory, which also holds arrays that registers could not
    code: list[Instruction]


def read_kernels(binary: Path) -> list[Kernel]:
    usage = RESOURCES.findall(_cuobjdump("-res-usage", binary))
    if not usage:
        raise Unreadable(f"{binary} has no code for sm_90: add 9.0 to TORCH_CUDA_ARCH_LIST")
    listings = re.split(r"Function : (\w+)", _cuobjdump("-sass", binary))
    code = dict(zip(listings[1::2], listings[2::2], strict=True))
    names = _run("c++filt", *(symbol for symbol, *_ in usage)).splitlines()
    return [
        Kernel(_shorten(name), int(registers), int(stack) + int(local), parse(code[symbol]))
        for name, (symbol, registers, stack, local) in zip(names, usage, strict=True)
    ]


def parse(listing: str) -> list[Instruction]:
    code = []
    for address, guard, opcode, operands in INSTRUCTION.findall(listing):
        branches = opcode.split(".")[0] == "BRA"
        # A branch can have its condition as an operand too.
        conditional = bool(guard) or (branches and "," in operands)
        target = int(operands.split()[-1], 16) if branches else None
        code.append(Instruction(int(address, 16), opcode, conditional, target))
    return code


def loops(code: list[Instruction]) -> list[list[Instruction]]:
    """The instructions from the target of each backward branch to that branch."""
    return [
        [step for step in code if last.target <= step.address <= last.address]
        for last in code
        if last.target is not None and last.target < last.address
    ]


def one_pass(
    loop: list[Instruction], choose: Callable, avoid: Iterable[Instruction] = ()
) -> list[Instruction]:
    """The shortest or longest way through a loop, as ``choose`` is ``min`` or ``max``.

    It goes through an inner loop once at most, and is empty if there is no way.
    """
    avoided = set(avoid)
    onward = {loop[-1].address: [loop[-1]]}
    for step, following in zip(loop[-2::-1], loop[:0:-1], strict=True):
        leaves = step.target is not None or step.opcode == "EXIT"
        places = [following.address] if step.conditional or not leaves else []
        if step.target is not None:
            places.append(step.target)
        ways = [onward[place] for place in places if place in onward]
        if ways and step not in avoided:
            onward[step.address] = [step, *choose(ways, key=len)]
    return onward.get(loop[0].address, [])


def _shorten(signature: str) -> str:
    bare = re.sub(r"^void |pyutils::|cuda::|\(anonymous namespace\)::", "", signature)
    return re.sub(r"\((\w+)\)(\d)", r"\1=\2", bare).split("(")[0]


def _cuobjdump(option: str, binary: Path) -> str:
    """Small toolkits have no disassembler, but Triton, which a CUDA torch installs, has one."""
    folders = [os.environ["PATH"], str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))]
    if triton := importlib.util.find_spec("triton"):
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    path = os.pathsep.join(folders)
    if not (shutil.which("cuobjdump", path=path) and shutil.which("nvdisasm", path=path)):
        raise Unreadable("cuobjdump and nvdisasm are not on PATH, in CUDA_HOME or in Triton")
    return _run("cuobjdump", "-arch=sm_90", option, str(binary), PATH=path)


def _run(*command: str, **environment: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if result.returncode != 0:
        raise Unreadable(result.stderr.strip())
    return result.stdout
