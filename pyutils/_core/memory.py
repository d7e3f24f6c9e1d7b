"""Recognizing an out-of-memory error, and recovering from one."""

import gc
import re
from collections.abc import Callable

import torch

from pyutils._core import torch_compat

# Only the caching allocators raise torch.OutOfMemoryError. The rest can be told only by wording.
_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP|XPU)\]?(( driver| runtime)? error)?:? out of memory"
    r"|(?i:cuda failure( \d+)? 'out of memory')"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory"
    r"|MPS backend out of memory"
    r"|DefaultCPUAllocator.*(can't allocate memory|not enough memory)"
    r"|(?i:cu(blas|dnn|solver|fft|sparse)).*ALLOC(ATION)?_FAILED"
)
_SIZE_LIMIT = re.compile(
    r"32[- _]?bit[ _]?index|\bINT_MAX\b|numeric_limits<int(32_t)?>::max"
    r"|(exceeds?|than|at most|<=?) \(?65,?53[56]\b"
    r"|error: invalid configuration argument"  # A grid has at most 65535 blocks in y and z.
    r"|unable to find (a valid cuDNN algorithm|an engine)|CUDNN_STATUS_NOT_SUPPORTED",
    re.IGNORECASE,
)


def is_oom_error(error: BaseException) -> bool:
    """Recognize a failed allocation by torch, a GPU's driver or one of its libraries.

    Args:
        error: Any exception, also one that ``torch.compile`` has wrapped.

    Returns:
        Whether the host or a device ran out of memory.

    Example:
        >>> pyutils.is_oom_error(RuntimeError("CUDA error: out of memory"))
        True
    """
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return _says(_OUT_OF_MEMORY, error) or _wraps(is_oom_error, error)


def may_be_size_limit(error: BaseException) -> bool:
    """Return whether kernels raise this for too large an input. Most have other causes too."""
    return _says(_SIZE_LIMIT, error) or _wraps(may_be_size_limit, error)


def _says(wording: re.Pattern[str], error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and wording.search(str(error)) is not None


def _wraps(test: Callable[[BaseException], bool], error: BaseException) -> bool:
    inner = torch_compat.error_inside_compiler(error)
    return inner is not None and test(inner)


def release_memory() -> None:
    """Free what a failed attempt held. Call it after the ``except`` block has ended."""
    gc.collect()
    torch.cuda.empty_cache()
