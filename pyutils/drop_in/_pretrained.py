"""Loading a pretrained backbone into a model that has its own classifier."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyutils._core.paths import StrPath, as_path
from pyutils._core.wrappers import match_names, strip_prefixes
from pyutils.drop_in._loading import load_dict

# Where self-supervised methods keep the backbone. The earlier one wins a tie.
_OWN_PREFIXES = ("encoder.", "encoder_q.", "backbone.", "")
# A LightningModule usually keeps all of that under `model`.
_BACKBONE_PREFIXES = (*_OWN_PREFIXES, *(f"model.{prefix}" for prefix in _OWN_PREFIXES))


def load_pretrained_weights(
    model: nn.Module,
    pretrained_weights: StrPath,
    checkpoint_key: str | None,
    model_name: str | None = None,
    patch_size: int | None = None,
) -> None:
    """Load a backbone: everything but ``fc``, and the layers of ``head`` that the file cannot fill.

    If another weight is missing or has another shape, this raises and leaves the model as it was.

    Args:
        model: The model to fill.
        pretrained_weights: A file, whose names are bare or start with ``encoder.``, ``encoder_q.``
            or ``backbone.``, each also after ``model.``. With ``""`` the model keeps its weights.
        checkpoint_key: The entry that holds the weights, if the file has such an entry.
        model_name: How DINO's scripts ask for a download. None is made, so ``""`` then raises.
        patch_size: Likewise.

    Example:
        >>> torch.save({"teacher": nn.Linear(2, 2).state_dict(prefix="backbone.")}, "dino.pth")
        >>> pyutils.load_pretrained_weights(nn.Linear(2, 2), "dino.pth", "teacher")
        Loaded 2 pretrained tensors from dino.pth
    """
    path = as_path(pretrained_weights, "pretrained_weights")
    if pretrained_weights in ("", Path("")):
        if model_name is None and patch_size is None:
            print("No pretrained weights were asked for: the model keeps its own")
            return
        raise FileNotFoundError(
            f"Download the weights of {model_name} with patch size {patch_size} and give their "
            "path: pyutils downloads none"
        )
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
    # safetensors stores tied weights under one of their names.
    tied = {id(backbone[n]): v for n, v in found.items() if isinstance(backbone[n], torch.Tensor)}
    filled = {name: tied[id(own)] for name, own in backbone.items() if id(own) in tied} | found
    unfit = {n for n in backbone if n not in filled or _misfits(filled[n], backbone[n])}
    own_layers = {_layer(n) for n in unfit if _is_head(n) and not _is_optional(n)}
    found = {name: value for name, value in filled.items() if _layer(name) not in own_layers}
    missing = [n for n in backbone if n not in found and not _is_optional(n)]
    if found:  # Or else the file has nothing for this model, whatever its layers are called.
        missing = [name for name in missing if _layer(name) not in own_layers]
    if missing:
        raise RuntimeError(
            f"{path} lacks these weights of the model: {', '.join(missing)}. "
            f"With checkpoint_key={checkpoint_key!r} its names start {list(saved)[:5]}"
        )
    if misfits := [name for name, value in found.items() if _misfits(value, backbone[name])]:
        raise RuntimeError(f"{path} has other shapes than the model for: {', '.join(misfits)}")
    model.load_state_dict(found, strict=False)
    kept = f"; it has none that fit {', '.join(sorted(own_layers))}" if own_layers else ""
    print(f"Loaded {len(found)} pretrained tensors from {path}{kept}")


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _is_head(name: str) -> bool:
    return strip_prefixes(name).startswith("head.")


def _is_optional(name: str) -> bool:
    # Batch norm has always accepted weights from before it counted batches.
    return name.endswith("num_batches_tracked")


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
