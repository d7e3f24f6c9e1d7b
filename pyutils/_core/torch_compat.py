"""Every private torch name that the package uses.

Those that torch has had for years are used as they are. The recent ones are probed, and a torch
that lacks one gets the cautious answer, which is slower and still right.
"""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., Any])

# Whether this torch has each recent name, by its path below `torch`.
FOUND: dict[str, bool] = {}


def _has(*paths: str) -> bool:
    for path in paths:
        owner, _, name = path.rpartition(".")
        FOUND[path] = hasattr(operator.attrgetter(owner)(torch), name)
    return all(FOUND[path] for path in paths)


_KNOWS_SAVED_TENSORS = _has(
    "_C._autograd._top_saved_tensors_default_hooks", "_C._autograd.SavedTensor.unpack_hook"
)
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_forward_ad = torch.autograd.forward_ad
_functorch_is_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack

# A context in which an op skips its autograd wrapper.
below_autograd = torch._C._AutoDispatchBelowAutograd
# Whether a gradient is one of those that `is_grads_batched=True` makes.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
# The base of users' own batch norms.
BATCH_NORM_BASE = nn.modules.batchnorm._BatchNorm
# Makes a storage in shared memory with no copy.
new_shared_storage = torch.UntypedStorage._new_shared
foreach_lerp_ = torch._foreach_lerp_
# The two that a tensor subclass needs.
tensor_without_storage = Tensor._make_wrapper_subclass
without_torch_function = torch._C.DisableTorchFunctionSubclass
# `torch.compiler.disable`, which imports dynamo only when the function is called.
disable_dynamo = torch._disable_dynamo
foreach_copy_ = torch._foreach_copy_
# Whether the backward pass that is running was told to retain its graph.
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
# Takes a `torch.library.Library`'s kernels out of the dispatcher.
destroy_library = operator.methodcaller("_destroy")

# The tables in which a module keeps what it owns.
own_parameters = operator.attrgetter("_parameters")
own_buffers = operator.attrgetter("_buffers")
own_children = operator.attrgetter("_modules")
# The attribute in which a state dict records the version of each layer.
LAYER_VERSIONS = "_metadata"
# The method that makes a DataLoader's iterator, and the mark of torchdata's when it is used up.
MAKE_ITERATOR = "_get_iterator"
ITERATOR_FINISHED = "_finished"
# That mark in the loader's state dict.
STATE_FINISHED = "_iterator_finished"
# The name of the function that a loader's worker runs, in torch and in torchdata.
WORKER_LOOP = "_worker_loop"
# Counts the writes to a tensor.
tensor_version = operator.attrgetter("_version")
# The name of the layer inside a checkpoint wrapper, which parameter names leave out.
CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"

ORDINARY_TYPES = (Tensor, nn.Parameter)

# For the tensor reader in C++. It may forge torch's handles only where the tests have run.
IS_TESTED_VERSION = (2, 11) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 14)
impl_address = operator.attrgetter("_cdata")
# The keys of dense CPU and CUDA tensors whose memory holds their values.
_HARMLESS_KEYS = ["ADInplaceOrView"] + [
    kind + device for kind in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")
]
KNOWS_DISPATCH_KEYS = _has("_C.DispatchKeySet.raw_repr")


