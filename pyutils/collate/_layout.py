"""How the samples of one field are arranged in the result. csrc/python/column.h mirrors this."""

import enum
import sys
from typing import NamedTuple

import torch

from pyutils._core.checks import check_choice, check_int

NO_LIMIT = sys.maxsize
IGNORED_LABEL = -100


class Join(enum.IntEnum):
    PAD = 0  # only the first dimension may differ
    PAD_ALL = 1
    STACK = 2
    CONCATENATE = 3
    CONCATENATE_ALL = 4
    PACK = 5  # concatenated as the one row of a batch, and padded at its end


class Layout(NamedTuple):
    """Saved collators hold these by position, so new fields go last."""

    join: Join
    batch_first: bool = True
    pad_left: bool = False
    multiple_of: int = 1
    max_length: int = NO_LIMIT
    takes_scalars: bool = True
    dim: int = 0
    cut_left: bool = False
    dtype: torch.dtype | None = None

    @property
    def is_general(self) -> bool:
        """Whether any dimension may be ragged, lists are data, and floats take torch's default."""
        return self.join in (Join.PAD_ALL, Join.CONCATENATE_ALL, Join.PACK)

    @property
    def is_end_to_end(self) -> bool:
        return self.join >= Join.CONCATENATE


def is_left(side: str, option: str = "padding_side") -> bool:
    check_choice(option, side, ("left", "right"))
    return side == "left"


def as_count(value: object, option: str, minimum: int = 1) -> int:
    if isinstance(value, bool):  # as if the option were a switch
        raise TypeError(f"{option} must be an integer, got {value!r}")
    return check_int(option, value, minimum, NO_LIMIT)


def round_up(length: int, multiple_of: int) -> int:
    return length + -length % multiple_of
