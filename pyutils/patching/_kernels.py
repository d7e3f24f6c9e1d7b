"""The kernels as the patches call them: with the libraries' rules, or not at all."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.sharding import is_dtensor
from pyutils.ema import ema_update_
from pyutils.loss import cross_entropy
from pyutils.ops import native
from pyutils.patching._replacement import Declined
from pyutils.patching._report import TOO_SMALL

# Below these sizes the library is as quick. A GPU must first have more to do than its host.
MIN_CPU_LOGITS, MIN_CUDA_LOGITS = 1 << 18, 1 << 23
MIN_CLASSES, MIN_STRIDED_CLASSES = 128, 16
MIN_TENSORS = 8
# From this many classes on, it pays to fuse the head into the loss.
LARGE_HEAD = 10_000
TRACED = "under torch.compile, tracing or torch.func"
SUBCLASS = "tensor subclasses"
STRIDED = "a memory layout on which torch is as quick"
UNUSUAL = "arguments that the kernel does not take"
NARROW = "16-bit averages, which the library rounds in its own way"
WIDE = (torch.float32, torch.float64)


def require_kernel(op: str, device: torch.device, *tensors: object) -> None:
    if not torch_compat.is_eager():
        raise Declined(TRACED)
    if not set(map(type, tensors)) <= {*torch_compat.ORDINARY_TYPES, type(None)}:
        raise Declined(SUBCLASS)
    if native.choose_path(device, op=op) != native.DIRECT:
        raise Declined(f"no kernel for {device.type} here; `python -m pyutils` says why")


def or_decline(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that has no side effects. The library then raises in its own words."""
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError, LookupError, RuntimeError):
        raise Declined(UNUSUAL) from None


def is_small(logits: Any) -> bool:
    # To compare the size of a fake or traced tensor would tie its graph to the answer.
    if type(logits) not in torch_compat.ORDINARY_TYPES or torch.jit.is_tracing():
        return False
    return logits.numel() < (MIN_CPU_LOGITS if logits.is_cpu else MIN_CUDA_LOGITS)


def is_few(tensors: list[Tensor]) -> bool:
    return len(tensors) < MIN_TENSORS


def loss(logits: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
    """``F.cross_entropy``, for the arguments that both it and the kernel take."""
    require_kernel("cross_entropy", logits.device, logits, target, weight)
    if logits.is_nested or logits.layout != torch.strided or logits.dim() < 2 or not logits.numel():
        raise Declined(UNUSUAL)
    is_image = logits.is_contiguous() and logits.shape[1] >= MIN_STRIDED_CLASSES
    if logits.stride(1) != 1 and not is_image:
        raise Declined(STRIDED)
    if logits.stride(1) == 1 and logits.shape[1] < MIN_CLASSES:
        raise Declined("too few classes to gain")
    if target.requires_grad or (weight is not None and weight.requires_grad):
        raise Declined("targets or class weights that need a gradient")

    # On the CPU, autocast has already cast what it will.
    is_autocast = logits.is_cuda and torch.is_autocast_enabled("cuda")
    dtype = torch.promote_types(logits.dtype, torch.float32) if is_autocast else logits.dtype
    if target.is_floating_point():
        fits = target.shape == logits.shape and options.get("ignore_index", -1) < 0
        dtype = torch.promote_types(dtype, target.dtype)
        fits = fits and (dtype != torch.float64 or logits.dtype == dtype)
    else:
        fits = target.dtype == torch.int64 and target.shape == logits.shape[:1] + logits.shape[2:]
    if not fits or (weight is not None and weight.dtype != dtype):
        raise Declined(UNUSUAL)
    if logits.requires_grad and torch.is_grad_enabled():
        # Backward reads the logits, which torch lets a script overwrite before then. The copy
        # becomes the gradient, so it takes no more memory.
        logits = native.on_huge_pages(torch.empty_like(logits)).copy_(logits)
        options["inplace_backward"] = True
    return or_decline(cross_entropy, logits, target, weight, dtype=dtype, **options)


def check_dtypes(averages: Iterable[Tensor]) -> None:
    if any(average.dtype not in WIDE for average in averages):
        raise Declined(NARROW)


def check_pairs(averages: list[Tensor], tensors: list[Tensor], may_move: bool = False) -> None:
    """Decline what the kernel would do otherwise than a loop over these pairs."""
    if is_few(averages):
        raise Declined(TOO_SMALL)
    if len(averages) != len(tensors):
        raise Declined(UNUSUAL)
    if any(hasattr(tensor, "ds_id") for tensor in tensors):
        raise Declined("ZeRO-3")
    both = (*averages, *tensors)
    if is_dtensor(averages[0]) and len(set(map(type, both))) == 1:
        both = torch_compat.dtensor_locals(both)
    require_kernel("ema", averages[0].device, *both)
    ours, theirs = both[: len(averages)], both[len(averages) :]
    if not may_move and list(map(Tensor.get_device, ours)) != list(map(Tensor.get_device, theirs)):
        raise Declined(UNUSUAL)
    addresses = list(filter(None, map(Tensor.data_ptr, ours)))
    if len(set(addresses)) < len(addresses):
        raise Declined("tied weights, which the library updates twice")


def average_(averages: list[Tensor], tensors: list[Tensor], decay: float) -> None:
    try:
        ema_update_(averages, tensors, decay)
    except (TypeError, ValueError):  # from its checks, which come before any update
        raise Declined(UNUSUAL) from None
