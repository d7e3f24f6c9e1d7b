"""Sending a model's ``forward`` through its `Fusion`, and undoing that without a trace."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def find_fusion(model: nn.Module) -> Any:
    """The `Fusion` of the model, or of a module inside it, or None."""
    return next(filter(None, (vars(module).get("_fusion") for module in model.modules())), None)


def wrap_forward(model: Any, fusion: object) -> None:
    was_fused = "_fusion" in vars(model)
    vars(model)["_fusion"] = fusion
    if was_fused:
        return
    if (forward := vars(model).get("forward")) is not None:
        # accelerate or TRL has given this instance a `forward`, which hides the class's.
        wrapper = functools.partial(call_forward, model, forward)
        model.forward = functools.update_wrapper(wrapper, forward, updated=())
    elif not hasattr(model, "_stock_class"):
        model.__class__ = _fused_class(model.__class__)


def unwrap_forward(model: nn.Module) -> None:
    vars(model).pop("_fusion", None)
    # Where something has wrapped ours since, ours stays, and only passes calls on.
    forward = vars(model).get("forward")
    if isinstance(forward, functools.partial) and forward.func is call_forward:
        model.forward = forward.args[1]
    model.__class__ = vars(type(model)).get("_stock_class", type(model))


def call_forward(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (fusion := getattr(model, "_fusion", None)) is None:
        return forward(*args, **kwargs)
    model.__dict__["_fusion"] = None  # so that a nested call passes through
    try:
        return fusion.run(model, forward, args, kwargs)
    finally:
        model.__dict__["_fusion"] = fusion


@functools.cache
def _fused_class(stock: Any) -> type:
    """A subclass with the name and signature of ``stock``, which transformers reads.

    Hooks would not do, as PEFT calls ``forward`` directly. Nor would a ``forward`` on the
    instance: the replicas of ``DataParallel`` would all run the original.
    """

    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return call_forward(self, functools.partial(stock.forward, self), *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_fused, (stock,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_stock_class": stock}
    return type(stock.__name__, (stock,), {**members, "__module__": stock.__module__})


def new_fused(stock: type) -> Any:
    """Pickles of fused models name this."""
    return object.__new__(_fused_class(stock))
