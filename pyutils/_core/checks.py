"""Argument checks whose errors name the argument and its value."""

import math
import operator
from collections.abc import Iterable
from typing import Any

INT64_MAX = 2**63 - 1


def check_int(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Return ``value`` as a Python int, if it is an integer within the bounds."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value!r}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value!r}")
    return number


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, exclude: float | None = None
) -> float:
    """Return ``value`` as a float, if it is finite, within the bounds, and not ``exclude``."""
    if not isinstance(value, (float, int)) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= value <= high or value == math.inf or value == exclude:
        opening = "(" if exclude == low else "["
        closing = ")" if high in (exclude, math.inf) else "]"
        raise ValueError(f"{name} must be in {opening}{low}, {high}{closing}, got {value!r}")
    return float(value)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def abbreviate(names: Iterable[object], most: int = 5) -> str:
    """List the first few of ``names`` for a message, and count the rest."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "nothing"
