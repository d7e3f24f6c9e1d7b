from collections.abc import Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from pyutils._core.nested import Kind, classify, with_fields
from pyutils._core.warnings import warn
from pyutils.collate._joiner import Joiner
from pyutils.collate._layout import NO_LIMIT, Join, Layout
from pyutils.collate._options import LAYOUT_OPTIONS, Keys, by_path, read_keys, read_option
from pyutils.collate._padding import ZERO, Number, Padding, as_number
from pyutils.collate._structure import Path, Samples, as_samples, is_text, name_field

T = TypeVar("T")
ByField: TypeAlias = T | Mapping[Any, T]

_CONTAINERS = (Kind.MAPPING, Kind.TUPLE, Kind.NAMEDTUPLE, Kind.DATACLASS)
_UNCHANGED = Layout(Join.PAD_ALL)
_NOTHING: Mapping[Any, Any] = MappingProxyType({})

# By path: a field's samples, its result, and its column if lengths or a mask will need that.
Leaves = dict[Path, tuple[Samples, Any, Any]]


class PadCollator:
    """A picklable ``collate_fn`` that pads every numeric field of nested samples.

    It recurses through mappings, tuples, namedtuples and dataclasses. Tensors, arrays and Python
    lists of numbers are padded in every dimension that is ragged; strings and None come back in
    lists. Each option takes one value for all fields, or ``{key: value}``, where the fields left
    out get the default. A key is a mapping's key, a tuple's index or a field's name, and a tuple
    of keys leads to a nested field.

    Args:
        padding_value: What fills the padding.
        padding_side: ``"right"`` or ``"left"``.
        multiple_of: The padded length is rounded up to a multiple of this.
        max_length: Longer samples are cut to this many steps.
        lengths: ``{key: new_key}`` adds the field's int64 lengths beside it, on the CPU.
        masks: ``{key: new_key}`` adds a bool mask beside the field, true on its real steps.
        dim: The dimension of a sample that side, cut, rounding, lengths and masks concern.
        truncation_side: The side from which ``max_length`` removes steps.
        dtype: The dtype of the result. A value that it cannot hold raises.
        concatenate: Keys that are joined along their first dimension, with no batch dimension.
        passthrough: Keys that come back as lists, whatever they hold.
        strict: If false, an option may name a field that is absent, and a mask that the samples
            bring is padded, not made.
    """

    # Collators saved by release 0.1.0 lack these.
    _layouts: Mapping[Path, Layout] = _NOTHING
    _dtypes: Mapping[Path, torch.dtype | None] = _NOTHING
    _passthrough: frozenset[Path] = frozenset()
    _optional: frozenset[Path] = frozenset()
    _warned = False

    def __init__(
        self,
        padding_value: ByField[Number] = 0,
        *,
        padding_side: ByField[str] = "right",
        multiple_of: ByField[int] = 1,
        max_length: ByField[int | None] = None,
        lengths: Mapping[Any, Hashable] | None = None,
        masks: Mapping[Any, Hashable] | None = None,
        dim: ByField[int] = 0,
        truncation_side: ByField[str] = "right",
        dtype: ByField[torch.dtype | None] = None,
        concatenate: Keys = (),
        passthrough: Keys = (),
        strict: ByField[bool] = True,
    ) -> None:
        value, values = read_option("padding_value", padding_value, as_number)
        self._padding = ZERO if value is None else Padding(value)
        self._paddings = {path: Padding(value) for path, value in values.items()}
        # Each field that an option names, with that option.
        self._named = dict.fromkeys(values, "padding_value")

        own = self._plan_layouts(
            read_keys("concatenate", concatenate),
            padding_side=padding_side,
            multiple_of=multiple_of,
            max_length=max_length,
            dim=dim,
            truncation_side=truncation_side,
            dtype=dtype,
        )
        # The path of a container -> the fields that it gains, as (option, key, new key).
        self._additions: dict[Path, list[tuple[str, Hashable, Hashable]]] = {}
        self._plan_additions(own, lengths=lengths, masks=masks)

        self._passthrough = frozenset(read_keys("passthrough", passthrough))
        for path in self._passthrough:
            if option := self._named.get(path):
                raise ValueError(f"{option} and passthrough both name {name_field(path)}")
            self._named[path] = "passthrough"
        everywhere, by_field = read_option("strict", strict, lambda value, _: bool(value))
        self._optional = frozenset(
            path for path in self._named if by_field.get(path, everywhere) is False
        )

    @staticmethod
    def for_tokenizer(tokenizer: Any, **options: Any) -> "PadCollator":
        """Replaces transformers' ``DataCollatorForSeq2Seq`` or ``DataCollatorWithPadding``.

        Token fields become int64 and are padded on the tokenizer's side: ids with its pad token,
        and labels with -100. An ``attention_mask`` is made if the samples have none. Other numeric
        fields are padded with 0, and other objects come back in lists. The options are those of
        `PadCollator`, but a single side, ``max_length`` or ``multiple_of`` concerns token fields
        only, and ``strict`` is false by default.
        """
        from pyutils.collate._tokenizer import TokenizerCollator

        return TokenizerCollator(tokenizer, **options)

    def _plan_layouts(self, concatenated: list[Path], **options: Any) -> dict[Path, dict[str, Any]]:
        """Returns what the options set for single fields, by the names in a Layout."""
        shared: dict[str, Any] = {}
        own: dict[Path, dict[str, Any]] = {}
        for option, (name, convert) in LAYOUT_OPTIONS.items():
            value, values = read_option(option, options[option], convert)
            if value is not None:
                shared[name] = value
            for path, value in values.items():
                own.setdefault(path, {})[name] = value
                self._named.setdefault(path, option)
        for path in concatenated:
            settings = own.setdefault(path, {})
            for option in ("padding_side", "multiple_of", "dim"):
                name = LAYOUT_OPTIONS[option][0]
                if settings.setdefault(name, getattr(_UNCHANGED, name)) != getattr(
                    _UNCHANGED, name
                ):
                    raise ValueError(
                        f"{option} cannot apply to the concatenated {name_field(path)}"
                    )
            settings["join"] = Join.CONCATENATE_ALL
            self._named.setdefault(path, "concatenate")
        self._layout = _UNCHANGED._replace(**shared)
        self._layouts = {path: self._layout._replace(**settings) for path, settings in own.items()}
        self._dtypes = {path: settings.get("dtype") for path, settings in own.items()}
        return own

    def _plan_additions(self, own: dict[Path, dict[str, Any]], **options: Any) -> None:
        added = set()
        layouts = dict(self._layouts)
        for option, names in options.items():
            for path, new_key in by_path({} if names is None else names, option).items():
                if not path:
                    raise ValueError(f"{option} needs the key of a field, got ()")
                if not isinstance(new_key, Hashable):
                    raise TypeError(f"the new keys in {option} must be hashable, got {new_key!r}")
                new_path = (*path[:-1], new_key)
                # An index may mean a tuple, where the new key goes unused.
                if not isinstance(path[-1], int) and new_path in added:
                    raise ValueError(f"{option} adds the key {new_key!r}, which is added already")
                added.add(new_path)
                self._additions.setdefault(path[:-1], []).append((option, path[-1], new_key))
                self._named[path] = option
                layout = layouts.get(path, self._layout)
                if option == "masks" and layout.is_end_to_end:
                    raise ValueError(f"masks cannot apply to the concatenated {name_field(path)}")
                if option == "masks" and not isinstance(new_key, int):
                    # A mask that the samples bring has to stay in step with its field.
                    inherited = layout._replace(dim=0, dtype=None)
                    layouts[new_path] = inherited._replace(**own.get(new_path, {}))
                    self._paddings.setdefault(new_path, ZERO)
        self._layouts = layouts

    def __call__(self, batch: Iterable[Any]) -> Any:
        joiner = Joiner(share=True)
        leaves: Leaves = {}
        result = self._collate(as_samples(batch, "batch"), (), joiner, leaves)
        for path in self._named:
            if path not in leaves and path not in self._optional:
                found = ", ".join(repr(p[0] if len(p) == 1 else p) for p in leaves)
                raise ValueError(
                    f"{self._named[path]} names {name_field(path)}, "
                    f"but the samples' fields are {found or 'none'}"
                )
        joiner.finish()
        reshapes = self._layout.multiple_of > 1 or self._layout.max_length != NO_LIMIT
        if reshapes and len(leaves) > 1 and not self._warned:
            self._warn_of_reshaping(joiner, leaves)
        return result

    def _collate(
        self, samples: Samples, path: Path, joiner: Joiner, leaves: Leaves, measured: bool = False
    ) -> Any:
        layout = self._layouts.get(path, self._layout)
        padding = self._paddings.get(path, self._padding)
        out: Any = None
        column = None
        if path in self._passthrough:
            out = list(samples)
        elif measured or (out := joiner.try_join(samples, layout, padding)) is None:
            if (kind := classify(samples[0])) in _CONTAINERS:
                return self._collate_container(kind, samples, path, joiner, leaves)
            if is_text(samples, path):
                out = list(samples)
            elif measured:
                column = joiner.read(samples, layout, padding, path)
                out = joiner.write(column, padding, path)
            else:
                out = joiner.join(samples, layout, padding, path)
        leaves[path] = samples, out, column
        return out

    def _collate_container(
        self, kind: Kind, samples: Samples, path: Path, joiner: Joiner, leaves: Leaves
    ) -> Any:
        first = samples[0]
        if path in self._optional:  # or the option would be dropped in silence
            raise ValueError(
                f"{self._named[path]} names {name_field(path)}, which holds other fields: "
                "name those, with tuples of keys"
            )
        columns = joiner.split(kind, samples, path)
        additions = self._additions.get(path, ())
        if additions and self._optional and kind is not Kind.TUPLE:
            additions = [
                (option, key, new_key)
                for option, key, new_key in additions
                if not (option == "masks" and new_key in columns and (*path, key) in self._optional)
            ]
        measured = {key for _, key, _ in additions} if additions else ()
        fields = {
            key: self._collate(column, (*path, key), joiner, leaves, key in measured)
            for key, column in columns.items()
        }
        for option, key, new_key in additions:
            if (*path, key) in leaves:  # otherwise __call__ reports it, once it knows every field
                new_path = (*path, new_key)
                out = self._measure(
                    option, (*path, key), self._dtypes.get(new_path), joiner, leaves
                )
                fields[_place(kind, first, fields, option, new_key)] = out
                if new_path in self._named:
                    leaves.setdefault(new_path, ((), None, None))
        if kind is Kind.MAPPING:
            return fields
        if kind is Kind.DATACLASS:
            return with_fields(first, fields)  # type: ignore[arg-type]
        return first._make(fields.values()) if kind is Kind.NAMEDTUPLE else tuple(fields.values())

    def _measure(
        self, option: str, path: Path, dtype: torch.dtype | None, joiner: Joiner, leaves: Leaves
    ) -> Tensor:
        _, _, column = leaves[path]
        if column is None or column.holds_scalars:
            raise ValueError(f"{option} names {name_field(path)}, which is not a padded field")
        if option == "masks":
            return joiner.mask(column, self._layouts.get(path, self._layout), dtype or torch.bool)
        layout = _UNCHANGED if dtype is None else _UNCHANGED._replace(dtype=dtype)
        lengths = column.lengths()
        out = joiner.try_join(lengths, layout, ZERO)
        return joiner.join(lengths, layout, ZERO, path) if out is None else out

    def _warn_of_reshaping(self, joiner: Joiner, leaves: Leaves) -> None:
        """One ``max_length`` or ``multiple_of`` is seldom meant for an image beside the ids."""
        ranks = {
            path: out.ndim - (not self._layouts.get(path, self._layout).is_end_to_end)
            for path, (_, out, _) in leaves.items()
            if isinstance(out, Tensor)
        }
        if max(ranks.values(), default=0) < 2 or 1 not in ranks.values():
            return
        for path in (path for path, rank in ranks.items() if rank > 1):
            layout = self._layouts.get(path, self._layout)
            column = joiner.read(leaves[path][0], _UNCHANGED._replace(dim=layout.dim), ZERO, path)
            longest = max(column.lengths())
            # An option is either one value or by key, so a field's own shows as the default here.
            if longest > self._layout.max_length:
                option = "max_length"
            elif min(longest, layout.max_length) % min(
                layout.multiple_of, self._layout.multiple_of
            ):
                option = "multiple_of"
            else:
                continue
            self._warned = True
            warn(
                f"{option}={getattr(layout, option)} also changes dimension {layout.dim} of "
                f"{name_field(path)}, which has {ranks[path]} dimensions. To choose the fields, "
                f"pass {option}={{key: value}}.",
            )
            return


def _place(
    kind: Kind, first: Any, fields: dict[Hashable, Any], option: str, new_key: Hashable
) -> Hashable:
    """The key under which a container like ``first`` gains a field."""
    if kind is Kind.TUPLE:
        return len(fields)
    if kind is not Kind.MAPPING:
        raise ValueError(
            f"{option} cannot add a field to {type(first).__name__}, whose fields are fixed"
        )
    if new_key in fields:
        raise ValueError(f"{option} adds the key {new_key!r}, which the batch has already")
    return new_key
