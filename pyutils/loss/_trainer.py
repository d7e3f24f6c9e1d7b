"""What a fused model must learn from transformers' ``Trainer``, whose calls do not tell it.

Each wrapper does nothing for a model that is not fused.
"""

import copy
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from pyutils.loss._fusion import HEAD_UNUSED
from pyutils.loss._wrapping import find_fusion


def extend() -> None:
    if "transformers.modeling_utils" in sys.modules:
        _extend(importlib.import_module("transformers").Trainer)


@functools.cache
def _extend(trainer_class: Any) -> None:
    for wrapper in (training_step, prediction_step, call_model_init):
        stock = getattr(trainer_class, wrapper.__name__)
        setattr(trainer_class, wrapper.__name__, _method(wrapper, stock))


def _method(wrapper: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = getattr(self, "model", None)
        if model is None or (fusion := find_fusion(model)) is None:
            return stock(self, *args, **kwargs)
        return wrapper(self, fusion, functools.partial(stock, self), *args, **kwargs)

    return method


def training_step(trainer: Any, fusion: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Raise if the options did not apply, even where the model's ``forward`` never ran."""
    fusion.has_reached_loss = False
    loss = stock(*args, **kwargs)
    fusion.check(type(trainer.model).__name__, HEAD_UNUSED)
    return loss


def prediction_step(
    trainer: Any,
    fusion: Any,
    stock: Any,
    /,
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Fuse an evaluation that wants only the loss, unless a subclass may read the logits."""
    is_stock = type(trainer).compute_loss is sys.modules["transformers"].Trainer.compute_loss
    fusion.loss_only = prediction_loss_only and is_stock
    try:
        return stock(model, inputs, prediction_loss_only, *args, **kwargs)
    finally:
        fusion.loss_only = False


def call_model_init(trainer: Any, fusion: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Fuse the model that replaces a fused one."""
    model = stock(*args, **kwargs)
    if find_fusion(model) is None:
        copy.copy(fusion).install(model)
    return model
