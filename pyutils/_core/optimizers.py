"""Saving and loading optimizers, with the checks that ``load_state_dict`` leaves out."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pyutils._core.interpolate import can_resize, is_moment
from pyutils._core.nested import KeyPath, leaves_by_path, map_by_path
from pyutils._core.warnings import warn
from pyutils._core.wrappers import strip_prefixes

Shapes = Sequence[tuple[int, ...] | None]

_PER_PARAMETER = ("params", "param_names")


def parameters(optimizer: Any) -> Iterator[Any]:
    return (param for group in optimizer.param_groups for param in group["params"])


def shapes_to_record(optimizer: Optimizer) -> Shapes | None:
    """Return the parameters' shapes, unless the optimizer's own state will show them."""
    if _has_moments_like_parameters(optimizer):
        return None
    return [_shape(param) for param in parameters(optimizer)]


def load_optimizer(optimizer: Any, state: Any, shapes: Shapes | None = None) -> None:
    """Load an optimizer's state, or raise and leave the optimizer as it was.

    ``shapes`` is what `shapes_to_record` returned when the state was saved.
    """
    groups = optimizer.param_groups
    undo = undo_by_reference(optimizer)
    try:
        if is_zero(optimizer):
            _load_partition(optimizer, state)
        else:
            optimizer.load_state_dict(state)
        _check_algorithm(optimizer, groups)
        # Afterwards, because a load hook may have put the state in another order.
        _check_names(groups, optimizer.param_groups)
        resized = _check_shapes(optimizer, shapes)
        _keep_live_settings(groups, optimizer.param_groups)
        if resized:
            warn(
                f"The optimizer's saved state has other sizes than its parameters ({resized[0]}). "
                "Call interpolate_optimizer before its next step.",
            )
    except BaseException:
        undo()
        raise


def undo_by_reference(optimizer: Any) -> Callable[[], None]:
    """Return what undoes torch's ``load_state_dict``, which replaces the state and copies none."""
    holders = [optimizer, _inner(optimizer)]
    before = [
        {key: value for key, value in vars(holder).items() if key in ("state", "param_groups")}
        for holder in holders
    ]
    settings = [(tensor, tensor.detach().clone()) for tensor in _tensor_settings(optimizer)]

    @torch.no_grad()
    def undo() -> None:
        for holder, attributes in zip(holders, before, strict=True):
            vars(holder).update(attributes)
        for tensor, value in settings:
            tensor.copy_(value)

    return undo


def is_zero(item: object) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(item, getattr(module, "ZeroRedundancyOptimizer", ()))


def partition_state(optimizer: Any) -> dict[str, Any]:
    """Return this rank's part of a ZeRO optimizer's state, numbered as the whole would be."""
    if not isinstance(local := getattr(optimizer, "optim", None), Optimizer):
        raise TypeError("a ZeroRedundancyOptimizer with overlap_with_ddp=True cannot be saved")
    numbered = enumerate(parameters(optimizer))
    state = {index: local.state[param] for index, param in numbered if param in local.state}
    return {"state": state, "param_groups": Optimizer.state_dict(optimizer)["param_groups"]}


def _load_partition(optimizer: Any, state: Mapping[str, Any]) -> None:
    Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": state["param_groups"]})
    local = optimizer.optim
    indices = {param: index for index, param in enumerate(parameters(optimizer))}
    own = enumerate(indices[param] for param in parameters(local))
    groups = zip(state["param_groups"], local.state_dict()["param_groups"], strict=True)
    local.load_state_dict(
        {
            "state": {i: state["state"][index] for i, index in own if index in state["state"]},
            "param_groups": [{**saved, "params": group["params"]} for saved, group in groups],
        }
    )


def _inner(optimizer: Any) -> Any:
    """Return the optimizer inside a wrapper such as ZeRO, LARC or accelerate's, or else itself."""
    inside = (vars(optimizer).get(name) for name in ("optim", "optimizer"))
    return next((item for item in inside if isinstance(item, Optimizer)), optimizer)