def dispatch_keys(tensor: Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def harmless_dispatch_keys() -> int:
    keys = (getattr(torch._C.DispatchKey, name) for name in _HARMLESS_KEYS)
    return functools.reduce(operator.or_, (torch._C.DispatchKeySet(key).raw_repr() for key in keys))


def transform_is_active() -> bool:
    """Whether ``torch.func`` or forward-mode AD is at work. Those need the fallback."""
    return _forward_ad._current_level >= 0 or _functorch_is_active()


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
    if not _KNOWS_SAVED_TENSORS or torch._C._autograd._top_saved_tensors_default_hooks(False):
        return False
    for producer in (tensor.grad_fn, None if tensor._base is None else tensor._base.grad_fn):
        result = getattr(producer, "_raw_saved_result", None)
        is_python = isinstance(producer, torch.autograd.function.BackwardCFunction)
        if is_python or getattr(result, "unpack_hook", None):
            return False
    return True


def own_child(module: nn.Module, name: str) -> Any:
    """Unlike `own_children`, dynamo can trace this."""
    return module._modules[name]


def count_hooks(module: nn.Module) -> int:
    """How many hooks a call of ``module`` may run beside its ``forward``."""
    return sum([len(getattr(module, table)) for table in _HOOK_TABLES])


def has_output_hooks(module: nn.Module) -> bool:
    """Whether a hook other than FSDP2's is given what ``module`` returns."""
    hooks = [*module._forward_hooks.values(), *nn.modules.module._global_forward_hooks.values()]
    return any("torch.distributed.fsdp" not in getattr(hook, "__module__", "") for hook in hooks)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def autograd_state() -> tuple[bool, Any]:
    """Whether gradients are on, and any hooks through which tensors are saved for backward."""
    if torch.compiler.is_compiling() or not _KNOWS_SAVED_TENSORS:
        return torch.is_grad_enabled(), None
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(False)


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return (
        set() if isinstance(module, torch.jit.ScriptModule) else module._non_persistent_buffers_set
    )


def runs_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether ``step`` calls its hooks. That of a wrapper which skips ``__init__`` does not."""
    return getattr(type(optimizer).step, "hooked", False)


def dtensor_locals(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Each DTensor's shard, more quickly than by ``to_local``. Anything else stays as it is."""
    return tuple(map(getattr, tensors, itertools.repeat("_local_tensor"), tensors))


def dtensor_specs(tensors: Sequence[Tensor]) -> list[object]:
    """For each DTensor, an object that says how it is sharded. Anything else gives None."""
    return list(map(getattr, tensors, itertools.repeat("_spec"), itertools.repeat(None)))


def dtensor_with_local(like: Any, local: Tensor) -> Tensor:
    """A DTensor laid out as ``like``. ``from_local`` would move ``local`` to the mesh's device."""
    return type(like)(local, like._spec, requires_grad=False)


def _fsdp_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


class GatheredGroup(NamedTuple):
    """Parameters that FSDP2 gathers together, as pairs of the gathered copy and the shard."""

    pairs: list[tuple[Tensor, Tensor]]
    in_forward: bool
    reshard: Callable[[], None]


def gathered_groups() -> list[GatheredGroup]:
    """Every gathered group in this process. A forward with no backward leaves the root's so."""
    if not (fsdp := sys.modules.get("torch.distributed.fsdp")):
        return []
    states = torch.distributed._composable_state._module_state_mapping
    return [
        GatheredGroup(
            [
                (getattr(p._module_info.module, p._module_info.param_name), p.sharded_param)
                for p in group.fsdp_params
            ],
            group._training_state.name == "FORWARD",
            group._to_sharded,
        )
        for module, state in (states.items() if states else ())
        if isinstance(module, fsdp.FSDPModule)
        for group in _fsdp_groups(state())
        if not group.is_sharded
    ]


def holds_unreduced_gradients(module: Any) -> bool:
    """Whether an FSDP2 module has gradients that ``set_requires_gradient_sync(False)`` hid."""
    return any(
        group._partial_reduce_output is not None
        or param.unsharded_accumulated_grad is not None
        or getattr(getattr(param, "_unsharded_param", None), "grad", None) is not None
        for group in _fsdp_groups(module._get_fsdp_state())
        for param in group.fsdp_params
    )


def loader_progress(state: Any) -> int:
    """How many batches of an unfinished epoch the state of torchdata's loader has behind it."""
    if state.get(STATE_FINISHED):
        return 0
    if "_snapshot" in state:
        return state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"]
    return state.get("_num_yielded", 0)


def group_timeout(group: Any) -> Any:
    """The timedelta that a process group was made with, or None if it cannot be read."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None


@contextlib.contextmanager
def store_prefix(prefix: str) -> Iterator[None]:
    """A context in which new process groups meet under ``prefix`` in the default store."""
    groups, world = torch.distributed.distributed_c10d._world.pg_map, torch.distributed.group.WORLD
    backend, store = groups[world]  # type: ignore[index]
    groups[world] = backend, torch.distributed.PrefixStore(prefix, store)  # type: ignore[index]
    try:
        yield
    finally:
        groups[world] = backend, store  # type: ignore[index]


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


def hide_from_compiler(function: F) -> F:
    """``torch.compiler.disable``, with no cost for each call. For the tested versions only."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
