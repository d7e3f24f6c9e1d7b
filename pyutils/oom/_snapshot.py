"""Undoing what trial steps do to models, optimizers and the random state."""

import copy
import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pyutils._core import torch_compat
from pyutils._core.nested import map_nested
from pyutils._core.optimizers import parameters
from pyutils._core.random_state import get_random_state, set_random_state

T = TypeVar("T")


class Snapshot:
    """The state of some objects, which `restore` brings back any number of times.

    Values wait on the host, so they take no device memory from the trials. They go back into the
    original tensors, so tied weights, an optimizer's references and DDP's buckets stay intact.
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._undo: list[Callable[[], Any]] = []
        self._saved: dict[int, Any] = {}
        for obj in objects:
            self._add(obj)
        self._lists_modules = any(isinstance(obj, nn.Module) for obj in self._saved.values())
        self._random_state = get_random_state()

    def adopt_from(self, trial: Callable[[], T]) -> tuple[T, bool]:
        """Run ``trial``, undo what it did to unlisted objects, and add those that outlive it.

        Returns its result, and whether any were added.
        """
        found = Snapshot(())

        def note(obj: Any, *_: object) -> None:
            if torch.compiler.is_compiling() or id(obj) in self._saved or id(obj) in found._saved:
                return
            if isinstance(obj, torch.optim.Optimizer):
                for param in parameters(obj):  # By now their gradients are the trial's.
                    found._undo.append(functools.partial(setattr, param, "grad", None))
            found._add(obj)

        with ExitStack() as stack:
            stack.callback(lambda: found._saved and found.restore())
            stack.enter_context(register_optimizer_step_pre_hook(note))
            if not self._lists_modules:
                stack.enter_context(register_module_forward_pre_hook(note))
            result = trial()
        # What the trial made for itself must go, or its memory would count against the next.
        references = [weakref.ref(obj) for obj in found._saved.values()]
        found = Snapshot(())
        if references:
            gc.collect()
        survivors = [obj for reference in references if (obj := reference()) is not None]
        for obj in survivors:
            self._add(obj)
        return result, bool(survivors)

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, value in self._values.values():
            if tensor.shape != value.shape or tensor.dtype != value.dtype:
                tensor.data = value.to(tensor.device, copy=True)
            elif not _is_expanded(tensor):
                tensor.copy_(value)
        for undo in reversed(self._undo):  # What was saved first has the last word.
            undo()
        set_random_state(self._random_state)
        if not self._random_state["cuda"] and torch.cuda.is_initialized():
            # A trial started CUDA, so its generators were at the beginning of their streams.
            for generator in torch.cuda.default_generators:
                generator.manual_seed(generator.initial_seed())

    def _add(self, obj: Any) -> None:
        if id(obj) in self._saved:
            return
        if isinstance(obj, torch.Tensor):
            self._save_weight(obj)
        elif isinstance(obj, nn.Module):
            self._save_module(obj)
        elif isinstance(obj, torch.optim.Optimizer):
            self._save_optimizer(obj)
        elif hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict"):
            self._save_state(obj.state_dict(), obj.load_state_dict)
        else:
            raise TypeError(
                "preserve takes tensors and objects with state_dict and load_state_dict, "
                f"got {obj!r}"
            )
        self._saved[id(obj)] = obj

    def _save_value(self, tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor):
            raise ValueError("cannot preserve a lazy module: run it once to create its weights")
        if id(tensor) not in self._values and not (tensor.is_meta or tensor.is_inference()):
            self._values[id(tensor)] = tensor, tensor.detach().to("cpu", copy=True)
        return tensor

    def _save_attribute(self, obj: Any, name: str) -> None:
        self._undo.append(functools.partial(setattr, obj, name, getattr(obj, name)))

    def _save_weight(self, tensor: torch.Tensor) -> None:
        self._save_value(tensor)
        if tensor.is_leaf:
            self._save_attribute(tensor, "requires_grad")
            self._save_attribute(tensor, "grad")
            if tensor.grad is not None:
                self._save_value(tensor.grad)

    def _save_state(self, state: Any, load: Callable[[Any], Any]) -> None:
        saved = _copy_around_tensors(state, self._save_value)
        self._undo.append(lambda: load(_copy_around_tensors(saved, lambda tensor: tensor)))

    def _save_dict(self, live: dict[Any, Any]) -> None:
        def refill(saved: dict[Any, Any]) -> None:
            # A scripted module's dicts have no `clear` or `update`.
            for key in set(live.keys()) - set(saved):
                del live[key]
            for key, value in saved.items():
                live[key] = value

        self._save_state(dict(live.items()), refill)

    def _save_module(self, root: nn.Module) -> None:
        # `state_dict` would miss modes, gradients and non-persistent buffers.
        for module in root.modules():
            self._saved[id(module)] = module
            self._save_attribute(module, "training")
            self._save_dict(torch_compat.own_parameters(module))
            self._save_dict(torch_compat.own_buffers(module))
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                self._save_state(module.get_extra_state(), module.set_extra_state)
        for parameter in root.parameters():
            self._save_weight(parameter)

    def _save_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        # `load_state_dict` would round the state to each parameter's dtype.
        self._save_dict(optimizer.state)
        for group in optimizer.param_groups:
            self._save_dict(group)
            for parameter in group["params"]:
                self._save_weight(parameter)
        for other in gc.get_objects():  # An optimizer keeps no list of its schedulers.
            if issubclass(type(other), LRScheduler) and vars(other).get("optimizer") is optimizer:
                self._add(other)


def _copy_around_tensors(state: Any, on_tensor: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return map_nested(
        lambda leaf: on_tensor(leaf) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf),
        state,
    )


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether elements share memory, which rules out writing to the tensor."""
    return tensor.layout == torch.strided and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
