"""``python -m pyutils``: says what is loaded, and checks every op and dtype on every device."""

import functools
import platform

import torch

import pyutils
from pyutils._core import torch_compat
from pyutils._kernel_checks import CASES, DTYPES, find_fault
from pyutils.ops import native


def check_device(device: torch.device) -> bool:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    problem = native.device_problem(device)
    print(f"\n{device} ({name}):", f"fallback, since {problem}" if problem else "compiled kernels")
    turned_off = native.backend == "python" or (device.type == "cuda" and native.cuda_is_off)
    if problem and not turned_off:
        print(f"  {native.remedy(device)}.")
        if native.backend == "native" and native.has_kernels_for(device):
            print("  FAILED, as PYUTILS_BACKEND is native")
            return False
    dtypes = [dtype for dtype in DTYPES if (device.type, dtype) != ("mps", torch.float64)]
    print(" " * 16, *(f"{str(dtype).removeprefix('torch.'):>9}" for dtype in dtypes))
    faults = []
    for op in CASES:
        checks = (functools.partial(find_fault, op, dtypes=(dtype,)) for dtype in dtypes)
        found = [native.run_check(check, device) for check in checks]
        print(f"  {op:14}", *(f"{'FAILED' if fault else 'ok':>9}" for fault in found))
        faults += [f"  {fault}\n" for fault in found if fault]
    print(*faults, sep="", end="")
    return not faults


def describe_shortcuts() -> str:
    states = native.shortcuts._asdict().items()
    return ", ".join(f"{name.replace('_', ' ')} {'on' if on else 'off'}" for name, on in states)


def run() -> int:
    print(f"pyutils {pyutils.__version__} at {pyutils.__path__[0]}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}")
    print(f"backend: {native.backend}, on {torch.get_num_threads()} threads")
    if native.cpu_problem is None:
        print(f"CPU library: loaded, built with torch {native.build_record.get('torch')}")
        print("instruction set:", native.describe_cpu_isa())
        print("shortcuts:", describe_shortcuts())
    else:
        print(f"CPU library: not loaded: {native.cpu_problem}")
    print(
        "CUDA library:", f"not loaded: {native.cuda_problem}" if native.cuda_problem else "loaded"
    )
    missing = [name for name, found in torch_compat.FOUND.items() if not found]
    print("private names that this torch lacks:", ", ".join(missing) or "none")

    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        count = torch.accelerator.device_count()
        devices += [torch.device(accelerator.type, index) for index in range(count)]
    failures = [device for device in devices if not check_device(device)]
    return 1 if failures else 0
