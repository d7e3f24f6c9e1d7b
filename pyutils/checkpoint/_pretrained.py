"""Loading a pretrained backbone into a model that has its own classifier."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pyutils._core.atomic import StrPath, as_path
from pyutils._core.wrappers import match_names, strip_prefixes
from pyutils.checkpoint._files import load_dict

# Where self-supervised methods keep the backbone. The earlier one wins a tie.
_BACKBONE_PREFIXES = ("encoder.", "encoder_q.", "backbone.", "")


def load_pretrained_weights(
    model: nn.Module, pretrained_weights: StrPath, checkpoint_key: str | None
) -> None:
    """Load everything but the ``fc`` layer from a file, or from its entry ``checkpoint_key``.

    The saved names may be bare or start with ``encoder.``, ``encoder_q.`` or ``backbone.``.
    If a weight is missing or has another shape, this raises and leaves the model as it was.
    """
    path = as_path(pretrained_weights, "pretrained_weights")
    if not path.is_file():
        message = f"No pretrained weights at {str(pretrained_weights)!r}: the model keeps its own"
        print(message)
        warnings.warn(message, stacklevel=2)
        return
    saved = load_dict(path)
    if checkpoint_key is not None and checkpoint_key in saved:
        saved = saved[checkpoint_key]
        if not isinstance(saved, Mapping):
            raise ValueError(
                f"checkpoint_key={checkpoint_key!r} must name a state dict in {path}, "
                f"but names a {type(saved).__name__}"
            )

    backbone = {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if not strip_prefixes(name).startswith("fc.")
    }
    found = max((_weights_under(prefix, saved, backbone) for prefix in _BACKBONE_PREFIXES), key=len)
    # Batch norm has always accepted weights from before it counted batches.
    missing = [n for n in backbone if n not in found and not n.endswith("num_batches_tracked")]
    if missing:
        raise RuntimeError(
            f"{path} lacks these weights of the model: {', '.join(missing)}. "
            f"With checkpoint_key={checkpoint_key!r} its names start {list(saved)[:5]}"
        )
    if misfits := [name for name, value in found.items() if _misfits(value, backbone[name])]:
        raise RuntimeError(f"{path} has other shapes than the model for: {', '.join(misfits)}")
    model.load_state_dict(found, strict=False)
    print(f"Loaded {len(found)} pretrained tensors from {path}")


def _weights_under(prefix: str, saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict:
    inner = {
        bare.removeprefix(prefix): value
        for name, value in saved.items()
        if isinstance(name, str) and (bare := strip_prefixes(name)).startswith(prefix)
    }
    return {name: inner[match] for name, match in match_names(inner, wanted).items()}


def _misfits(saved: Any, own: Any) -> bool:
    if not isinstance(own, torch.Tensor) or nn.parameter.is_lazy(own):
        return False
    return getattr(saved, "shape", None) != own.shape
