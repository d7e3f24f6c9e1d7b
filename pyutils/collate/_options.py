"""Reads the options of a PadCollator, each of which is one value or ``{key: value}``."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch

from pyutils.collate._layout import NO_LIMIT, as_count, is_left
from pyutils.collate._structure import Path, name_field

Keys = Hashable | Iterable[Hashable] | Mapping[Any, bool]


def _as_dtype(value: object, option: str) -> torch.dtype | None:
    if value is not None and not isinstance(value, torch.dtype):
        raise TypeError(f"{option} must be a torch.dtype, got {value!r}")
    return value


def _as_limit(value: object, option: str) -> int:
    return NO_LIMIT if value is None else as_count(value, option)


# By option: the field of a Layout that it sets, and the function that checks and converts it.
LAYOUT_OPTIONS: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "padding_side": ("pad_left", is_left),
    "multiple_of": ("multiple_of", as_count),
    "max_length": ("max_length", _as_limit),
    "dim": ("dim", lambda value, option: as_count(value, option, -NO_LIMIT)),
    "truncation_side": ("cut_left", is_left),
    "dtype": ("dtype", _as_dtype),
}


def as_path(key: Hashable) -> Path:
    return key if isinstance(key, tuple) else (key,)


def by_path(values: Mapping[Any, Any], option: str) -> dict[Path, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{option} must be a mapping from a key to a new key, got {values!r}")
    return {as_path(key): value for key, value in values.items()}


def read_option(
    option: str, value: Any, convert: Callable[[Any, str], Any]
) -> tuple[Any | None, dict[Path, Any]]:
    """The value for every field, if there is one, and the values for single fields."""
    if not isinstance(value, Mapping):
        return convert(value, option), {}
    items = by_path(value, option).items()
    return None, {path: convert(item, f"{option} for {name_field(path)}") for path, item in items}


def read_keys(option: str, keys: Keys) -> list[Path]:
    """The paths in one key, a collection of keys, or ``{key: bool}``."""
    if isinstance(keys, Mapping):
        keys = [key for key, chosen in keys.items() if chosen]
    elif isinstance(keys, (str, bytes)) or not isinstance(keys, Iterable):
        keys = [keys]
    chosen: list[Any] = list(keys)  # type: ignore[arg-type]
    for key in chosen:
        if key is None or isinstance(key, bool) or not isinstance(key, Hashable):
            raise TypeError(f"{option} takes the keys of fields, got {key!r}")
    return [as_path(key) for key in chosen]
