"""Loads the compiled libraries, and chooses each call's path to them."""

import importlib
import json
import os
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
_CURES = {
    "cpu": "Install a C++20 compiler (g++ or clang++) and reinstall the package",
    "cuda": "Reinstall the package with a CUDA toolkit that matches torch's and PYUTILS_CUDA=on",
}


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
build_record = _read_build_record()
cpu_problem = _load_cpu()
cuda_problem = _load_cuda()
shortcuts = _start_tensor_reader()
library = torch.library.Library("pyutils", "DEF")

_verdicts: dict[torch.device, bool] = {}
_reported: set[str] = set()


def describe_cpu_isa() -> str:
    return f"{_C.cpu_isa()} (supported: {', '.join(_C.supported_cpu_isas())})"


def device_problem(device: torch.device) -> str | None:
    """Say why the compiled kernels cannot run on a CPU or CUDA device, if they cannot."""
    if device.type == "cpu":
        return cpu_problem
    index = torch.cuda.current_device() if device.index is None else device.index
    return cuda_problem or _C.cuda_device_problem(index)


@constant_when_compiled
def supports(device: torch.device) -> bool:
    """Whether to use the compiled kernels on ``device``. Reports it if they are missing."""
    if backend == "python":
        return False
    if device not in _verdicts:
        _verdicts[device] = device.type in _CURES and _check(device)
    return _verdicts[device]


def _check(device: torch.device) -> bool:
    problem = device_problem(device)
    if problem is None:
        if not (shortcuts.direct_calls and all(torch_compat.FOUND.values())):
            _warn_once(
                f"pyutils takes slower paths on torch {torch.__version__}, whose internals it does "
                "not know. `python -m pyutils` lists them; a newer pyutils may be faster."
            )
        return True
    cure = _CURES["cpu" if cpu_problem else device.type]
    message = f"pyutils cannot use its compiled kernels on {device}: {problem}. {cure}"
    if backend == "native":
        raise RuntimeError(f"{message}. This is an error because PYUTILS_BACKEND is native.")
    advice = "or set PYUTILS_BACKEND=python. Until then it runs on plain torch, more slowly."
    _warn_once(f"{message}, {advice}", problem)
    return False


def _warn_once(message: str, cause: str = "internals") -> None:
    if cause not in _reported:
        _reported.add(cause)
        warn(message, PyutilsRuntimeWarning)


def choose_path(device: torch.device, *tensors: object) -> str:
    """The way to the kernels on ``device`` for a call with these tensors. None is skipped."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in ORDINARY_TYPES:
            return FALLBACK
    if is_eager() and shortcuts.direct_calls:
        return DIRECT if supports(device) else FALLBACK
    return OP if supports(device) and not transform_is_active() else FALLBACK
