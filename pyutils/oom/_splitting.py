"""A forward pass that splits its batch when the whole does not fit."""

from typing import Any

import numpy as np
import torch
from torch import nn

from pyutils._core.checks import check_int
from pyutils._core.memory import is_oom_error, may_be_size_limit, release_memory
from pyutils._core.nested import children, holds_samples, leaves, map_nested, rebuild, rows
from pyutils._core.torch_compat import BATCH_NORM_BASE


class MemorySafeModel(nn.Module):
    """Runs ``model`` on at most ``max_bs`` samples at a time, and halves that when it fails.

    Positional arguments are sliced on dimension 0, keywords are passed whole, and the outputs are
    concatenated. A tuple output comes back as a list. ``max_bs`` carries over to later calls.
    Where slices would give another result than the whole batch, it raises `ValueError`: beside a
    keyword with a row for each sample, or a batch norm that uses the batch's statistics.

    Args:
        model: What to run.

    Example:
        >>> model = pyutils.MemorySafeModel(nn.Linear(2, 3))
        >>> model.max_bs = 4
        >>> model(torch.ones(10, 2)).shape
        torch.Size([10, 3])
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.max_bs = 9595

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = _batch_size(args)
        size = min(check_int("max_bs", self.max_bs, minimum=1), batch)
        if size < batch and (reason := self._why_unsplittable(kwargs, batch)):
            raise ValueError(reason)
        first_error = None
        while True:
            try:
                outputs = self._run_in_slices(args, kwargs, batch, size)
                break
            except Exception as error:
                # Not only memory: kernels report their index limits as plain RuntimeErrors.
                if size <= 1 or not isinstance(error, (RuntimeError, MemoryError)):
                    if first_error is None:
                        raise
                    raise first_error from error
                if size == batch and (reason := self._why_unsplittable(kwargs, batch)):
                    if is_oom_error(error) or may_be_size_limit(error):
                        raise ValueError(reason) from error
                    raise
                cause = "ran out of memory" if is_oom_error(error) else f"failed ({error})"
                print(f"A batch of {size} {cause}; trying {size // 2} at a time.")
                if first_error is None:
                    # Its frames would keep the failed attempt's tensors alive.
                    error.__traceback__ = error.__context__ = error.__cause__ = None
                    first_error = error
            size //= 2
            release_memory()

        if first_error is not None:
            self.max_bs = size
        if len(outputs) == 1:
            output = outputs[0]
        else:
            output = _join(outputs, [min(size, batch - start) for start in range(0, batch, size)])
        return list(output) if type(output) is tuple else output

    def _run_in_slices(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], batch: int, size: int
    ) -> list[Any]:
        if size == batch:
            return [self.model(*args, **kwargs)]
        spans = (slice(start, start + size) for start in range(0, batch, size))
        return [self.model(*(_slice(arg, batch, span) for arg in args), **kwargs) for span in spans]

    def _why_unsplittable(self, kwargs: dict[str, Any], batch: int) -> str | None:
        problem = f"MemorySafeModel must split a batch of {batch}, but"
        for name, value in kwargs.items():
            if batch in map(rows, leaves(value)) or (type(value) is list and len(value) == batch):
                return (
                    f"{problem} would pass the keyword {name!r} whole. "
                    "Pass whatever has an entry for each sample positionally."
                )
        for name, layer in self.named_modules():
            if isinstance(layer, BATCH_NORM_BASE) and (
                layer.training or layer.running_mean is None
            ):
                return (
                    f"{problem} the batch norm {name} would use each slice's statistics. "
                    "Call eval(), or use smaller batches."
                )
        return None


def _batch_size(args: tuple[Any, ...]) -> int:
    """Return the length of the first tensor, else list, else nested tensor; 0 if there is none."""
    lengths = [rows(arg) for arg in args]
    lengths += [len(arg) for arg in args if type(arg) is list]
    if all(length is None for length in lengths):
        lengths = [rows(leaf) for leaf in leaves(args)]
        lengths += [len(arg) for arg in args if type(arg) is tuple]
    return next((length for length in lengths if length is not None), 0)


def _slice(arg: Any, batch: int, span: slice) -> Any:
    def sliceable(node: Any) -> bool:
        return holds_samples(node, batch)

    if type(arg) is list and len(arg) == batch:
        return arg[span]
    return map_nested(lambda node: node[span] if sliceable(node) else node, arg, stop=sliceable)


def _join(parts: list[Any], sizes: list[int]) -> Any:
    """Join the outputs of slices that had ``sizes`` samples."""
    first = parts[0]
    if (length := rows(first)) is not None:
        # As in an LSTM's state, whose first dimension counts layers.
        if all(rows(part) == length for part in parts) and any(length % size for size in sizes):
            raise ValueError(
                f"the batch was split, but an output of shape {tuple(first.shape)} does not have "
                f"its slice's {sizes[0]} samples on dimension 0"
            )
        return torch.cat(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)
    if _are_lists_of_samples(parts, sizes):
        return [sample for part in parts for sample in part]
    if (fields := children(first)) is not None:
        items = [children(part) or {} for part in parts]
        if any(item.keys() != fields.keys() for item in items):
            raise ValueError("the model's outputs have different fields for different slices")
        return rebuild(first, {key: _join([item[key] for item in items], sizes) for key in fields})
    if isinstance(first, torch.Tensor) or any(part != first for part in parts):
        raise ValueError(
            f"the batch was split, but the output {first!r} has no batch dimension to join on; "
            "return one value for each sample and reduce afterwards"
        )
    return first


def _are_lists_of_samples(parts: list[Any], sizes: list[int]) -> bool:
    if [type(part) is list and len(part) for part in parts] != sizes:
        return False
    # Lists of fields all have one length, whatever the size of the slice.
    return sizes[0] != sizes[-1] or any(map(holds_samples, parts, sizes))
