"""Every private torch name that the package uses, each looked up once.

A torch that lacks one gets the cautious answer, which is slower and still right, or an error.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pyutils._core.warnings import PyutilsRuntimeWarning, warn

F = TypeVar("F", bound=Callable[..., Any])

# Whether this torch has each name, by its path below `torch`.
FOUND: dict[str, bool] = {}


def _find(path: str, fallback: Any = None) -> Any:
    """``()`` in a path makes an instance, for the attributes that only those have."""
    value: Any = torch
    try:
        for step in path.replace("()", ".()").split("."):
            value = value() if step == "()" else getattr(value, step)
    except AttributeError:
        FOUND[path] = False
        return fallback
    FOUND[path] = True
    return value


def _has(*paths: str) -> bool:
    for path in paths:
        _find(path)
    return all(FOUND[path] for path in paths)


def _assume_so(*_: object) -> bool:
    return True


def _module_table(name: str) -> Callable[[nn.Module], Any]:
    def refuse(module: nn.Module) -> Any:
        raise RuntimeError(f"pyutils needs Module.{name}, which torch {torch.__version__} lacks")

    return operator.attrgetter(name) if _has(f"nn.Module().{name}") else refuse


def _lerp_each_(starts: list[Tensor], ends: list[Tensor], weight: float) -> None:
    for start, end in zip(starts, ends, strict=True):
        start.lerp_(end, weight)


_forward_ad = torch.autograd.forward_ad
_knows_forward_mode = _has("autograd.forward_ad._current_level")
_functorch_is_active = _find("_C._are_functorch_transforms_active", _assume_so)
_dispatch_modes = _find("_C._len_torch_dispatch_stack", _assume_so)
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", _assume_so)
_PythonNode = _find("autograd.function.BackwardCFunction", object)
_knows_saved_results = _has(
    "Tensor._base",
    "_C._functions.ExpBackward0._raw_saved_result",
    "_C._autograd.SavedTensor.unpack_hook",
)
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_knows_hooks = _has(*(f"nn.Module().{table}" for table in _HOOK_TABLES))

# A context in which an op skips its autograd wrapper.
below_autograd = _find("_C._AutoDispatchBelowAutograd", torch.no_grad)
# Whether a gradient is one of those that `is_grads_batched=True` makes.
is_batched_gradient = _find("_C._functorch.is_legacy_batchedtensor", _assume_so)
# The base of users' own batch norms, as a tuple for `isinstance`.
BATCH_NORM_BASE = _find("nn.modules.batchnorm._BatchNorm", ())
# Makes a storage in shared memory with no copy.
new_shared_storage = _find(
    "UntypedStorage._new_shared", lambda size: torch.UntypedStorage(size).share_memory_()
)
foreach_lerp_ = _find("_foreach_lerp_", _lerp_each_)

# The tables in which a module keeps what it owns.
own_parameters = _module_table("_parameters")
own_buffers = _module_table("_buffers")
own_children = _module_table("_modules")
_non_persistent = _module_table("_non_persistent_buffers_set")
# The attribute in which a state dict records the version of each layer.
LAYER_VERSIONS = "_metadata"
# The method that makes a DataLoader's iterator, and the mark of torchdata's when it is used up.
MAKE_ITERATOR = "_get_iterator" if _has("utils.data.DataLoader._get_iterator") else None
ITERATOR_FINISHED = "_finished"
# The name of the layer inside a checkpoint wrapper, which parameter names leave out.
CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"

# Looked up on first use, since importing DTensor is slow.
DTENSOR_NAMES = ("distributed.tensor.DTensor._local_tensor", "distributed.tensor.DTensor._spec")

ORDINARY_TYPES = (Tensor, nn.Parameter)

# For the tensor reader in C++. It may forge torch's handles only where the tests have run.
IS_TESTED_VERSION = (2, 11) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 14)
impl_address = operator.attrgetter("_cdata") if _has("Tensor._cdata") else None
# The keys of dense CPU and CUDA tensors whose memory holds their values.
_HARMLESS_KEYS = ["_C.DispatchKey.ADInplaceOrView"] + [
    f"_C.DispatchKey.{kind}{device}"
    for kind in ("", "Autograd", "Autocast")
    for device in ("CPU", "CUDA")
]
KNOWS_DISPATCH_KEYS = _has("_C._dispatch_keys", "_C.DispatchKeySet.raw_repr", *_HARMLESS_KEYS)


def dispatch_keys(tensor: Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def harmless_dispatch_keys() -> int:
    key_sets = (torch._C.DispatchKeySet(_find(path)) for path in _HARMLESS_KEYS)
    return functools.reduce(operator.or_, (key_set.raw_repr() for key_set in key_sets))


def transform_is_active() -> bool:
    """Whether ``torch.func`` or forward-mode AD is at work. Those need plain torch."""
    return not _knows_forward_mode or _forward_ad._current_level >= 0 or _functorch_is_active()


def is_eager() -> bool:
    """Whether nothing is compiling, tracing or transforming, so that tensors hold real data."""
    return not (
        torch.compiler.is_compiling()
        or transform_is_active()
        or _dispatch_modes()
        or torch.jit.is_tracing()
    )


def autograd_would_notice_overwrite(tensor: Tensor) -> bool:
    """Whether a backward pass that needs ``tensor`` is sure to raise once it is overwritten."""
    # Tensors saved through hooks, as by checkpointing or offloading, skip the version check. So
    # can those that a compiled model or another Python function keeps.
    if not _knows_saved_results or _saved_tensor_hooks(False) is not None:
        return False
    for producer in (tensor.grad_fn, None if tensor._base is None else tensor._base.grad_fn):
        result = getattr(producer, "_raw_saved_result", None)
        if isinstance(producer, _PythonNode) or getattr(result, "unpack_hook", None):
            return False
    return True


def has_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` may run more than its ``forward``."""
    return not _knows_hooks or any(getattr(module, table) for table in _HOOK_TABLES)


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return set() if isinstance(module, torch.jit.ScriptModule) else _non_persistent(module)


def runs_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether ``step`` calls its hooks. That of a wrapper which skips ``__init__`` does not."""
    return getattr(type(optimizer).step, "hooked", False)


@functools.cache
def _knows_dtensors() -> bool:
    known = _has(*DTENSOR_NAMES)
    if not known:
        message = f"pyutils takes slower paths for DTensors on torch {torch.__version__}"
        warn(message, PyutilsRuntimeWarning)
    return known


def dtensor_locals(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Each DTensor's shard, more quickly than by ``to_local``. Anything else stays as it is.

    So does a DTensor whose attributes are unknown, which no kernel then takes.
    """
    if "torch.distributed.tensor" not in sys.modules or not _knows_dtensors():
        return tuple(tensors)
    return tuple(map(getattr, tensors, itertools.repeat("_local_tensor"), tensors))


def dtensor_specs(tensors: Sequence[Tensor]) -> list[object]:
    """For each DTensor, an object that says how it is sharded. Anything else gives None."""
    return list(map(getattr, tensors, itertools.repeat("_spec"), itertools.repeat(None)))


def group_timeout(group: Any) -> Any:
    """The timedelta that a process group was made with, or None if it cannot be read."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None


def error_inside_compiler(error: BaseException) -> BaseException | None:
    """The error that ``torch.compile`` has wrapped in ``error``, if it is such a wrapper."""
    # Going by module name spares importing the compiler.
    if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        return None
    return getattr(error, "inner_exception", None) or error.__cause__ or error.__context__


def constant_when_compiled(function: F) -> F:
    """``torch.compiler.assume_constant_result``, without its second-long import of dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
