"""Opening the fused models that version 0.2.0 pickled, whose options were in their loss."""

import types
from typing import Any

from pyutils._core.pickling import alias_for_pickles
from pyutils.loss import fuse_loss


def _new_fused(stock: Any) -> Any:
    def set_state(model: Any, state: dict[str, Any]) -> None:
        loss = state.pop("_loss_function")
        model.__class__ = stock
        model.__setstate__(state)
        fuse_loss(model, label_smoothing=loss.label_smoothing, z_loss=loss.z_loss)

    return object.__new__(type(stock.__name__, (stock,), {"__setstate__": set_state}))


def _call(model: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The ``forward`` of a model that had one of its own before it was fused."""
    loss, model.forward = vars(model).pop("_loss_function"), forward
    if isinstance(loss, types.SimpleNamespace):
        fuse_loss(model, label_smoothing=loss.label_smoothing, z_loss=loss.z_loss)
    return model.forward(*args, **kwargs)


alias_for_pickles("pyutils.integrations.hf._loss", FusedLoss=types.SimpleNamespace)
