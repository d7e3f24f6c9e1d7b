"""``python -m pyutils``: says what is loaded, and checks each kernel against float64."""

import platform
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import pyutils
from pyutils._core import torch_compat
from pyutils.ops import native

TOLERANCE = 1e-5


class Check(NamedTuple):
    results: list[Tensor]
    exact: list[Tensor]
    ours: Callable[[], object]
    theirs: Callable[[], object]
    their_name: str


def check_ema(device: torch.device) -> Check:
    sizes = [1_000_003] * 4 + [257] * 100
    averages, weights = ([torch.randn(size, device=device) for size in sizes] for _ in range(2))
    exact = torch.cat(averages).cpu().double().lerp(torch.cat(weights).cpu().double(), 0.1)

    def ours() -> None:
        pyutils.ema_update_(averages, weights, 0.9)

    def theirs() -> None:
        torch_compat.foreach_lerp_(averages, weights, 0.1)

    ours()
    return Check([torch.cat(averages)], [exact], ours, theirs, "_foreach_lerp_")


def check_loss(device: torch.device) -> Check:
    logits = torch.randn(512, 8191, device=device, requires_grad=True)
    target = torch.randint(8191, (512,), device=device)

    def step(function: Callable[..., Tensor], x: Tensor = logits) -> list[Tensor]:
        loss = function(x, target.to(x.device), label_smoothing=0.1)
        return [loss.detach(), *torch.autograd.grad(loss, x)]

    exact = step(F.cross_entropy, logits.cpu().double())
    ours, theirs = lambda: step(pyutils.cross_entropy), lambda: step(F.cross_entropy)
    return Check(ours(), exact, ours, theirs, "F.cross_entropy")


def check_padding(device: torch.device) -> Check:
    rows = [torch.randn(int(length), device=device) for length in torch.randint(16, 512, (256,))]
    pad_sequence = torch.nn.utils.rnn.pad_sequence
    exact = pad_sequence([row.cpu().double() for row in rows], True)
    ours, theirs = lambda: pyutils.pad_sequence(rows, True), lambda: pad_sequence(rows, True)
    return Check([ours()], [exact], ours, theirs, "pad_sequence")


def relative_error(check: Check) -> float:
    errors = [
        (result.cpu().double() - exact).abs().max() / exact.abs().max()
        for result, exact in zip(check.results, check.exact, strict=True)
    ]
    return torch.stack(errors).max().item()


def speed_up(check: Check, device: torch.device) -> float:
    def seconds(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    return sorted(seconds(check.theirs) / seconds(check.ours) for _ in range(9))[4]


def check_device(device: torch.device) -> bool:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    problem = native.device_problem(device) if device.type in ("cpu", "cuda") else "no kernels"
    print(
        f"\n{device} ({name}): " + (f"plain torch ({problem})" if problem else "compiled kernels")
    )
    if problem and native.backend == "native" and device.type in ("cpu", "cuda"):
        print("  FAILED, as PYUTILS_BACKEND is native")
        return False
    passed = True
    for label, make in [("EMA", check_ema), ("loss", check_loss), ("padding", check_padding)]:
        check = make(device)
        error = relative_error(check)
        passed &= error <= TOLERANCE
        verdict = "ok" if error <= TOLERANCE else "MISMATCH"
        speed = f"{speed_up(check, device):5.1f}x {check.their_name}"
        print(f"  {label:9}{verdict:9} error {error:.0e}  {speed}")
    return passed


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
    torch.manual_seed(0)
    failures = [device for device in devices if not check_device(device)]
    return 1 if failures else 0
