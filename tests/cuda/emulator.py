"""Builds csrc/cuda for the host, with sanitizers, and calls its launchers on CPU tensors."""

import copy
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from tests.cuda.toolkit import ROOT, run_compiler

SANITIZERS = {"address": "address,undefined", "thread": "thread"}
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
DTYPE_CODES = {dtype: code for code, dtype in enumerate([*FLOATS, torch.uint8])}

EMULATION = Path(__file__).parent / "emulation"
# nvcc's usual host compiler. clang's UBSan does not check the alignment of a copied struct.
COMPILER = "g++"
FLAGS = ["-std=c++20", "-Og", "-g1", "-Wall", "-Wextra", "-Wno-unknown-pragmas", "-Werror"]
# As in a release build, where the check of the targets must survive.
FLAGS += ["-DNDEBUG", "-fno-strict-aliasing", '-DPYUTILS_CUDA_ARCHITECTURES="8.0 9.0"']
OPTIONS = {
    # The leak check takes longer than most calls, and the launchers allocate nothing.
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0",
}


class EmulationError(Exception):
    """Holds what the sanitizer, or a failed assertion, printed."""


class Launch(NamedTuple):
    blocks_x: int
    blocks_y: int
    threads: int


class Emulator:
    """Has one program for each file of csrc/cuda, which is built when it is first called."""

    def __init__(self, toolkit, sanitizer, folder):
        self.includes = [f"-I{EMULATION}", *(f"-isystem{path}" for path in toolkit.include_folders)]
        self.sanitize = [f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all"]
        self.csrc, self.folder = ROOT / "csrc", folder
        self.runtime = [self._compile(source) for source in EMULATION.glob("*.cpp")]

    def with_fault(self, folder, edited, old, new):
        """An emulator of a copy of csrc, where the file ``edited`` has ``new`` for ``old``."""
        faulty = copy.copy(self)
        faulty.csrc, faulty.folder = shutil.copytree(self.csrc, folder / "csrc"), folder
        text = (self.csrc / "cuda" / edited).read_text()
        assert text.count(old) == 1
        (faulty.csrc / "cuda" / edited).write_text(text.replace(old, new))
        return faulty

    def _compile(self, source):
        output = self.folder / f"{source.name}.o"
        flags = [*FLAGS, *self.includes, f"-I{self.csrc}"]
        flags += [] if source.name == "threads.cpp" else self.sanitize
        run_compiler(COMPILER, *flags, "-xc++", "-c", source, "-o", output)
        return output

    def _command(self, name):
        program = self.folder / name
        if not program.exists():
            sources = [self.csrc / f"cuda/{name}.cu", EMULATION / f"calls/{name}.cpp"]
            objects = [*map(self._compile, sources), *self.runtime]
            run_compiler(COMPILER, *self.sanitize, *objects, "-o", program)
        return [program]

    def launches(self, name, *arguments):
        """Like ``call``, but returns the shape of each launch."""
        shapes = re.findall(r"^launch (\d+) (\d+) (\d+)$", self.call(name, *arguments), re.M)
        return [Launch(*map(int, shape)) for shape in shapes]

    def call(self, name, *arguments):
        """Run emulation/calls/``name``.cpp, which may write to any tensor. Returns its log."""
        storages, packed = {}, []
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                storage = argument.untyped_storage()
                whole = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                index, _ = storages.setdefault(storage.data_ptr(), (len(storages), whole))
                offset = argument.storage_offset() * argument.element_size()
                packed.append(struct.pack("qq", index, offset))
            elif argument is None:
                packed.append(struct.pack("qq", -1, 0))
            else:
                packed.append(struct.pack("d" if isinstance(argument, float) else "q", argument))
        buffers = [whole for _, whole in storages.values()]
        sized = [struct.pack("q", whole.size) + whole.tobytes() for whole in buffers]
        request = b"".join([struct.pack("q", len(buffers)), *sized, *packed])

        result = subprocess.run(
            self._command(name), input=request, capture_output=True, env=os.environ | OPTIONS
        )
        if result.returncode != 0:
            raise EmulationError(result.stderr.decode())
        reply = memoryview(result.stdout)
        for whole in buffers:
            whole[:], reply = reply[: whole.size], reply[whole.size :]
        return result.stderr.decode()


def at_offset(values, offset):
    """A copy that starts ``offset`` elements into its buffer, and ends where the buffer does."""
    buffer = torch.full((offset + values.numel(),), 77, dtype=values.dtype)
    return buffer[offset:].view(values.shape).copy_(values)


def lead_is_intact(tensor):
    """The sanitizer cannot guard the bytes that ``at_offset`` leaves in front."""
    return bool((tensor.as_strided((tensor.storage_offset(),), (1,), 0) == 77).all())
