"""How the samples of one field are arranged in the result. csrc/python/column.h mirrors this."""

import enum
import sys
from typing import NamedTuple

from pyutils._core.checks import check_choice

NO_LIMIT = sys.maxsize


class Join(enum.IntEnum):
    PAD = 0  # only the first dimension may differ
    PAD_ALL = 1  # any may; Python lists are data too, and floats take torch's default dtype
    STACK = 2
    CONCATENATE = 3


class Layout(NamedTuple):
    join: Join
    batch_first: bool = True
    pad_left: bool = False
    multiple_of: int = 1
    max_length: int = NO_LIMIT
    takes_scalars: bool = True


def is_left(padding_side: str) -> bool:
    check_choice("padding_side", padding_side, ("left", "right"))
    return padding_side == "left"
