"""``torch.ops.pyutils.pad``: sequences of one dtype and trailing shape, padded into one tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyutils.ops import native

# `fill` is a 0-d CPU tensor, because a Scalar does not cross the stable ABI.
native.library.define(
    "pad(Tensor[] sequences, Tensor fill, bool batch_first, bool pad_left, int multiple_of)"
    " -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def padded_length(sequences: Sequence[Tensor], multiple_of: int) -> int:
    lengths: list[Any] = [sequence.shape[0] for sequence in sequences]
    # In the fake, max() would add a guard for each comparison. Dynamo rewrites max() by itself.
    symbolic = any(type(length) is torch.SymInt for length in lengths)
    longest = functools.reduce(torch.sym_max, lengths) if symbolic else max(lengths)
    return (longest + multiple_of - 1) // multiple_of * multiple_of


def _without_autocast(
    join: Callable[..., Tensor], pieces: Sequence[Tensor], out: Tensor | None = None
) -> Tensor:
    # Autocast makes cat and stack refuse the half-precision type that it does not use.
    kind = pieces[0].device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return join(list(pieces), out=out)
    return join(list(pieces), out=out)


concatenate = functools.partial(_without_autocast, torch.cat)
stack = functools.partial(_without_autocast, torch.stack)


def pad_fallback(
    sequences: Sequence[Tensor],
    fill: Tensor,
    batch_first: bool,
    pad_left: bool,
    multiple_of: int,
    out: Tensor | None = None,
) -> Tensor:
    """The op in torch's own operations. ``out`` is for a batch-first result."""
    # One concatenation, where a copy into each row would make backward quadratic in the batch.
    first = sequences[0]
    length, step = padded_length(sequences, multiple_of), first.shape[1:]
    if torch.compiler.is_compiling():
        return _pad_by_indexing(sequences, fill, length, batch_first, pad_left)
    filler = fill.to(first.device, non_blocking=True).expand(length, *step).contiguous()
    pieces: list[Tensor] = []
    for sequence in sequences:
        size = sequence.shape[0]
        if size == length:
            pieces.append(sequence)
        else:
            pieces += (filler[size:], sequence) if pad_left else (sequence, filler[size:])
    rows = concatenate(pieces, None if out is None else out.flatten(0, 1))
    rows = rows.view(len(sequences), length, *step)
    return (rows if batch_first else rows.transpose(0, 1)).contiguous()


def _pad_by_indexing(
    sequences: Sequence[Tensor], fill: Tensor, length: int, batch_first: bool, pad_left: bool
) -> Tensor:
    """Has no piece that may be empty, so a graph needs no guard on which sequence is longest."""
    first = sequences[0]
    filler = fill.to(first.device, non_blocking=True).expand(1, *first.shape[1:])
    steps = torch.arange(length, device=first.device)
    rows = []
    for sequence in sequences:
        size = sequence.shape[0]
        places = steps - (length - size) if pad_left else steps
        places = places.masked_fill((places < 0) | (places >= size), size)
        rows.append(concatenate([sequence, filler]).index_select(0, places))
    padded = stack(rows)
    return padded if batch_first else padded.transpose(0, 1).contiguous()


def pad(
    sequences: Sequence[Tensor], fill: Tensor, batch_first: bool, pad_left: bool, multiple_of: int
) -> Tensor:
    """Pad on the compiled kernel where there is one, else by the fallback."""
    path = native.choose_path(sequences[0].device, *sequences, op="pad")
    kernel = pad_fallback if path == native.FALLBACK else torch.ops.pyutils.pad.default
    return kernel(sequences, fill, batch_first, pad_left, multiple_of)


def _fake(
    sequences: Sequence[Tensor], fill: Tensor, batch_first: bool, pad_left: bool, multiple_of: int
) -> Tensor:
    count, length = len(sequences), padded_length(sequences, multiple_of)
    leading = (count, length) if batch_first else (length, count)
    return sequences[0].new_empty((*leading, *sequences[0].shape[1:]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    sequences, _, ctx.batch_first, ctx.pad_left, _ = inputs
    ctx.lengths = [sequence.shape[0] for sequence in sequences]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    rows = zip(grad.unbind(0 if ctx.batch_first else 1), ctx.lengths, strict=True)
    grads = [row[row.shape[0] - size :] if ctx.pad_left else row[:size] for row, size in rows]
    return grads, None, None, None, None


native.library.impl("pad", pad_fallback, "CompositeExplicitAutograd")
torch.library.register_fake("pyutils::pad", _fake, lib=native.library)
torch.library.register_autograd(
    "pyutils::pad", _backward, setup_context=_setup_context, lib=native.library
)
