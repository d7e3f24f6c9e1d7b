"""Replacing and copying the values nested in what ``state_dict`` returns."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from pyutils._core.nested import KeyPath, map_by_path, map_nested


def replace_leaves(tree: Any, values: Mapping[KeyPath, Any]) -> Any:
    return map_by_path(values.get, tree) if values else tree


def snapshot(tree: Any) -> Any:
    """Return a copy, with its tensors on the CPU, that further training cannot change."""
    tied: dict[Hashable, torch.Tensor] = {}

    def copy_leaf(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
            return copy.deepcopy(value)
        if value.is_meta:
            return value
        key: Hashable = id(value)
        if is_dense(value):
            # A state dict has a separate tensor object for each name of a tied weight.
            key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if key not in tied:
            tied[key] = value.detach().to("cpu", copy=True)
        return tied[key]

    return map_nested(copy_leaf, tree)


def is_dense(value: Any) -> bool:
    """Return whether ``value`` is an ordinary tensor, whose memory holds just its elements."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
        and not (value.is_conj() or value.is_neg())
    )
