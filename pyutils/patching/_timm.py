"""timm's two losses, and its two averages that loop over state dicts."""

import operator
import weakref
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from pyutils.ema import Route
from pyutils.patching import _kernels
from pyutils.patching._kernels import UNUSUAL
from pyutils.patching._replacement import Declined, Replacement

_NO_CLASS = -(2**63)  # timm ignores none, so that a target of -100 is an error

_routes: weakref.WeakKeyDictionary[nn.Module, tuple[list[str], Route]] = weakref.WeakKeyDictionary()
_reasons: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _loss(x: Tensor, target: Tensor, is_soft: bool, smoothing: float = 0.0) -> Tensor:
    if torch.jit.is_tracing() or not (isinstance(x, Tensor) and isinstance(target, Tensor)):
        raise Declined(_kernels.TRACED)
    _kernels.require_size(x)
    if x.dim() != 2 or target.is_floating_point() != is_soft:
        raise Declined(UNUSUAL)
    return _kernels.loss(x, target, ignore_index=_NO_CLASS, label_smoothing=smoothing)


def _label_smoothing(self: Any, x: Tensor, target: Tensor) -> Tensor:
    if isinstance(self.smoothing, Tensor) or self.confidence != 1 - self.smoothing:
        raise Declined(UNUSUAL)
    return _loss(x, target, False, self.smoothing)


def _soft_target(self: Any, x: Tensor, target: Tensor) -> Tensor:
    return _loss(x, target, True)


def _state(model: nn.Module) -> dict[str, Tensor]:
    """``model.state_dict()``, which on a GPU takes longer than the whole update."""
    if model in _routes:
        names, route = _routes[model]
        if (tensors := route.follow()) is not None:
            return dict(zip(names, tensors, strict=True))
    state = model.state_dict(keep_vars=True)
    route = _kernels.or_decline(Route, model, list(state))
    tensors = route.follow()
    if tensors is None or not all(map(operator.is_, tensors, state.values())):
        raise Declined("a state dict that holds more than the model's own tensors")
    _routes[model] = list(state), route
    return state


def _update(averages: list[Tensor], tensors: list[Tensor], decay: float, may_move: bool) -> None:
    if len(averages) != len(tensors) or NoneType in set(map(type, averages + tensors)):
        raise Declined(UNUSUAL)
    _kernels.check_pairs(averages, tensors, may_move)
    integers = [i for i, average in enumerate(averages) if not average.is_floating_point()]
    _kernels.check_dtypes(average for average in averages if average.is_floating_point())

    def blend(average: Tensor, tensor: Tensor) -> Tensor:
        return (average * decay + (1.0 - decay) * tensor.to(average.device)).to(average.dtype)

    # timm averages integers too, and truncates. The kernel copies them, so it gets the results.
    old, new = [averages[i] for i in integers], [tensors[i] for i in integers]
    if len({(t.shape, t.dtype, t.get_device()) for t in old + new}) == 1:  # BatchNorm's counters
        results: Iterable[Tensor] = blend(torch.stack(old), torch.stack(new)).unbind()
    else:
        results = map(blend, old, new)
    for index, result in zip(integers, results, strict=True):
        tensors[index] = result
    _kernels.average_(averages, tensors, decay)


def _asks_once(update: Callable[[Any, nn.Module], None]) -> Callable[[Any, nn.Module], None]:
    """An average that was left to timm stays there, so that it pays for the checks only once."""

    def remembering(self: Any, model: nn.Module) -> None:
        if self in _reasons:
            raise Declined(_reasons[self])
        try:
            update(self, model)
        except Declined as reason:
            if str(reason) != _kernels.TRACED:
                _reasons[self] = str(reason)
            raise

    return remembering


@_asks_once
def _update_by_name(self: Any, model: nn.Module) -> None:
    prefix = "module." if hasattr(model, "module") and not self.ema_has_module else ""
    averages, state = _state(self.ema), _state(model)
    tensors: list[Any] = [state.get(prefix + name) for name in averages]
    _update(list(averages.values()), tensors, self.decay, bool(self.device))


@_asks_once
def _update_in_order(self: Any, model: nn.Module) -> None:
    if getattr(self._update, "__qualname__", None) != "ModelEmaV2._update":
        raise Declined("a subclass with its own _update")
    averages, tensors = list(_state(self.module).values()), list(_state(model).values())
    _update(averages, tensors, self.decay, self.device is not None)


_LOSSES, _AVERAGES = "timm.loss.cross_entropy", "timm.utils.model_ema"
# The code is the same from 0.4.12 to 1.0.32.
REPLACEMENTS = [
    Replacement(_LOSSES, "LabelSmoothingCrossEntropy.forward", _label_smoothing, "f3ce2ac5"),
    Replacement(_LOSSES, "SoftTargetCrossEntropy.forward", _soft_target, "bbcf64f3"),
    Replacement(_AVERAGES, "ModelEma.update", _update_by_name, "9f3fb3f3"),
    Replacement(
        _AVERAGES, "ModelEmaV2.update", _update_in_order, "c85f467d", ("ModelEmaV2._update",)
    ),
]
