"""Loads the compiled libraries, and chooses each call's path to them."""

import importlib
import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from pyutils._core import torch_compat
from pyutils._core.checks import check_choice
from pyutils._core.torch_compat import (
    ORDINARY_TYPES,
    constant_when_compiled,
    is_eager,
    transform_is_active,
)
from pyutils._core.warnings import PyutilsRuntimeWarning, warn

if TYPE_CHECKING:
    import pyutils._C as _C

BACKENDS = ("auto", "native", "python")
CPU_ISAS = ("baseline", "avx2", "avx512")

# The three paths to a kernel.
DIRECT = "direct"  # Eager code: a binding may read and write the tensors itself.
OP = "op"  # Something is compiling or tracing, and must see a `torch.ops.pyutils` op.
FALLBACK = "fallback"  # Torch ops: for subclasses, for transforms, and where there is no kernel.

_PACKAGE = Path(__file__).parent.parent
# The CPU kernels are tested wherever they are built. These are checked where they run.
_CHECKED_DEVICE_TYPES = ("cuda",)


class Shortcuts(NamedTuple):
    """What this torch lets the bindings do. Each only saves time."""

    direct_calls: bool = False
    forged_handles: bool = False
    keys_read_in_place: bool = False


def _read_choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    check_choice(variable, value, choices)
    return value


def _read_build_record() -> dict[str, str | None]:
    try:
        return json.loads((_PACKAGE / "_build.json").read_text())
    except FileNotFoundError:
        problem = f"{_PACKAGE} is a source folder that has not been built"
        return {"cpu_problem": problem, "cuda_problem": problem}


def _load_cpu() -> str | None:
    global _C
    if backend == "python":
        return "PYUTILS_BACKEND is python"
    if problem := build_record.get("cpu_problem"):
        return problem
    try:
        _C = importlib.import_module("pyutils._C")
    except ImportError as error:
        return f"the library failed to load: {error}"
    supported = _C.supported_cpu_isas()
    _C.set_cpu_isa(supported[: CPU_ISAS.index(_highest_isa) + 1][-1])
    return None


def _start_tensor_reader() -> Shortcuts:
    if cpu_problem or not torch_compat.KNOWS_DISPATCH_KEYS:
        return Shortcuts()
    keys = torch_compat.dispatch_keys, torch_compat.harmless_dispatch_keys()
    may_forge = torch_compat.IS_TESTED_VERSION
    return Shortcuts(*_C.start_tensor_reader(*keys, torch_compat.impl_address, may_forge))


def _load_cuda() -> str | None:
    if cuda_is_off:
        return "PYUTILS_CUDA is off"
    if problem := cpu_problem or build_record["cuda_problem"]:
        return problem
    built_for, running = build_record["torch_cuda"] or "", torch.version.cuda
    if running is None:
        return f"torch {torch.__version__} has no CUDA support"
    if running.split(".")[0] != built_for.split(".")[0]:
        return f"the library was built for CUDA {built_for}, and torch for CUDA {running}"
    try:
        _C.enable_cuda(str(_PACKAGE / "libpyutils_cuda.so"))
    except RuntimeError as error:
        return f"the library failed to load: {error}"
    return None


backend = _read_choice("PYUTILS_BACKEND", BACKENDS, "auto")
_highest_isa = _read_choice("PYUTILS_CPU_ISA", CPU_ISAS, CPU_ISAS[-1])
cuda_is_off = _read_choice("PYUTILS_CUDA", ("auto", "on", "off"), "auto") == "off"
build_record = _read_build_record()
cpu_problem = _load_cpu()
cuda_problem = _load_cuda()
shortcuts = _start_tensor_reader()
library = torch.library.Library("pyutils", "DEF")

# By op: a function that says what is wrong with its kernels on a device, or gives None.
kernel_checks: dict[str, Callable[[torch.device], str | None]] = {}

_verdicts: dict[tuple[str, torch.device], bool] = {}
_reported: set[str] = set()
_thread = threading.local()


def describe_cpu_isa() -> str:
    return f"{_C.cpu_isa()} (supported: {', '.join(_C.supported_cpu_isas())})"


