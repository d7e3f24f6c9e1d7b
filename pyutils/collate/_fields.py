"""Turns the options of a PadCollator into one record for each field."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from pyutils.collate._layout import NO_LIMIT, Join, Layout, as_count, is_left
from pyutils.collate._padding import ZERO, Padding, as_number
from pyutils.collate._structure import name_field

# By option, its value for each field that it names. The key ALL holds a value for every field.
Options = dict[str, dict[Any, Any]]
ALL = None


class Field(NamedTuple):
    layout: Layout = Layout(Join.PAD_ALL)
    padding: Padding = ZERO
    passthrough: bool = False
    named_by: str | None = None  # an option that names it, for messages
    required: bool = False
    # For a container, the lengths and masks that it gains: (option, key, new key, dtype).
    additions: tuple[tuple[str, Hashable, Hashable, torch.dtype | None], ...] = ()


Fields = dict[Any, Field]  # by path, and under ALL for the fields that no option names


def _as_dtype(value: object, option: str) -> torch.dtype | None:
    if value is not None and not isinstance(value, torch.dtype):
        raise TypeError(f"{option} must be a torch.dtype, got {value!r}")
    return value


# By option: its name in a Layout, and the function that checks and converts its value.
LAYOUT_OPTIONS: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "padding_side": ("pad_left", is_left),
    "multiple_of": ("multiple_of", as_count),
    "max_length": ("max_length", lambda v, name: NO_LIMIT if v is None else as_count(v, name)),
    "dim": ("dim", lambda value, name: as_count(value, name, -NO_LIMIT)),
    "truncation_side": ("cut_left", is_left),
    "dtype": ("dtype", _as_dtype),
}


def read_options(**arguments: Any) -> Options:
    """Bring each argument into the form ``{path: value}``."""
    options: Options = {}
    for option, value in arguments.items():
        if option in ("concatenate", "passthrough"):
            value = dict.fromkeys(_read_keys(option, value), True)
        elif option in ("lengths", "masks") and not isinstance(value := value or {}, Mapping):
            raise TypeError(f"{option} must be a mapping from a key to a new key, got {value!r}")
        if isinstance(value, Mapping):
            options[option] = {k if isinstance(k, tuple) else (k,): v for k, v in value.items()}
        else:
            options[option] = {ALL: value}
    return options


def _read_keys(option: str, keys: Any) -> list[Hashable]:
    if isinstance(keys, Mapping):
        return [key for key, chosen in keys.items() if chosen]
    is_one = isinstance(keys, (str, bytes)) or not isinstance(keys, Iterable)
    keys = [keys] if is_one else list(keys)
    for key in keys:
        if key is None or isinstance(key, bool) or not isinstance(key, Hashable):
            raise TypeError(f"{option} takes the keys of fields, got {key!r}")
    return keys


def make_fields(options: Options) -> Fields:
    """Check the options' values, and gather them by field."""
    options = collections.defaultdict(dict, options)
    own: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
    paddings: dict[Any, Padding] = {ALL: ZERO}
    named = {}
    for option in ("padding_value", *LAYOUT_OPTIONS, "concatenate", "lengths", "masks"):
        for path, value in options[option].items():
            name = option if path is ALL else f"{option} for {name_field(path)}"
            if option == "padding_value":
                paddings[path] = Padding(as_number(value, name))
            elif option in LAYOUT_OPTIONS:
                own[path][LAYOUT_OPTIONS[option][0]] = LAYOUT_OPTIONS[option][1](value, name)
            if path is not ALL:
                named[path] = option
    for path in options["concatenate"]:
        for option, value in (("padding_side", False), ("multiple_of", 1), ("dim", 0)):
            if own[path].setdefault(LAYOUT_OPTIONS[option][0], value) != value:
                raise ValueError(f"{option} cannot apply to the concatenated {name_field(path)}")
        own[path]["join"] = Join.CONCATENATE_ALL
    for path in options["passthrough"]:
        if path in named:
            raise ValueError(f"{named[path]} and passthrough both name {name_field(path)}")
        named[path] = "passthrough"

    default = Field(Layout(Join.PAD_ALL, **own[ALL]), paddings[ALL])
    fields: Fields = collections.defaultdict(lambda: default, {ALL: default})
    for path, option in named.items():
        layout, padding = default.layout._replace(**own[path]), paddings.get(path, default.padding)
        required = bool(options["strict"].get(path, options["strict"].get(ALL, True)))
        fields[path] = Field(layout, padding, option == "passthrough", option, required)

    added = set()
    for option in ("lengths", "masks"):
        for path, new_key in options[option].items():
            if not path:
                raise ValueError(f"{option} needs the key of a field, got ()")
            if not isinstance(new_key, Hashable):
                raise TypeError(f"the new keys in {option} must be hashable, got {new_key!r}")
            new_path, container = (*path[:-1], new_key), fields[path[:-1]]
            # An index may mean a tuple, where the new key goes unused.
            if new_path in added and not isinstance(path[-1], int):
                raise ValueError(f"{option} adds the key {new_key!r}, which is added already")
            added.add(new_path)
            addition = (option, path[-1], new_key, own[new_path].get("dtype"))
            fields[path[:-1]] = container._replace(additions=(*container.additions, addition))
            if option == "masks" and fields[path].layout.is_end_to_end:
                raise ValueError(f"masks cannot apply to the concatenated {name_field(path)}")
            if option == "masks" and not isinstance(new_key, int):
                # A mask that the samples bring has to stay in step with its field.
                layout = fields[path].layout._replace(dim=0, dtype=None)._replace(**own[new_path])
                padding = paddings.get(new_path, ZERO)
                fields[new_path] = fields[new_path]._replace(layout=layout, padding=padding)
    return dict(fields)
