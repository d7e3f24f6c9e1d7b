import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from pyutils.collate._joiner import CPU, Joiner
from pyutils.collate._layout import Join, Layout, is_left
from pyutils.collate._padding import Number, Padding, as_number
from pyutils.collate._plain_column import PlainColumn
from pyutils.collate._structure import as_samples
from pyutils.ops import columns, native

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

    Like ``torch.nn.utils.rnn.pad_sequence``, this gives ``(longest, batch, *)``, or
    ``(batch, longest, *)`` with ``batch_first``. Mixed dtypes are promoted, and a padding value
    is either stored exactly (rounded, for floating-point dtypes) or refused.
    """
    pad_left = padding_side != "right" and is_left(padding_side)
    layout = _LAYOUTS[1 if batch_first else 0][1 if pad_left else 0]
    value = (
        padding_value if type(padding_value) is int else as_number(padding_value, "padding_value")
    )
    if native.choose_path(CPU) != native.DIRECT:
        return PlainColumn(as_samples(sequences, "sequences"), layout, value, ()).join()
    padding = _find_padding(value, "" if value else repr(value))
    out = columns.try_join(sequences, layout, padding)
    if out is not None:
        return out
    return Joiner(share=False).join(as_samples(sequences, "sequences"), layout, padding, ())