def has_kernels_for(device: torch.device) -> bool:
    """Whether the package has kernels for this kind of device, be they installed or not."""
    return device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)


def device_problem(device: torch.device) -> str | None:
    """Say why the compiled kernels cannot run on ``device``, if they cannot."""
    if device.type == "cpu":
        return cpu_problem
    if not has_kernels_for(device):
        return (
            f"there are no kernels for {'ROCm' if device.type == 'cuda' else device.type.upper()}"
        )
    if cuda_problem:
        return cuda_problem
    index = torch.cuda.current_device() if device.index is None else device.index
    return _C.cuda_device_problem(index)


def remedy(device: torch.device) -> str:
    """Say what to install for a device that has a `device_problem`."""
    if not has_kernels_for(device):
        return "There is nothing to install"
    if cpu_problem:
        return "Install a C++20 compiler (g++ or clang++) and reinstall pyutils"
    major = (torch.version.cuda or "").partition(".")[0]
    if major == "13":
        return "Reinstall pyutils with PYUTILS_CUDA=on, which fetches NVIDIA's nvcc if need be"
    return (
        f"Install a torch for CUDA 13, or NVIDIA's CUDA Toolkit {torch.version.cuda} with "
        "CUDA_HOME set to it, and reinstall pyutils with PYUTILS_CUDA=on"
    )


@constant_when_compiled
def supports(device: torch.device, op: str) -> bool:
    """Whether to use the kernels of ``op`` on ``device``. Reports it if they cannot be used."""
    if backend == "python":
        return False
    verdict = _verdicts.get((op, device))
    return _first_use(device, op) if verdict is None else verdict


def _first_use(device: torch.device, op: str) -> bool:
    verdict = _is_usable(device)
    if verdict and device.type in _CHECKED_DEVICE_TYPES:
        if getattr(_thread, "is_checking", False):
            return True
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            _report(f"{op} on {device}", "its first use is in a graph capture", "Warm up first")
            return False
        if problem := run_check(kernel_checks[op], device):
            _report(f"{op} on {device}", problem, "Please report this, with `python -m pyutils`")
            verdict = False
    _verdicts[op, device] = verdict
    return verdict


def _is_usable(device: torch.device) -> bool:
    if device.type == "meta" or (device.type == "cuda" and cuda_is_off):
        return False
    if problem := device_problem(device):
        _report(str(device), problem, remedy(device), has_kernels_for(device))
    elif not (shortcuts.direct_calls and all(torch_compat.FOUND.values())):
        _warn_once(
            f"pyutils takes slower paths on torch {torch.__version__}, whose internals it does "
            "not know. `python -m pyutils` lists them; a newer pyutils may be faster.",
            "internals",
        )
    return not problem


def run_check(check: Callable[[torch.device], str | None], device: torch.device) -> str | None:
    """Call ``check`` with kernels that may not have been checked yet."""

    def run() -> str | None:
        _thread.is_checking = True
        # The caller may be autograd's own thread for this device, and is waiting.
        with torch.autograd.set_multithreading_enabled(False):
            return check(device)

    # A new thread is outside the caller's tracing, modes, autocast and saved-tensor hooks.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _report(subject: str, problem: str, advice: str, expected: bool = True) -> None:
    message = f"pyutils cannot use its compiled kernels for {subject}: {problem}. {advice}."
    if expected and backend == "native":
        raise RuntimeError(f"{message} This is an error because PYUTILS_BACKEND is native.")
    _warn_once(f"{message} It falls back to torch's own operations.", problem)


def _warn_once(message: str, cause: str) -> None:
    if cause not in _reported:
        _reported.add(cause)
        warn(message, PyutilsRuntimeWarning)


def choose_path(device: torch.device, *tensors: object, op: str) -> str:
    """The way to the kernels of ``op`` for a call with these tensors. None is skipped."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in ORDINARY_TYPES:
            return FALLBACK
    if is_eager() and shortcuts.direct_calls:
        return DIRECT if supports(device, op) else FALLBACK
    return OP if supports(device, op) and not transform_is_active() else FALLBACK


def on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Faulting in a large buffer page by page takes longer than filling it."""
    if fresh.is_cpu and cpu_problem is None:
        _C.prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh
