"""Putting saved state into models, whichever wrappers it was saved through."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from pyutils._core.torch_compat import LAYER_VERSIONS
from pyutils._core.wrappers import match_names, strip_prefixes


def rename_for(model: nn.Module, state: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Give saved weights the wrapper prefixes of ``model``. Names with no match stay."""
    if not isinstance(state, Mapping):
        raise TypeError(f"saved weights must be a state dict, got a {type(state).__name__}")
    wanted = model.state_dict()
    new_names = {saved: name for name, saved in match_names(state, wanted).items()}
    renamed = OrderedDict((new_names.get(name, name), value) for name, value in state.items())
    if (saved := getattr(state, LAYER_VERSIONS, None)) is not None:
        # Layers look up the version of their saved state by their path. Wrappers come first in
        # it, so the layer inside overwrites them.
        bare = {_bare_path(path): entry for path, entry in saved.items()}
        paths = getattr(wanted, LAYER_VERSIONS, saved)
        setattr(renamed, LAYER_VERSIONS, {path: bare.get(_bare_path(path), {}) for path in paths})
    return renamed


def _bare_path(path: str) -> str:
    return strip_prefixes(f"{path}." if path else "")


def load_state(target: Any, state: Any, *, strict: bool, source: object) -> Any:
    """Call ``load_state_dict``, with ``strict`` if it takes that, and return its result."""
    if not isinstance(target, nn.Module):
        return _call_load(target, state, strict)
    renamed = rename_for(target, state)
    result = _call_load(target, renamed, strict)
    if renamed and _nothing_matched(renamed, target, result):
        raise RuntimeError(
            f"None of the weights in {source} belongs to this {type(target).__name__}: their names "
            f"start {list(state)[:3]}, and the model's start {list(target.state_dict())[:3]}"
        )
    return result


def _call_load(target: Any, state: Any, strict: bool) -> Any:
    # A signature cannot tell, since wrappers pass on their keywords to objects of either kind.
    try:
        return target.load_state_dict(state, strict=strict)
    except TypeError as error:
        if "unexpected keyword argument 'strict'" not in str(error):
            raise
    return target.load_state_dict(state)


def _nothing_matched(state: Mapping[str, Any], model: nn.Module, result: Any) -> bool:
    # Load hooks may have taken weights under other names, so the result has the last word.
    unexpected = getattr(result, "unexpected_keys", ())
    return len(unexpected) >= len(state) and state.keys().isdisjoint(model.state_dict())
