"""Reads the attributes with which versions 0.1.0 and 0.2.0 pickled a PadCollator."""

import collections
from typing import Any

from pyutils.collate._fields import ALL, LAYOUT_OPTIONS, Options, read_options

_OLD = {"_padding", "_paddings", "_named", "_layout", "_layouts", "_dtypes", "_additions"}
_OLD |= {"_measured", "_passthrough", "_optional", "_warned", "_collators", "_is_by_key"}


def upgrade_pad_collator(state: dict[str, Any]) -> dict[str, Any]:
    """Attributes that a subclass added are kept."""
    new = {name: value for name, value in state.items() if name not in _OLD}
    if "_tokenizer_sides" not in new:
        return new | {"_options": _recover_options(state), "_tokenizer": None}
    values = new.pop("_values")
    tokenizer = new.pop("_tokenizer_sides") | {"makes_mask": new.pop("_makes_mask")}
    tokenizer |= {key: values[key] for key in ("input_ids", "token_type_ids")}
    return new | {"_options": read_options(**new["_options"]), "_tokenizer": tokenizer}


def _recover_options(state: dict[str, Any]) -> Options:
    options: Options = collections.defaultdict(dict)
    default, named = state["_layout"], state["_named"]
    for path, padding in {ALL: state["_padding"], **state["_paddings"]}.items():
        if path is ALL or named.get(path):
            options["padding_value"][path] = padding.value
    for path, layout in {ALL: default, **state.get("_layouts", {})}.items():
        if path is not ALL and path not in named:
            continue  # a mask, which takes its field's layout
        if layout.is_end_to_end:
            options["concatenate"][path] = True
        for option, (name, _) in LAYOUT_OPTIONS.items():
            value = getattr(layout, name)
            if path is ALL or value != getattr(default, name) or named[path] == option:
                options[option][path] = ("right", "left")[value] if "side" in option else value
    for container, additions in state["_additions"].items():
        for option, key, new_key in additions:
            options[option][(*container, key)] = new_key
    for path, dtype in state.get("_dtypes", {}).items():
        if dtype is not None:
            options["dtype"][path] = dtype
    options["passthrough"] = dict.fromkeys(state.get("_passthrough", ()), True)
    options["strict"] = dict.fromkeys(state.get("_optional", ()), False)
    return dict(options)
