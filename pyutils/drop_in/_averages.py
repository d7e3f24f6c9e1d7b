"""The ``model_ema`` entry of a checkpoint, for our EMA, timm's and torch's ``AveragedModel``."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from pyutils._core.state_dicts import load_state
from pyutils._core.wrappers import unwrap
from pyutils.ema import EMA

_WEIGHTS, _COUNT = "model_ema", "model_ema_num_updates"


def average_entries(model_ema: Any) -> dict[str, Any]:
    """Return the average as a model's state dict, and its update count if it has one."""
    if model_ema is None:
        return {}
    if isinstance(model_ema, EMA):
        return {_WEIGHTS: model_ema.model_state_dict(), _COUNT: model_ema.num_updates}
    entries: dict[str, Any] = {_WEIGHTS: _averaged_copy(model_ema).state_dict()}
    if isinstance(model_ema, AveragedModel):
        entries[_COUNT] = int(model_ema.n_averaged)
    return entries


def load_average(model_ema: Any, checkpoint: Mapping[str, Any], source: object) -> None:
    """Load the checkpoint's average, or its model if it has none."""
    weights = checkpoint.get(_WEIGHTS) or checkpoint["model"]
    if isinstance(model_ema, EMA):
        model_ema.load_average(weights, num_updates=checkpoint.get(_COUNT))
        return
    load_state(_averaged_copy(model_ema), weights, strict=True, source=source)
    if isinstance(model_ema, AveragedModel):
        # At 0 its next update would replace the average.
        model_ema.n_averaged.fill_(checkpoint.get(_COUNT, 1))


def _averaged_copy(model_ema: Any) -> nn.Module:
    if not isinstance(model_ema, nn.Module):
        copy = getattr(model_ema, "ema", getattr(model_ema, "module", None))
    elif [name for name, _ in model_ema.named_children()] == ["module"]:
        copy = model_ema.module
    else:
        copy = model_ema
    if not isinstance(copy, nn.Module):
        raise TypeError(
            "model_ema must be a pyutils.EMA, one of timm's ModelEma classes or a module, "
            f"got {type(model_ema).__name__}"
        )
    return unwrap(copy)
