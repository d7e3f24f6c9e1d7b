import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from pyutils.collate._fallback_column import FallbackColumn
from pyutils.collate._joiner import Joiner
from pyutils.collate._layout import Join, Layout, is_left
from pyutils.collate._padding import Number, Padding, as_number
from pyutils.collate._structure import as_samples
from pyutils.ops import columns

_LAYOUTS = [
    [Layout(Join.PAD, batch_first, pad_left, takes_scalars=False) for pad_left in (False, True)]
    for batch_first in (False, True)
]


@functools.lru_cache(maxsize=64)
def _find_padding(value: Number, spelling: str) -> Padding:
    """The spelling tells -0.0 from 0.0, which are equal as keys."""
    return Padding(value)


def pad_sequence(
    sequences: Iterable[Tensor | np.ndarray[Any, Any]],
    batch_first: bool = False,
    padding_value: Number = 0,
    padding_side: str = "right",
) -> Tensor:
    """Pad tensors or arrays of shape ``(length, *)`` to the longest, and stack them.

    Like ``torch.nn.utils.rnn.pad_sequence``, but mixed dtypes are promoted, and a padding value is
    either stored exactly (rounded, for floating-point dtypes) or refused.

    Args:
        sequences: They may differ only in their first dimension.
        batch_first: Put the batch dimension first.
        padding_value: What fills the padding.
        padding_side: ``"right"`` or ``"left"``.

    Returns:
        A tensor of shape ``(longest, batch, *)``, or ``(batch, longest, *)`` with ``batch_first``.

    Example:
        >>> pyutils.pad_sequence([torch.tensor([5, 6]), torch.tensor([7])], True, -1).tolist()
        [[5, 6], [7, -1]]
    """
    pad_left = padding_side != "right" and is_left(padding_side)
    layout = _LAYOUTS[1 if batch_first else 0][1 if pad_left else 0]
    value = (
        padding_value if type(padding_value) is int else as_number(padding_value, "padding_value")
    )
    if not columns.is_direct():
        return FallbackColumn(as_samples(sequences, "sequences"), layout, value, ()).join()
    padding = _find_padding(value, "" if value else repr(value))
    if (out := columns.try_join(sequences, layout, padding)) is not None:
        return out
    return Joiner(False, direct=True).join(as_samples(sequences, "sequences"), layout, padding, ())