def _check_names(old_groups: list[dict[str, Any]], new_groups: list[dict[str, Any]]) -> None:
    for old, new in zip(old_groups, new_groups, strict=False):
        for own, saved in zip(old.get("param_names", ()), new.get("param_names", ()), strict=False):
            if strip_prefixes(own) != strip_prefixes(saved):
                raise ValueError(f"the state of {saved!r} is in the place of {own!r}")


def _check_shapes(optimizer: Any, shapes: Shapes | None) -> list[str]:
    """Raise if the state is of other parameters. Describe those that only need resizing."""
    resized = []
    states = getattr(_inner(optimizer), "state", {})
    trusts_moments = _has_moments_like_parameters(optimizer)
    recorded = dict(enumerate(shapes or ()))
    for index, param in enumerate(parameters(optimizer)):
        if not isinstance(state := states.get(param), Mapping) or not state:
            continue
        moment = next((tuple(v.shape) for key, v in state.items() if is_moment(key, v)), None)
        old, new = recorded.get(index, moment if trusts_moments else None), _shape(param)
        if old is not None and new not in (None, old, moment):
            misfit = f"parameter {index} has shape {new}, but its state was saved for {old}"
            if moment is None or not can_resize(old, tuple(param.shape)):
                raise ValueError(f"{misfit}; are the parameters in another order?")
            resized.append(misfit)
    return resized


def _has_moments_like_parameters(optimizer: Any) -> bool:
    # Other libraries use the same names for low-rank or per-layer statistics.
    kind = type(_inner(optimizer))
    is_torchs = kind.__module__.startswith("torch.optim.")
    return is_torchs and kind not in (torch.optim.Adafactor, torch.optim.LBFGS)


def _shape(param: Any) -> tuple[int, ...] | None:
    return None if torch.nn.parameter.is_lazy(param) else tuple(param.shape)


def _check_algorithm(optimizer: Any, old_groups: list[dict[str, Any]]) -> None:
    # torch accepts the state of another algorithm, and fails only at the next step.
    lost = {
        name
        for old, new in zip(old_groups, optimizer.param_groups, strict=False)
        for name, default in getattr(optimizer, "defaults", {}).items()
        if name in old and name not in new and not isinstance(default, (bool, type(None)))
    }
    if lost:
        raise ValueError(
            f"the saved state has no {', '.join(sorted(lost))}, so it is not from a "
            f"{type(optimizer).__name__}"
        )


@torch.no_grad()
def _keep_live_settings(old_groups: list[dict[str, Any]], new_groups: list[dict[str, Any]]) -> None:
    """Put loaded values into the tensors, such as a rate, that a CUDA graph may hold."""
    filled: set[int] = set()

    def into_live(path: KeyPath, value: Any) -> Any:
        tensor = live.get(path)
        if not isinstance(tensor, Tensor) or not isinstance(value, (Tensor, int, float)):
            return value
        loaded = torch.as_tensor(value, dtype=tensor.dtype, device=tensor.device)
        if loaded.numel() != tensor.numel():
            return value
        loaded = loaded.reshape(tensor.shape)
        if id(tensor) in filled and not torch.equal(tensor, loaded):
            return loaded  # These groups share one tensor, which the saved ones did not.
        filled.add(id(tensor))
        return tensor.copy_(loaded)

    for old, new in zip(old_groups, new_groups, strict=False):
        live = dict(leaves_by_path(_settings(old)))
        if any(isinstance(value, Tensor) for value in live.values()):
            new.update(map_by_path(into_live, _settings(new)))
        if "param_names" in old:
            new["param_names"] = old["param_names"]


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _PER_PARAMETER}


def _tensor_settings(optimizer: Any) -> list[Tensor]:
    settings = leaves_by_path([_settings(group) for group in optimizer.param_groups])
    return [value for _, value in settings if isinstance(value, Tensor)]
