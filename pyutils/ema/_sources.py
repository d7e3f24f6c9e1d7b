"""Reads the averages that we and other libraries keep."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from pyutils._core.wrappers import unwrap


class Average(NamedTuple):
    weights: Mapping[str, Any]
    num_updates: int | None
    # Those of `decay`, `warmup`, `start_step` and `every` that the source records.
    schedule: Mapping[str, Any]


def averaged_module(source: object) -> nn.Module | None:
    """The copy of the model in timm's or torch's average. Any other module is its own."""
    copy = source
    if not isinstance(source, nn.Module):
        copy = getattr(source, "ema", getattr(source, "module", None))
    elif [name for name, _ in source.named_children()] == ["module"]:
        copy = source.module
    return unwrap(copy) if isinstance(copy, nn.Module) else None


def read_average(source: Any, parameters: Mapping[str, Tensor] | None = None) -> Average:
    """Read an average or its state. ``parameters`` name the lists of diffusers and torch_ema."""
    holder = source if hasattr(source, "state_dict") else averaged_module(source)
    state = source if holder is None else holder.state_dict()
    if not isinstance(state, Mapping):
        raise TypeError(f"weights must be a state dict, got {type(state).__name__}")
    if isinstance(state.get("shadows"), Mapping):
        raise ValueError("this is a PostHocEMA: give its snapshots to reconstruct_ema")
    if isinstance(state.get("shadow"), Mapping):
        return Average(state["shadow"], state.get("num_updates"), state)
    if isinstance(state.get("shadow_params"), Sequence):
        count = state.get("optimization_step", state.get("num_updates"))
        return Average(_name(state["shadow_params"], parameters or {}), count, _schedule(state))
    weights = {name: value for name, value in state.items() if name != "n_averaged"}
    return Average(weights, int(state["n_averaged"]) if "n_averaged" in state else None, {})


def _schedule(state: Mapping[str, Any]) -> dict[str, Any]:
    if "update_after_step" in state:  # diffusers
        lowest, power = state["min_decay"], state["power"] if state["use_ema_warmup"] else None
        warmup = (state["inv_gamma"], power, lowest) if lowest or power is not None else True
        decay, start_step = max(state["decay"], lowest), state["update_after_step"] + 1
        return {"decay": decay, "warmup": warmup, "start_step": start_step}
    if "num_updates" in state:  # torch_ema, which counts only to warm up
        return {
            "decay": state["decay"],
            "warmup": state["num_updates"] is not None,
            "start_step": 0,
        }
    return {"decay": state["decay"]} if "decay" in state else {}


def _name(tensors: Sequence[Tensor], parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
    for names in (parameters, trainable):
        if len(names) == len(tensors):
            return dict(zip(names, tensors, strict=True))
    raise ValueError(
        f"shadow_params has {len(tensors)} tensors, but the model has {len(parameters)} "
        f"parameters, of which {len(trainable)} are trainable"
    )
