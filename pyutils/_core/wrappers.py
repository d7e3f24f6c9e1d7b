"""Seeing through DDP, DataParallel, ``torch.compile`` and activation checkpointing."""

from collections.abc import Iterable

from torch import nn

# These two can wrap any submodule, and nobody gives a layer such a name.
_INNER_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside any wrappers. A layer that is merely named ``module`` stays."""
    while True:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            model = model.module
        elif names := [name for name in _INNER_WRAPPERS if name in dict(model.named_children())]:
            model = getattr(model, names[0])
        else:
            return model


def strip_prefixes(name: str) -> str:
    """Return a parameter's name without the parts that wrappers add."""
    *path, leaf = name.split(".")
    path = [part for part in path if part not in _INNER_WRAPPERS]
    while path and path[0] == "module":
        del path[0]
    return ".".join([*path, leaf])


def strip_inner_wrappers(name: str) -> str:
    """Like `strip_prefixes` for a model that is unwrapped, where ``module`` is a layer's name."""
    return ".".join(part for part in name.split(".") if part not in _INNER_WRAPPERS)


def match_names(saved: Iterable[str], wanted: Iterable[str]) -> dict[str, str]:
    """Map each wanted name to the saved name of the same tensor; leave out those with none."""
    saved_groups = _group_by_bare_name(saved)
    matches: dict[str, str] = {}
    for bare, names in _group_by_bare_name(wanted).items():
        candidates = saved_groups.get(bare, [])
        if len(candidates) == len(names):
            matches.update(zip(names, candidates, strict=True))
        else:
            matches.update((name, name) for name in names if name in candidates)
    return matches


def _group_by_bare_name(names: Iterable[str]) -> dict[str, list[str]]:
    # A model with its own layer called `module` can have `w` beside `module.w`. A wrapper
    # lengthens both alike, so ordering by depth still pairs them correctly.
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: name.count(".")):
        groups.setdefault(strip_prefixes(name), []).append(name)
    return groups
