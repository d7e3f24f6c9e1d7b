"""Collates nested samples by their fields' records."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pyutils._core.nested import Kind, classify, with_fields
from pyutils.collate._fields import ALL, Fields
from pyutils.collate._joiner import Joiner
from pyutils.collate._layout import NO_LIMIT, Join, Layout
from pyutils.collate._padding import ZERO
from pyutils.collate._structure import Path, Samples, is_integer, is_text, name_field
from pyutils.collate._tokenizer import TokenizerFields

_CONTAINERS = (Kind.MAPPING, Kind.TUPLE, Kind.NAMEDTUPLE, Kind.DATACLASS)

# By path: a field's samples, its result, and its column if lengths or a mask will need that.
Leaves = dict[Path, tuple[Samples, Any, Any]]


def collate(samples: Samples, fields: Fields | TokenizerFields) -> Any:
    leaves: Leaves = {}
    with Joiner(share=True) as joiner:
        if isinstance(fields, TokenizerFields):
            fields = fields.choose(samples)
        result = _collate(samples, (), fields, joiner, leaves, False)
        for path, field in fields.items():
            if field.required and path not in leaves:
                found = ", ".join(repr(p[0] if len(p) == 1 else p) for p in leaves) or "none"
                where = f"{field.named_by} names {name_field(path)}"
                raise ValueError(f"{where}, but the samples' fields are {found}")
    default = fields[ALL].layout
    if len(leaves) > 1 and (default.multiple_of > 1 or default.max_length != NO_LIMIT):
        _refuse_ambiguous_length(fields, joiner, leaves)
    return result


def _collate(
    samples: Samples, path: Path, fields: Fields, joiner: Joiner, leaves: Leaves, measure: bool
) -> Any:
    field = fields.get(path) or fields[ALL]
    out: Any = list(samples) if field.passthrough else None
    column = None
    if out is None and not measure:
        out = joiner.try_join(samples, field.layout, field.padding)
    if out is None:
        if (kind := classify(samples[0])) in _CONTAINERS:
            return _collate_container(kind, samples, path, fields, joiner, leaves)
        if is_text(samples, path):
            out = list(samples)
        else:
            column = joiner.read(samples, field.layout, field.padding, path)
            out = joiner.write(column, field.padding, path)
    leaves[path] = samples, out, column
    return out


def _collate_container(
    kind: Kind, samples: Samples, path: Path, fields: Fields, joiner: Joiner, leaves: Leaves
) -> Any:
    field = fields.get(path) or fields[ALL]
    if field.named_by and not field.required:  # or the option would be dropped in silence
        raise ValueError(
            f"{field.named_by} names {name_field(path)}, which holds other fields: "
            "name those, with tuples of keys"
        )
    first, columns = samples[0], joiner.split(kind, samples, path)
    measured = {addition[1] for addition in field.additions}
    out: dict[Any, Any] = {
        key: _collate(column, (*path, key), fields, joiner, leaves, key in measured)
        for key, column in columns.items()
    }
    for option, key, new_key, dtype in field.additions:
        source, place = (*path, key), len(out) if kind is Kind.TUPLE else new_key
        is_brought = option == "masks" and place in columns and not fields[source].required
        if is_brought or source not in leaves:  # `collate` reports a required field that is absent
            continue
        if (column := leaves[source][2]) is None or column.holds_scalars:
            raise ValueError(f"{option} names {name_field(source)}, which is not a padded field")
        _require_room(kind, first, out, option, place)
        if option == "masks":
            out[place] = joiner.mask(column, fields[source].layout, dtype or torch.bool)
        else:
            layout = Layout(Join.PAD_ALL, dtype=dtype)
            out[place] = joiner.join(column.lengths(), layout, ZERO, source)
        leaves.setdefault((*path, new_key), ((), None, None))
    if kind is Kind.MAPPING:
        return out
    if kind is Kind.DATACLASS:
        return with_fields(first, out)
    return first._make(out.values()) if kind is Kind.NAMEDTUPLE else tuple(out.values())


def _require_room(kind: Kind, first: Any, out: dict[Any, Any], option: str, key: Hashable) -> None:
    if kind is not Kind.MAPPING and kind is not Kind.TUPLE:
        name = type(first).__name__
        raise ValueError(f"{option} cannot add a field to {name}, whose fields are fixed")
    if key in out:
        raise ValueError(f"{option} adds the key {key!r}, which the batch has already")


def _refuse_ambiguous_length(fields: Fields, joiner: Joiner, leaves: Leaves) -> None:
    """One ``max_length`` or ``multiple_of`` beside ids is not meant for an image or for audio."""
    default = fields[ALL].layout
    layouts = {path: fields.get(path, fields[ALL]).layout for path in leaves}
    ranks = {
        path: out.ndim - (not layouts[path].is_end_to_end)
        for path, (_, out, _) in leaves.items()
        if isinstance(out, Tensor)
    }
    vectors = [path for path, rank in ranks.items() if rank == 1]
    tokens = [path for path in vectors if is_integer(leaves[path][1])] or vectors

    def lengths(path: Path) -> list[int]:
        uncut = Layout(Join.PAD_ALL, dim=layouts[path].dim, dtype=layouts[path].dtype)
        return joiner.read(leaves[path][0], uncut, ZERO, path).lengths()

    for path in [path for path, rank in ranks.items() if tokens and rank and path not in tokens]:
        own, layout = lengths(path), layouts[path]
        is_cut = max(own) > default.max_length
        is_rounded = min(max(own), layout.max_length) % min(layout.multiple_of, default.multiple_of)
        if (is_cut or is_rounded) and all(own != lengths(other) for other in tokens):
            option = "max_length" if is_cut else "multiple_of"
            raise ValueError(
                f"{option}={getattr(default, option)} would change {name_field(path)} as well as "
                f"{name_field(tokens[0])}. Give it by key: {option}={{key: value}}"
            )
