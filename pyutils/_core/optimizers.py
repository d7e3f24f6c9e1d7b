"""Saving and loading optimizers, with the checks that ``load_state_dict`` leaves out."""

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pyutils._core.interpolate import can_resize, is_moment
from pyutils._core.nested import KeyPath, leaves_by_path, map_by_path
from pyutils._core.torch_compat import runs_step_hooks
from pyutils._core.wrappers import strip_prefixes

Shapes = Sequence[tuple[int, ...] | None]

_PER_PARAMETER = ("params", "param_names")


def parameters(optimizer: Any) -> Iterator[Any]:
    return (param for group in optimizer.param_groups for param in group["params"])


def wrapped_optimizers(wrapper: Any, seen: Collection[int] = ()) -> list[Optimizer]:
    """Return the outermost optimizers inside ``wrapper`` whose steps run hooks."""
    seen = {*seen, id(wrapper)}
    found = []
    for attribute in vars(wrapper).values():
        values = attribute.values() if isinstance(attribute, dict) else attribute
        for value in values if isinstance(attribute, (dict, list, tuple)) else [attribute]:
            if isinstance(value, Optimizer) and id(value) not in seen:
                found += [value] if runs_step_hooks(value) else wrapped_optimizers(value, seen)
    return list(dict.fromkeys(found))


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside a wrapper such as ZeRO, LARC or accelerate's, or else itself."""
    inside = wrapped_optimizers(optimizer)
    return unwrap_optimizer(inside[0]) if len(inside) == 1 else optimizer


def shapes_to_record(optimizer: Optimizer) -> Shapes | None:
    """Return the parameters' shapes, unless the optimizer's own state will show them."""
    if _has_moments_like_parameters(optimizer):
        return None
    return [known_shape(param) for param in parameters(optimizer)]


def load_optimizer(optimizer: Any, state: Any, shapes: Shapes | None = None) -> None:
    """Load an optimizer's state, or raise `ValueError` and leave the optimizer as it was.

    ``shapes`` is what `shapes_to_record` returned when the state was saved. Moments that only need
    resizing are loaded, and ``step`` raises until `interpolate_optimizer` has been called.
    """
    groups = optimizer.param_groups
    undo = undo_by_reference(optimizer)
    try:
        if order := _order_by_param_names(optimizer, state):
            state, shapes = reorder(state, order), shapes and [shapes[i] for i in order]
        if is_zero(optimizer):
            _load_partition(optimizer, state)
        else:
            optimizer.load_state_dict(state)
        _check_algorithm(optimizer, groups)
        # Afterwards, because a load hook may have put the state in another order.
        _check_names(groups, optimizer.param_groups)
        _check_shapes(optimizer, shapes)
        _match_strides(optimizer)
        _keep_live_settings(groups, optimizer.param_groups)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        undo()
        reason = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(
            f"The saved state does not fit this {type(optimizer).__name__}: {reason}. "
            "To go on without it, pass None in place of the optimizer."
        ) from error
    except BaseException:
        undo()
        raise


def match_parameters(
    optimizer: Any, state: Any, saved: Sequence[Hashable], live: Sequence[Hashable]
) -> list[int] | None:
    """Return the saved index of each parameter, given their names, or None if none has moved.

    Parameters whose saved name is None keep their order. None may move to another group.
    """
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved == live or sizes != [len(group["params"]) for group in state["param_groups"]]:
        return None  # Loading reports groups of other sizes.
    order: list[int] = []
    for number, size in enumerate(sizes):
        indices = range(len(order), len(order) + size)
        named = {saved[i]: i for i in indices if saved[i] is not None}
        unnamed = [i for i in indices if saved[i] is None]
        if lost := named.keys() - {live[i] for i in indices}:
            raise ValueError(f"group {number} was saved with {min(map(repr, lost))}, and lacks it")
        order += [named.pop(live[i]) if live[i] in named else unnamed.pop(0) for i in indices]
    if order == sorted(order):
        return None
    if isinstance(unwrap_optimizer(optimizer), torch.optim.LBFGS):
        raise ValueError("LBFGS keeps flat vectors, so its parameters must keep their order")
    return order


