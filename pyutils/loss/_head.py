"""Finding a model's head, and making it return logits that can be followed to the loss."""

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyutils._core import torch_compat
from pyutils._core.wrappers import unwrap
from pyutils.loss._deferred import HeadCall
from pyutils.loss._projection import Projection


def find_owner(model: nn.Module, is_transformers: bool) -> Any:
    """The module inside any wrappers whose ``forward`` runs the head and the loss."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = _outermost_with_head(model) if is_transformers else {unwrap(model)}
    if len(found) != 1:
        raise TypeError(
            f"fuse_loss needs head=, the nn.Linear that makes the logits, or else one "
            f"transformers model, and {type(model).__name__} holds {len(found)}"
        )
    return found.pop()


def _outermost_with_head(module: nn.Module) -> set[nn.Module]:
    if hasattr(type(module), "get_output_embeddings"):
        return {module}
    return {found for child in module.children() for found in _outermost_with_head(child)}


def find_head_name(owner: Any, head: nn.Module | None) -> str:
    name = type(owner).__name__
    if head is None and (head := owner.get_output_embeddings()) is None:
        raise TypeError(f"fuse_loss needs a language-model head, and {name} has none: pass head=")
    if not isinstance(head, nn.Module):
        raise TypeError(f"head must be an nn.Linear, got {type(head).__name__}")
    for head_name, module in owner.named_modules():
        if module is head and head_name:
            return head_name
    raise ValueError(f"head must be one of the layers of {name}")


class Interceptor:
    """Makes the head return `Logits` during one call of the model."""

    def __init__(self, model: nn.Module, name: str, loss: Any, may_defer: bool) -> None:
        self.calls: list[HeadCall] = []
        self._loss, self._may_defer = loss, may_defer
        self._autograd_state = torch_compat.autograd_state()
        path = [model]
        for part in name.split("."):
            path.append(getattr(path[-1], part))
        head: Any = path[-1]
        self._module = head
        self.classes = getattr(head, "out_features", None)
        # PEFT's `modules_to_save` wraps several copies of the layer, and calls one.
        self._layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
        fsdp = sys.modules.get("torch.distributed.fsdp")
        self._is_sharded = bool(fsdp and isinstance(head, fsdp.FSDPModule))
        self._hook: Any = None
        self._was_resharded = self._returned_input = False
        self.obstacle = self._find_obstacle([*path[1:-1], *head.modules()])

    def _find_obstacle(self, modules: list[nn.Module]) -> str | None:
        head, layers = self._module, self._layers
        is_linear = all(type(layer).forward is nn.Linear.forward for layer in layers)
        if not is_linear or len({layer.out_features for layer in layers}) != 1:
            return f"its head is a {type(head).__module__}.{type(head).__name__}, not an nn.Linear"
        # A hook may free the weight as soon as the head returns. FSDP2's own two are known.
        known = 2 if self._is_sharded and layers[0] is head else 0
        hooks = sum([torch_compat.count_hooks(module) for module in modules])
        if hooks > known or any("forward" in layer.__dict__ for layer in layers):
            return "its head has hooks, as one that is offloaded or split among devices does"
        return None

    def intercept(self) -> None:
        if self.obstacle is not None or self._is_sharded:
            self._hook = self._module.register_forward_hook(self._after_hooks)
        self._replaced = [] if self.obstacle else self._layers
        for layer in self._replaced:
            # Through the dict, since dynamo cannot replay deleting an attribute that it saw set.
            layer.__dict__["forward"] = functools.partial(self._forward, layer)

    def restore(self) -> None:
        for layer in self._replaced:
            del layer.__dict__["forward"]
        if self._hook is not None:
            self._hook.remove()
            if self._was_resharded and not torch.is_grad_enabled():
                self._module.reshard()  # which backward would have done

    def _forward(self, layer: nn.Linear, input: Tensor) -> Tensor:
        weight, bias = layer.weight, layer.bias
        if obstacle := _obstacle_in(input, weight):
            self.obstacle = obstacle
        self._returned_input = self._is_sharded and self._can_defer(obstacle)
        if not self._can_defer(obstacle):
            logits = F.linear(input, weight, bias)
            return logits if self._is_sharded else self._track(logits)
        # The copy is safe from changes in place, and gives FSDP2 a tensor to put its hooks on.
        hidden = input.clone()
        return hidden if self._is_sharded else self._defer(hidden, weight, bias)

    def _can_defer(self, obstacle: str | None) -> bool:
        is_checkpointed = torch_compat.autograd_state() != self._autograd_state
        return self._may_defer and obstacle is None and not is_checkpointed

    def _after_hooks(self, head: Any, args: Any, output: Any) -> Any:
        if head is not self._module:  # the replicas of DataParallel share their hooks
            return output
        if not self._returned_input:
            return self._track(output)
        if type(head.weight) not in torch_compat.ORDINARY_TYPES:
            self._was_resharded = True
            head.unshard()
        if output.dtype == args[0].dtype:
            return self._defer(output, head.weight, head.bias)
        return self._defer(output.to(args[0].dtype), head.weight, head.bias).to(output.dtype)

    def _defer(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        call = HeadCall(self._loss, hidden.device)
        self.calls.append(call)
        dtype = hidden.dtype if hidden.dtype == torch.float64 else call.autocast_dtype
        logits = Projection(hidden, weight, bias, dtype or hidden.dtype)
        return call.defer(logits, F.linear, hidden, weight, bias)

    def _track(self, logits: Any) -> Any:
        if torch_compat.autograd_state() != self._autograd_state:
            self.obstacle = "its head runs under activation checkpointing, or without gradients"
            return logits
        if type(logits) is not Tensor:
            return logits
        call = HeadCall(self._loss, logits.device)
        call.compute()
        self.calls.append(call)
        return call.track(logits)


def _obstacle_in(input: Tensor, weight: Tensor) -> str | None:
    for tensor in (weight, input):
        if type(tensor) not in torch_compat.ORDINARY_TYPES:
            return f"its head works on a {type(tensor).__name__}"
    if weight.is_meta or input.is_nested:
        return "its head is on the meta device, or is given a nested tensor"
    if torch_compat.transform_is_active() or torch.jit.is_tracing():
        return "it runs under torch.func or torch.jit.trace"
    return None
