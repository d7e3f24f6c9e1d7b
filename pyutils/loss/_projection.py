"""Logits in closed form, and the operations under which that form holds.

Between its head and its loss a model may reshape, slice, scale, cap and cast the logits. Following
those steps as they happen takes the place of a table of architectures.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyutils._core.torch_compat import ORDINARY_TYPES


class Projection(NamedTuple):
    """``scale * linear(hidden, weight, bias)``, or with a ``cap``, ``cap * tanh`` of that."""

    hidden: Tensor  # has its features where the logits have their classes
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    class_dim: int = -1  # counts from the end
    scale: float = 1.0
    cap: float | None = None
    unflattened: tuple[int, ...] | None = None  # the shape of the tokens before a reshape

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.hidden.shape)
        shape[self.class_dim] = self.weight.shape[0]
        return tuple(shape)

    def times(self, factor: float | Tensor) -> "Projection":
        """Fold ``scale`` and ``factor`` into the hidden states and the bias."""
        factor = self.scale * factor
        if not isinstance(factor, Tensor) and abs(factor - 1) < 1e-12:
            return self._replace(scale=1.0)
        bias = None if self.bias is None else self.bias * factor
        return self._replace(hidden=self.hidden * factor, bias=bias, scale=1.0)


# Each rule takes the function that was called and its other arguments. None means no closed form.
Rule = Callable[..., Projection | None]


def _reshape(logits: Projection, function: Any, *args: Any, **kwargs: Any) -> Projection | None:
    like = function(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args, **kwargs)
    if logits.class_dim != -1 or (like.shape[-1:], like.dtype) != (logits.shape[-1:], logits.dtype):
        return None
    hidden = logits.hidden.reshape(*like.shape[:-1], logits.hidden.shape[-1])
    return logits._replace(hidden=hidden, unflattened=logits.unflattened or logits.shape[:-1])


def _permute(logits: Projection, function: Any, *args: Any, **kwargs: Any) -> Projection:
    marked = [1] * logits.hidden.ndim
    marked[logits.class_dim] = 2
    moved = list(function(torch.empty(marked, device="meta"), *args, **kwargs).shape)
    hidden = function(logits.hidden, *args, **kwargs)
    return logits._replace(hidden=hidden, class_dim=moved.index(2) - len(moved), unflattened=None)


def _index(logits: Projection, function: Any, index: Any) -> Projection | None:
    parts = index if isinstance(index, tuple) else (index,)
    used = [_dims_used(part) for part in parts]
    if logits.class_dim != -1 or not parts or -1 in used:
        return None
    logits = logits._replace(unflattened=None)
    if sum(used) < logits.hidden.ndim and not any(part is ... for part in parts[:-1]):
        return logits._replace(hidden=logits.hidden[parts])
    if not isinstance(classes := parts[-1], slice):
        return None
    if classes != slice(None):
        bias = None if logits.bias is None else logits.bias[classes]
        logits = logits._replace(weight=logits.weight[classes], bias=bias)
    return logits._replace(hidden=logits.hidden[(*parts[:-1], slice(None))])


def _dims_used(part: Any) -> int:
    """How many dimensions one part of an index selects from, or -1 if that is not known."""
    if isinstance(part, Tensor):
        return {torch.bool: part.ndim, torch.int64: 1}.get(part.dtype, -1)
    return 0 if part is None or part is ... else 1 if type(part) in (int, slice) else -1


def _cast(logits: Projection, function: Any, *args: Any, **kwargs: Any) -> Projection | None:
    sample = logits.hidden.new_empty([0] * logits.hidden.ndim, dtype=logits.dtype)
    like = function(sample, *args, **kwargs)
    if not (isinstance(like, Tensor) and like.is_floating_point() and like.device == sample.device):
        return None
    return logits._replace(dtype=like.dtype)


def _multiply(logits: Projection, function: Any, factor: Any = None, **kwargs: Any) -> Any:
    if kwargs:
        return None
    if isinstance(factor, (int, float)) and 0 < abs(factor) < math.inf:
        if logits.cap is None:
            return logits._replace(scale=logits.scale * factor)
        return logits._replace(cap=logits.cap * factor)
    if _is_operand(logits, factor) and factor.numel() == 1:
        return _promoted(logits.times(factor.reshape(())), factor)
    return None


def _divide(logits: Projection, function: Any, divisor: Any = None, **kwargs: Any) -> Any:
    if _is_operand(logits, divisor) or (isinstance(divisor, (int, float)) and divisor):
        return _multiply(logits, function, 1 / divisor, **kwargs)
    return None


def _add(logits: Projection, function: Any, term: Any = None, **kwargs: Any) -> Any:
    if kwargs or logits.class_dim != -1 or not _is_operand(logits, term):
        return None
    if term.shape[-1:] != (term.numel(),) or term.numel() != logits.weight.shape[0]:
        return None
    logits, row = logits.times(1.0), term.flatten().to(logits.weight.dtype)
    return _promoted(logits._replace(bias=row if logits.bias is None else logits.bias + row), term)


def _is_operand(logits: Projection, other: Any) -> bool:
    """Whether ``other`` is a tensor that may be folded into the layer."""
    if logits.cap is not None or type(other) not in ORDINARY_TYPES:
        return False
    return other.is_floating_point() and other.ndim <= logits.hidden.ndim


def _promoted(logits: Projection, other: Tensor) -> Projection:
    dtype = torch.promote_types(logits.dtype, other.dtype) if other.ndim else logits.dtype
    return logits._replace(dtype=dtype)


def _tanh(logits: Projection, function: Any, **kwargs: Any) -> Projection | None:
    return None if kwargs or logits.cap is not None else logits._replace(cap=1.0)


_NAMES: dict[Rule, str] = {
    _reshape: "view reshape flatten unflatten squeeze unsqueeze",
    _permute: "transpose permute movedim swapaxes",
    _index: "__getitem__",
    _cast: "to type type_as float double half bfloat16 contiguous clone",
    _multiply: "mul __mul__ __rmul__",
    _divide: "div true_divide __truediv__",
    _add: "add __add__ __radd__",
    _tanh: "tanh",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
