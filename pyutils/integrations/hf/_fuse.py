"""Putting the fused loss into a model, and taking it out."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from pyutils._core.checks import check_number
from pyutils.integrations.hf._loss import FusedLoss


class FusedLossHandle:
    """What `fuse_loss` returns. It does not keep the model alive."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)

    def remove(self) -> None:
        """Give the model its own loss back."""
        model: Any = self._model()
        if model is None or not _is_fused(model):
            return
        model.loss_function = ForCausalLMLoss
        # Where something has wrapped ours since, it stays, and only passes calls on.
        if _is_ours(forward := vars(model).get("forward")):
            model.forward = forward.__wrapped__  # type: ignore[union-attr]
        model.__class__ = vars(type(model)).get("_stock_class", type(model))


def fuse_loss(
    model: nn.Module, *, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> FusedLossHandle:
    """Make a causal language model train through ``linear_cross_entropy``.

    In training mode and given labels, the model then holds no logits, and returns None for them.
    Otherwise it returns real logits, and any loss has the same options. A model whose head cannot
    be fused still gives the right loss, and warns once. A second call replaces the options.

    Args:
        model: A transformers model, alone or inside wrappers such as PEFT's or DDP.
        label_smoothing: As in ``cross_entropy``. Use it in place of ``Trainer``'s.
        z_loss: Adds this times the square of each counted token's log-sum-exp.
    """
    label_smoothing = check_number("label_smoothing", label_smoothing, 0, 1)
    z_loss = check_number("z_loss", z_loss, 0)
    inner: Any = _find_language_model(model)
    inner.loss_function = FusedLoss(label_smoothing, z_loss, _labels_position(inner))
    if (forward := vars(inner).get("forward")) is None:
        if not hasattr(inner, "_stock_class"):
            inner.__class__ = _fused_class(inner.__class__)
    elif not _is_ours(forward):
        # accelerate has given this instance a `forward`, which hides the class's.
        wrapper = functools.partial(_call, inner, forward)
        inner.forward = functools.update_wrapper(wrapper, forward, updated=())
    return FusedLossHandle(inner)


def _find_language_model(model: nn.Module) -> PreTrainedModel:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = _outermost_pretrained(model)
    if len(found) != 1:
        raise TypeError(
            f"fuse_loss needs one transformers model, and {type(model).__name__} holds {len(found)}"
        )
    (inner,) = found
    name = type(inner).__name__
    if inner.get_output_embeddings() is None:
        raise TypeError(f"fuse_loss needs a language-model head, and {name} has none")
    if not (_is_fused(inner) or inner.loss_function is ForCausalLMLoss):
        loss = getattr(inner.loss_function, "__name__", type(inner.loss_function).__name__)
        raise TypeError(f"fuse_loss replaces the causal language-model loss, but {name} has {loss}")
    return inner


def _outermost_pretrained(module: nn.Module) -> set[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        return {module}
    return {found for child in module.children() for found in _outermost_pretrained(child)}


def _labels_position(model: nn.Module) -> int | None:
    _, *positional = (
        name
        for name, parameter in inspect.signature(type(model).forward).parameters.items()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    )
    return positional.index("labels") if "labels" in positional else None


def _is_fused(model: Any) -> bool:
    return isinstance(model.loss_function, FusedLoss)


def _is_ours(forward: object) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _call


def _call(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_fused(model):
        return forward(*args, **kwargs)
    return model.loss_function.run(model, forward, args, kwargs)


@functools.cache
def _fused_class(stock: Any) -> type:
    """A subclass with the name and signature of ``stock``, which transformers reads.

    Hooks would not do, as PEFT calls ``forward`` directly. Nor would a ``forward`` on the
    instance: the replicas of ``DataParallel`` would all run the original.
    """

    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _call(self, functools.partial(stock.forward, self), *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_fused, (stock,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_stock_class": stock}
    return type(stock.__name__, (stock,), {**members, "__module__": stock.__module__})


def _new_fused(stock: type) -> Any:
    return object.__new__(_fused_class(stock))
