"""A causal language model's loss, and one call of a model that has it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyutils._core import torch_compat
from pyutils._core.nested import map_nested
from pyutils._core.warnings import warn
from pyutils.integrations.hf._deferred import DeferredHead, DeferredLogits, real
from pyutils.loss import cross_entropy

_LABELS_TAKEN = (
    "it was given no labels, as under Trainer's label_smoothing_factor or compute_loss_func. "
    "For smoothing, use fuse_loss(model, label_smoothing=...) instead"
)


class FusedLoss:
    """Takes the place of transformers' ``ForCausalLMLoss``, as ``model.loss_function``."""

    def __init__(self, label_smoothing: float, z_loss: float, labels_position: int | None) -> None:
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self._labels_position = labels_position
        self._is_used = False
        self._model_needs_logits = False
        self._has_warned = False

    def __call__(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        self._is_used = True
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.reshape(())  # DataParallel's has dimensions
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "normalizer": num_items_in_batch,
            "label_smoothing": self.label_smoothing,
            "z_loss": self.z_loss,
            "dtype": torch.float32,
        }
        target = shift_labels.to(logits.device)
        is_deferred = isinstance(logits, DeferredLogits) and logits.is_deferred
        if is_deferred and logits.shape[-1] == vocab_size:
            return logits.cross_entropy(target.reshape(logits.shape[:-1]), **options)
        return cross_entropy(real(logits).reshape(-1, vocab_size), target.flatten(), **options)

    def run(self, model: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call the model's own ``forward``, with its head deferred where that is possible."""
        if not self._has_labels(args, kwargs):
            if model.training and "num_items_in_batch" in kwargs:
                self._warn(model, _LABELS_TAKEN)
            return forward(*args, **kwargs)

        # Found on each call, since resizing, adapters and sharding all come after `fuse_loss` too.
        layer = model.get_output_embeddings()
        if isinstance(layer.__dict__.get("forward"), DeferredHead):  # fused again over a wrapper
            return forward(*args, **kwargs)
        obstacle = _obstacle_to_deferring(layer) if model.training else None
        if model.training and obstacle is None and not self._model_needs_logits:
            head = DeferredHead(layer)
            output = _run_deferred(head, forward, args, kwargs)
            # Both at once cost more than the logits alone.
            self._model_needs_logits = head.fused and head.materialized
            if head.materialized or not head.fused:
                obstacle = "it does more with them than scale, cap, slice and cast them"
        else:
            output = forward(*args, **kwargs)

        if not self._is_used:
            if self.label_smoothing or self.z_loss:
                raise ValueError(
                    f"{type(model).__name__} computes its loss itself, so fuse_loss's "
                    "label_smoothing and z_loss cannot apply to it"
                )
            obstacle = "it computes its loss itself"
        if obstacle is not None:
            self._warn(model, obstacle)
        return output

    def _has_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._labels_position is not None and self._labels_position < len(args):
            return args[self._labels_position] is not None
        return kwargs.get("labels") is not None

    def _warn(self, model: nn.Module, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warn(f"fuse_loss: {type(model).__name__} still computes its full logits: {reason}")


@torch_compat.constant_when_compiled  # so it warns while tracing, and the graph stays whole
def _warn(message: str) -> None:
    warn(message)


def _obstacle_to_deferring(layer: Any) -> str | None:
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        return f"its head is a {type(layer).__module__}.{type(layer).__name__}, not an nn.Linear"
    # A hook may free the weight as soon as the head returns, or keep what it returns.
    if torch_compat.has_hooks(layer) or "forward" in layer.__dict__:
        return "its head has hooks, as one that is sharded or offloaded on its own does"
    if type(layer.weight) not in torch_compat.ORDINARY_TYPES:
        return f"its head's weight is a {type(layer.weight).__name__}"
    return "its head is on the meta device" if layer.weight.is_meta else None


def _run_deferred(head: DeferredHead, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Through the dict, since dynamo cannot replay deleting an attribute that the same call set.
    head.layer.__dict__["forward"] = head
    try:
        output = forward(*args, **kwargs)
    finally:
        del head.layer.__dict__["forward"]

    def for_the_caller(value: Any) -> Any:
        is_unneeded = head.fused and isinstance(value, DeferredLogits) and value.is_deferred
        return None if is_unneeded else real(value)

    if not isinstance(output, dict):
        return map_nested(for_the_caller, output)
    # In place, since from torch 2.16 dynamo cannot copy a `ModelOutput`.
    for key, value in list(output.items()):
        output[key] = map_nested(for_the_caller, value)
    return output


if torch.__version__ < "2.14":
    # Dynamo ignores a `forward` that was set while tracing, so the graph begins inside this call.
    _run_deferred = torch.compiler.disable(_run_deferred, recursive=False)
