"""Leaving frozen parameters out of a checkpoint, and checking on restore that they are the same.

Values are compared by digest, because a teacher's update through ``.data`` leaves no other trace.
A sharded parameter is gathered for it, so every function here is a collective under FSDP2.
"""

import copy
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyutils._core.serialization import DamagedCheckpointError
from pyutils._core.sharding import is_dtensor
from pyutils._core.wrappers import match_names
from pyutils.checkpoint._catalog import list_directory
from pyutils.checkpoint._digests import digests
from pyutils.checkpoint._manifest import Manifest
from pyutils.checkpoint._ranks import load_rank_file
from pyutils.checkpoint._tree import is_dense

# By a weight's name in the state dict.
Digests = dict[str, str]


def frozen_digests(
    model: nn.Module, state: Mapping[str, Any], among: Collection[str] | None = None
) -> Digests:
    """Return the digests of the parameters in ``state`` that need no gradient."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    matches = match_names(parameters, state if among is None else state.keys() & among)
    frozen = [n for n in state if n in matches and not parameters[matches[n]].requires_grad]
    return _digests_of({name: state[name] for name in frozen})


def maybe_trained(directory: Path, rank: int, frozen: Mapping[str, Digests]) -> dict[str, set[str]]:
    """Return the frozen parameters that the newest checkpoint stores, or knows with other values.

    They may have been trained and then frozen, and pruning would delete their only copy.
    """
    for entry in list_directory(directory).finished:
        path = directory / entry.name
        try:
            saved_size = Manifest.read(path).world_size
            contents = load_rank_file(path, rank if rank < saved_size else 0, mmap=True)
        except (DamagedCheckpointError, FileNotFoundError):
            continue
        except pickle.UnpicklingError:  # There is no telling what it stores.
            return {name: set(own) for name, own in frozen.items()}
        found = {}
        for name, own in frozen.items():
            left_out = contents.get("frozen", {}).get(name, {})
            matches = match_names([*contents["objects"].get(name, ()), *left_out], own)
            found[name] = {key for key, saved in matches.items() if left_out.get(saved) != own[key]}
        return found
    return {}


def without(state: Any, names: Collection[str]) -> Any:
    """Return a state dict less some names, with its layers' versions."""
    result = copy.copy(state)
    for name in names:
        del result[name]
    return result


def compare(live: Mapping[str, Any], left_out: Digests) -> tuple[dict[str, Any], list[str]]:
    """Return the live values of what was left out, and the names of those that differ."""
    values = {name: live[found] for name, found in match_names(live, left_out).items()}
    found = _digests_of({name: values[name] for name in sorted(values)})
    return values, [name for name, digest in left_out.items() if found.get(name) != digest]


def mismatch_error(name: str, differing: list[str], directory: Path) -> RuntimeError:
    more = f" and {len(differing) - 3} more" if len(differing) > 3 else ""
    return RuntimeError(
        f"Cannot restore {name!r} from {directory}: it was saved with frozen=False, and the frozen "
        f"parameters {', '.join(differing[:3])}{more} now differ from those that it left out. "
        "Load the same pretrained weights, in the same dtype, before restoring."
    )


def _digests_of(values: Mapping[str, Any]) -> Digests:
    gathered = ((name, _gather(value)) for name, value in values.items())
    return digests((name, value) for name, value in gathered if is_dense(value))


def _gather(value: Any) -> Any:
    if not is_dtensor(value) or value.is_meta:
        return value
    with torch.no_grad():
        return value.to(value.device_mesh.device_type).full_tensor()
