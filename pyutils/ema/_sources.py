"""Reads the averages that other libraries keep."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn


def read_average(
    source: Mapping[str, Any] | nn.Module, parameters: Mapping[str, nn.Parameter]
) -> tuple[Mapping[str, Any], int | None]:
    """Return the source's tensors by name, and how many updates it has had, if it says."""
    weights = source.state_dict() if isinstance(source, nn.Module) else source
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a state dict, got {type(weights).__name__}")
    if isinstance(weights.get("shadow"), Mapping):  # our own
        return weights["shadow"], weights.get("num_updates")
    if isinstance(weights.get("shadow_params"), Sequence):  # diffusers' EMAModel
        return _name(weights["shadow_params"], parameters), weights.get("optimization_step")
    if "n_averaged" in weights:  # torch's AveragedModel
        tensors = {name: value for name, value in weights.items() if name != "n_averaged"}
        return tensors, int(weights["n_averaged"])
    return weights, None


def _name(tensors: Sequence[Tensor], parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
    for names in (parameters, trainable):
        if len(names) == len(tensors):
            return dict(zip(names, tensors, strict=True))
    raise ValueError(
        f"shadow_params has {len(tensors)} tensors, but the model has {len(parameters)} "
        f"parameters, of which {len(trainable)} are trainable"
    )
