"""Recognizing an out-of-memory error, and recovering from one."""

import gc
import re

import torch

# Only the caching allocators raise torch.OutOfMemoryError. The rest can be told only by wording.
_MESSAGES = re.compile(
    r"(CUDA|HIP|XPU)( error:)? out of memory"
    r"|MPS backend out of memory"
    r"|DefaultCPUAllocator.*(can't allocate memory|not enough memory)"
    r"|(?i:cu(blas|dnn|solver|fft)).*ALLOC(ATION)?_FAILED"
)


def is_oom_error(error: BaseException) -> bool:
    """Return whether ``error`` means that the host or a device ran out of memory."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    if not isinstance(error, RuntimeError):
        return False
    if _MESSAGES.search(str(error)):
        return True
    # Going by module name spares importing the compiler.
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        inner = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
        return inner is not None and is_oom_error(inner)
    return False


def release_memory() -> None:
    """Free what a failed attempt held. Call it after the ``except`` block has ended."""
    gc.collect()
    torch.cuda.empty_cache()