def reorder(state: Mapping[str, Any], order: Sequence[int]) -> dict[str, Any]:
    """Return a state dict in which parameter ``i`` has what parameter ``order[i]`` had."""
    ids = [key for group in state["param_groups"] for key in group["params"]]
    new_ids = {ids[old]: ids[new] for new, old in enumerate(order)}
    groups, start = [dict(group) for group in state["param_groups"]], 0
    for group in groups:
        size = len(group["params"])
        if names := group.get("param_names"):
            group["param_names"] = [names[old - start] for old in order[start : start + size]]
        start += size
    moments = {new_ids.get(key, key): value for key, value in state["state"].items()}
    return {**state, "state": moments, "param_groups": groups}


def undo_by_reference(optimizer: Any) -> Callable[[], None]:
    """Return what undoes torch's ``load_state_dict``, which replaces the state and copies none."""
    holders = [optimizer, unwrap_optimizer(optimizer)]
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


def _order_by_param_names(optimizer: Any, state: Any) -> list[int] | None:
    saved, live = (
        [strip_prefixes(name) for group in groups for name in group.get("param_names", ())]
        for groups in (state.get("param_groups", ()), optimizer.param_groups)
    )
    is_permutation = sorted(saved) == sorted(set(live))
    return match_parameters(optimizer, state, saved, live) if is_permutation else None


def _check_names(old_groups: list[dict[str, Any]], new_groups: list[dict[str, Any]]) -> None:
    for old, new in zip(old_groups, new_groups, strict=False):
        for own, saved in zip(old.get("param_names", ()), new.get("param_names", ()), strict=False):
            if strip_prefixes(own) != strip_prefixes(saved):
                raise ValueError(f"the state of {saved!r} is in the place of {own!r}")


def _check_shapes(optimizer: Any, shapes: Shapes | None) -> None:
    """Raise if the state is of other parameters. If it only needs resizing, guard ``step``."""
    inner = unwrap_optimizer(optimizer)
    states = getattr(inner, "state", {})
    trusts_moments = _has_moments_like_parameters(optimizer)
    recorded = dict(enumerate(shapes or ()))
    unresized = []
    for index, param in enumerate(parameters(optimizer)):
        if not isinstance(state := states.get(param), Mapping) or not state:
            continue
        moments = {key: tuple(v.shape) for key, v in state.items() if is_moment(key, v)}
        for key, moment in moments.items() or [(None, None)]:
            old, new = recorded.get(index, moment if trusts_moments else None), known_shape(param)
            if old is not None and new not in (None, old, moment):
                if moment is None or not can_resize(old, tuple(param.shape)):
                    raise ValueError(
                        f"parameter {index} has shape {new}, but its state was saved for {old}, "
                        "as if the parameters were in another order"
                    )
                unresized.append((index, param, key))
    if unresized:
        inner.register_step_pre_hook(functools.partial(_require_resized, unresized))


def _require_resized(unresized: list[tuple[int, Tensor, Any]], optimizer: Any, *_: object) -> None:
    # A fused step checks no sizes, and would write past the end of the moment.
    for index, param, key in unresized:
        moment = optimizer.state.get(param, {}).get(key, param)
        if moment.shape != param.shape:
            raise RuntimeError(
                f"Parameter {index} has shape {tuple(param.shape)}, but its loaded {key} has "
                f"{tuple(moment.shape)}. Call pyutils.interpolate_optimizer(optimizer) before step."
            )
    unresized.clear()


@torch.no_grad()
def _match_strides(optimizer: Any) -> None:
    """Lay moments out as their parameters are, since a fused step pairs elements by address."""
    inner = unwrap_optimizer(optimizer)
    for param, state in getattr(inner, "state", {}).items():
        if isinstance(param, Tensor) and isinstance(state, dict):
            for key, value in state.items():
                is_alike = is_moment(key, value) and value.shape == known_shape(param)
                if is_alike and value.stride() != param.stride():
                    state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)


def _has_moments_like_parameters(optimizer: Any) -> bool:
    # Other libraries use the same names for low-rank or per-layer statistics.
    inner = unwrap_optimizer(optimizer)
    is_torchs = getattr(type(inner), "step", type(inner)).__module__.startswith("torch.optim.")
    is_fused = any(group.get("fused") for group in inner.param_groups)
    return is_fused or (is_torchs and type(inner) not in (torch.optim.Adafactor, torch.optim.LBFGS))


def known_shape(param: Any) -> tuple[int, ...] | None:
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
