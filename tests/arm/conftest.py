import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.cuda.emulator import EMULATION, Emulator
from tests.cuda.toolkit import ROOT, run_compiler

HERE = Path(__file__).parent
COMPILER = "aarch64-linux-gnu-g++"
# Those of CMakeLists.txt.
FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-ffp-contract=fast", "-fopenmp-simd"]
FLAGS += ["-DPYUTILS_ISA=baseline", "-Wall", "-Wextra", "-Werror"]
FLAGS += [f"-I{folder}" for folder in (HERE, EMULATION, ROOT / "csrc")]
FLAGS += [f"-isystem{Path(torch.__file__).with_name('include')}"]


class Arm(Emulator):
    """Takes the CUDA emulator's calls, and runs them on the CPU kernels for aarch64 under qemu."""

    def __init__(self, folder):
        self.folder = folder
        kernels = sorted(ROOT.glob("csrc/cpu/*.cpp"), key=os.path.getsize, reverse=True)
        sources = [*kernels, EMULATION / "main.cpp", HERE / "threads.cpp"]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.objects = list(pool.map(self._compile, sources))

    def _compile(self, source):
        output = self.folder / f"{source.name}.o"
        run_compiler(COMPILER, *FLAGS, "-c", source, "-o", output)
        return output

    def _command(self, name):
        program = self.folder / name
        if not program.exists():
            caller = EMULATION / f"calls/{name}.cpp"
            run_compiler(COMPILER, *FLAGS, "-static", caller, *self.objects, "-o", program)
        return ["qemu-aarch64", program]


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    return Arm(tmp_path_factory.mktemp("arm"))
