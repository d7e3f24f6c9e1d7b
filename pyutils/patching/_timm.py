"""timm's two losses, and the two moving averages that loop over state dicts."""

import functools
import operator
import weakref
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pyutils._core.torch_compat import own_buffers, own_children, own_parameters
from pyutils.patching import _kernels
from pyutils.patching._kernels import UNUSUAL
from pyutils.patching._replacement import Declined, Replacement

_NO_CLASS = -(2**63)  # timm ignores none, so that a target of -100 is an error
# For each model: the dicts in which its layers keep things, what those held, and its state dict.
_states: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
# An average that was left to timm stays there, so that it pays for the checks only once.
_reasons: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _is_small(self: Any, x: Any, target: Any) -> bool:
    return _kernels.is_small(x)


def _loss(x: Any, target: Any, is_soft: bool, smoothing: Any = 0.0) -> Tensor:
    are_tensors = torch.is_tensor(x) and torch.is_tensor(target)
    if not are_tensors or x.dim() != 2 or target.is_floating_point() != is_soft:
        raise Declined(UNUSUAL)
    return _kernels.loss(x, target, ignore_index=_NO_CLASS, label_smoothing=smoothing)


def _label_smoothing(self: Any, x: Tensor, target: Tensor) -> Tensor:
    if type(self.smoothing) is not float or self.confidence != 1 - self.smoothing:
        raise Declined(UNUSUAL)
    return _loss(x, target, False, self.smoothing)


def _soft_target(self: Any, x: Tensor, target: Tensor) -> Tensor:
    return _loss(x, target, True)


def _state(model: nn.Module) -> dict[str, Tensor]:
    """``model.state_dict()``, which on a GPU takes longer than the whole update."""
    tables, held, state = _states.get(model, ((), [], None))
    now = list(chain.from_iterable(map(dict.values, tables)))
    if state is None or len(now) != len(held) or not all(map(operator.is_, now, held)):
        state = model.state_dict(keep_vars=True)
        tables = [
            own(m) for m in model.modules() for own in (own_parameters, own_buffers, own_children)
        ]
        held = _kernels.or_decline(list, chain.from_iterable(map(dict.values, tables)))
        if not set(map(id, state.values())) <= set(map(id, held)):
            raise Declined("a state dict that holds more than the model's own tensors")
        _states[model] = tables, held, state
    return state


def _blend(averages: list[Tensor], tensors: list[Tensor], decay: float, may_move: bool) -> None:
    integers = [i for i, average in enumerate(averages) if average.dtype not in _kernels.WIDE]
    old = [averages[i] for i in integers]
    if any(map(Tensor.is_floating_point, old)):
        raise Declined(_kernels.NARROW)
    _kernels.check_pairs(averages, tensors, may_move)

    def blend(average: Tensor, tensor: Tensor) -> Tensor:
        return (average * decay + (1.0 - decay) * tensor.to(average.device)).to(average.dtype)

    # timm averages integers too, and truncates. The kernel copies them, so it gets the results.
    new = [tensors[i] for i in integers]
    are_alike = len(set(map(operator.attrgetter("shape", "dtype", "device"), old + new))) == 1
    results = (
        blend(torch.stack(old), torch.stack(new)).unbind() if are_alike else map(blend, old, new)
    )
    for index, result in zip(integers, results, strict=True):
        tensors[index] = result
    _kernels.average_(averages, tensors, decay)


def _update(self: Any, model: nn.Module) -> None:
    if self in _reasons:
        raise Declined(_reasons[self])
    try:
        if hasattr(self, "ema_has_module"):  # ModelEma pairs tensors by name, and V2 by order.
            prefix = "module." if hasattr(model, "module") and not self.ema_has_module else ""
            averages, state = _state(self.ema), _state(model)
            tensors = _kernels.or_decline(lambda: [state[prefix + name] for name in averages])
        elif getattr(self._update, "__qualname__", None) == "ModelEmaV2._update":
            averages, tensors = _state(self.module), list(_state(model).values())
        else:
            raise Declined("a subclass with its own _update")
        _blend(list(averages.values()), tensors, self.decay, bool(self.device))
    except Declined as reason:
        _reasons[self] = str(reason)
        raise


_of_loss = functools.partial(Replacement, "timm.loss.cross_entropy", is_small=_is_small)
_AVERAGES = "timm.utils.model_ema"
# The code is the same from 0.4.12 to 1.0.32.
REPLACEMENTS = [
    _of_loss("LabelSmoothingCrossEntropy.forward", _label_smoothing, "f3ce2ac5"),
    _of_loss("SoftTargetCrossEntropy.forward", _soft_target, "bbcf64f3"),
    Replacement(_AVERAGES, "ModelEma.update", _update, "9f3fb3f3"),
    Replacement(_AVERAGES, "ModelEmaV2.update", _update, "c85f467d", ("ModelEmaV2._update",)),
]
