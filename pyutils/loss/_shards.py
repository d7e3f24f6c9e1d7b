"""Moving between a rank's shard of DTensor logits and plain tensors that are whole on every rank.

DTensor's own operators may choose to gather the logits, and ``loss_parallel()`` replaces some of
them. So the losses work on the local shard, and the only collectives are the ones here.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from pyutils._core.sharding import is_dtensor

# There, the gradient that `to_local` hands back has no history, and nothing says so.
_TO_LOCAL_DETACHES = torch.__version__ < "2.12"


def replicated_like(value: Tensor, like: Any) -> Tensor:
    """A DTensor on the mesh of ``like``, from a plain tensor that is the same on every rank."""
    mesh = like.device_mesh
    return dist.tensor.DTensor.from_local(value, mesh, [dist.tensor.Replicate()] * mesh.ndim)


class Shard:
    """This rank's block of logits whose classes are last."""

    def __init__(self, logits: Any) -> None:
        mesh, replicate = logits.device_mesh, dist.tensor.Replicate()
        if any(placement.is_partial() for placement in logits.placements):
            summed = [replicate if p.is_partial() else p for p in logits.placements]
            logits = logits.redistribute(mesh, summed)
        self._dtensor = logits
        self._groups = []
        spans = [(0, size) for size in logits.shape]
        for mesh_dim, placement in enumerate(logits.placements):
            if placement.is_replicate():
                continue
            if type(placement) is not dist.tensor.Shard:
                raise ValueError(
                    f"the logits are placed as {placement!r}, and only Shard, Replicate and "
                    "Partial are supported. In place of flattening them, pass class_dim=-1"
                )
            parts, index = mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
            spans[placement.dim] = _chunk(*spans[placement.dim], parts, index)
            self._groups.append(mesh.get_group(mesh_dim))

        self.logits = logits.to_local()
        expected = tuple(stop - start for start, stop in spans)
        if self.logits.shape != expected:
            raise ValueError(
                f"this rank's logits have shape {tuple(self.logits.shape)}, but splitting "
                f"{tuple(logits.shape)} as {logits.placements} gives it {expected}"
            )
        self.rows = tuple(slice(*span) for span in spans[:-1])
        self.classes = slice(*spans[-1])

    def part_of_classes(self, values: Tensor) -> Tensor:
        """This rank's part of a whole tensor that has one value for each class."""
        return _CopyToTensorParallel.apply(values, self._groups)[self.classes]

    def part_of_probabilities(self, values: Any) -> Tensor:
        """This rank's part of a whole tensor, or of a DTensor, that is shaped like the logits."""
        if is_dtensor(values):
            return values.redistribute(
                self._dtensor.device_mesh, self._dtensor.placements
            ).to_local()
        return _CopyToTensorParallel.apply(values, self._groups)[(*self.rows, self.classes)]

    def sum(self, values: Tensor) -> Tensor:
        """Sum ``(*local rows, n)`` values over the ranks that share a row, for all the rows."""
        return _ReduceFromTensorParallel.apply(self._padded_to_all_rows(values, 0), self._groups)

    def max(self, values: Tensor) -> Tensor:
        """Like ``sum``, and with no gradient."""
        lowest = -math.inf if values.is_floating_point() else torch.iinfo(values.dtype).min
        padded = self._padded_to_all_rows(values.detach(), lowest)
        return _all_reduce(padded, self._groups, dist.ReduceOp.MAX)

    def as_dtensor(self, result: Tensor) -> Tensor:
        """A whole result, split as the rows of the logits are unless it has been reduced."""
        replicated: Any = replicated_like(result, self._dtensor)
        if result.dim() == 0:
            return replicated
        placements = [
            placement if any(map(placement.is_shard, range(len(self.rows)))) else replicate
            for placement, replicate in zip(
                self._dtensor.placements, replicated.placements, strict=True
            )
        ]
        return replicated.redistribute(placements=placements)

    def _padded_to_all_rows(self, values: Tensor, fill: float) -> Tensor:
        margins = [0, 0]
        for dim, rows in reversed(list(enumerate(self.rows))):
            margins += [rows.start, self._dtensor.shape[dim] - rows.stop]
        return F.pad(values, margins, value=fill)


def _chunk(start: int, stop: int, parts: int, index: int) -> tuple[int, int]:
    """The bounds of one part, as ``torch.chunk`` cuts them. The last parts may be empty."""
    size = (stop - start + parts - 1) // parts
    return min(start + index * size, stop), min(start + (index + 1) * size, stop)


def _all_reduce(values: Tensor, groups: list[Any], op: Any) -> Tensor:
    values = values.clone(memory_format=torch.contiguous_format)
    for group in groups:
        dist.all_reduce(values, op, group)
    return values


class _ReduceFromTensorParallel(torch.autograd.Function):
    """All-reduce forward, identity backward."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, groups: list[Any]) -> Tensor:
        ctx.groups = groups
        return _all_reduce(values, groups, dist.ReduceOp.SUM)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled() and _TO_LOCAL_DETACHES:
            raise RuntimeError("second derivatives of a loss over DTensor logits need torch 2.12")
        return _CopyToTensorParallel.apply(grad, ctx.groups), None


class _CopyToTensorParallel(torch.autograd.Function):
    """Identity forward, all-reduce backward."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, groups: list[Any]) -> Tensor:
        ctx.groups = groups
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _ReduceFromTensorParallel.apply(grad, ctx.groups), None
