"""Replacing and copying the values nested in what ``state_dict`` returns."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from pyutils._core.nested import KeyPath, map_by_path, map_nested
from pyutils._core.sharding import is_dtensor


def replace_leaves(tree: Any, values: Mapping[KeyPath, Any]) -> Any:
    return map_by_path(values.get, tree) if values else tree


def snapshot(tree: Any, *, pinned: bool = False) -> Any:
    """Return a copy, with its tensors on the CPU, that further training cannot change.

    ``pinned`` memory makes copies from a GPU quicker, and torch keeps it for the next time.
    """
    tied: dict[Hashable, torch.Tensor] = {}
    gpus: set[torch.device] = set()

    def copy_leaf(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
            return copy.deepcopy(value)
        if value.is_meta:
            return value
        if (key := memory_key(value)) not in tied:
            if overlaps := pinned and value.is_cuda and (is_dense(value) or is_dtensor(value)):
                gpus.add(value.device)
            tied[key] = value.detach().to("cpu", copy=True, non_blocking=overlaps)
        return tied[key]

    result = map_nested(copy_leaf, tree)
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
    return result


def memory_key(value: torch.Tensor) -> Hashable:
    """Return what the names of a tied weight have in common. Each has its own tensor object."""
    if is_dense(value):
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value)


def tied_names(state: Mapping[str, Any]) -> list[list[str]]:
    """Return the groups of names in a state dict that stand for one tensor."""
    names: dict[Hashable, list[str]] = {}
    for name, value in state.items():
        local = value.to_local() if is_dtensor(value) else value
        if is_dense(local) and local.numel():
            names.setdefault(memory_key(local), []).append(name)
    return [group for group in names.values() if len(group) > 1]


def is_dense(value: Any) -> bool:
    """Return whether ``value`` is an ordinary tensor, whose memory holds just its elements."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
        and not (value.is_conj() or value.is_neg())
    )
