"""Runs generated bad batches through the C++ walker under AddressSanitizer and UBSan."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
TORCH = Path(torch.__file__).parent

SCRIPT = """
import torch
import sanitized_walker
from pyutils.ops import native
from tests.collate import bad_batches

tensor = torch.ones(3)
assert sanitized_walker.is_guarded(tensor.data_ptr() + tensor.nbytes), "overruns would go unseen"
assert not sanitized_walker.is_guarded(tensor.data_ptr())

native._C = sanitized_walker
assert native._start_tensor_reader().direct_calls
assert bad_batches.compare_backends(400)["refused"] > 500
assert bad_batches.change_batches_while_they_are_read(1500) > 150
bad_batches.collate_objects_that_empty_their_batch()
print("finished")
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-8000:]
    return result.stdout.strip()


@pytest.mark.compiles
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
def test_walker_stays_in_bounds(tmp_path):
    headers = [sysconfig.get_path("include"), pybind11.get_include(), TORCH / "include"]
    run(
        *("g++", "-std=c++20", "-O0", "-g1", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"),
        *("-DPYUTILS_ISA=baseline", "-D_GLIBCXX_ASSERTIONS", f"-I{ROOT / 'csrc'}"),
        *(f"-isystem{folder}" for folder in headers),
        *(HERE / "sanitized_walker.cpp", f"-L{TORCH / 'lib'}", "-ltorch_cpu"),
        *("-o", tmp_path / "sanitized_walker.so"),
    )
    # The runtime must be loaded first, and finds __cxa_throw only if libstdc++ comes with it.
    runtimes = [run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTHONMALLOC": "malloc",  # so that each Python object has its own guard zones
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)]),
        "PYUTILS_BACKEND": "native",
    }
    assert run(sys.executable, "-c", SCRIPT, env=environment, cwd=tmp_path) == "finished"
