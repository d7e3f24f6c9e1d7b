"""Putting saved state into models and optimizers."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from pyutils._core.wrappers import match_names, strip_prefixes

_OPTIMIZER_STATE = ("state", "param_groups")


def rename_for(model: nn.Module, state: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Give saved weights the wrapper prefixes of ``model``. Names with no match stay."""
    if not isinstance(state, Mapping):
        raise TypeError(f"saved weights must be a state dict, got a {type(state).__name__}")
    wanted = model.state_dict()
    new_names = {saved: name for name, saved in match_names(state, wanted).items()}
    renamed = OrderedDict((new_names.get(name, name), value) for name, value in state.items())
    if hasattr(state, "_metadata"):
        # Layers look up the version of their saved state by their path. Wrappers come first in
        # it, so the layer inside overwrites them.
        versions = {_bare_path(path): entry for path, entry in state._metadata.items()}
        renamed._metadata = {  # type: ignore[attr-defined]
            path: versions.get(_bare_path(path), {})
            for path in getattr(wanted, "_metadata", state._metadata)
        }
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


def load_optimizer(optimizer: Any, state: Any) -> None:
    """Load an optimizer's state, or raise and leave the optimizer as it was.

    Shapes are not compared, because `interpolate_optimizer` may be about to mend them.
    """
    groups = optimizer.param_groups
    before = {key: value for key, value in vars(optimizer).items() if key in _OPTIMIZER_STATE}
    try:
        optimizer.load_state_dict(state)
        # torch accepts the state of another algorithm, and fails only at the next step.
        lost = {
            name
            for old, new in zip(groups, optimizer.param_groups, strict=False)
            for name, default in getattr(optimizer, "defaults", {}).items()
            if name in old and name not in new and not isinstance(default, (bool, type(None)))
        }
        if lost:
            raise ValueError(
                f"the saved state has no {', '.join(sorted(lost))}, so it is not from a "
                f"{type(optimizer).__name__}"
            )
    except Exception:
        vars(optimizer).update(before)
        raise
