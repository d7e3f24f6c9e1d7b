from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor

from pyutils._core.checks import check_int
from pyutils._core.nested import with_fields
from pyutils.collate._joiner import Joiner
from pyutils.collate._layout import NO_LIMIT, Join, Layout, is_left
from pyutils.collate._padding import ZERO, Number, Padding, as_number
from pyutils.collate._structure import (
    MAX_DEPTH,
    Path,
    Samples,
    as_samples,
    is_dataclass_instance,
    is_namedtuple,
    name_field,
    require_alike,
    split_dataclasses,
    split_sequences,
)

_TEXT = (str, bytes, type(None))


class PadCollator:
    """A picklable ``collate_fn`` that pads every numeric field of nested samples.

    It recurses through mappings, tuples, namedtuples and dataclasses. Tensors, arrays and Python
    lists of numbers are padded in every dimension that is ragged; strings and None come back in
    lists. In the options a key is a mapping's key, a tuple's index or a field's name, and a tuple
    of keys leads to a nested field.

    Args:
        padding_value: One value, or ``{key: value}``, where the fields left out get 0.
        padding_side: ``"right"`` or ``"left"``, for the first dimension.
        multiple_of: The padded length is rounded up to a multiple of this.
        max_length: Longer samples keep their first ``max_length`` steps.
        lengths: ``{key: new_key}`` adds the field's int64 lengths beside it, on the CPU.
        masks: ``{key: new_key}`` adds a bool mask beside the field, true on its real steps.
    """

    def __init__(
        self,
        padding_value: Number | Mapping[Any, Number] = 0,
        *,
        padding_side: str = "right",
        multiple_of: int = 1,
        max_length: int | None = None,
        lengths: Mapping[Any, Hashable] | None = None,
        masks: Mapping[Any, Hashable] | None = None,
    ) -> None:
        self._layout = Layout(
            Join.PAD_ALL,
            pad_left=is_left(padding_side),
            multiple_of=_as_count(multiple_of, "multiple_of"),
            max_length=NO_LIMIT if max_length is None else _as_count(max_length, "max_length"),
        )
        self._padding = ZERO
        self._paddings: dict[Path, Padding] = {}
        if isinstance(padding_value, Mapping):
            for path, value in _by_path(padding_value, "padding_value").items():
                option = f"padding_value for {name_field(path)}"
                self._paddings[path] = Padding(as_number(value, option))
        else:
            self._padding = Padding(as_number(padding_value, "padding_value"))

        # The path of a container -> the fields that it gains, as (option, key, new key).
        self._additions: dict[Path, list[tuple[str, Hashable, Hashable]]] = {}
        self._measured: dict[Path, str] = {}
        for option, names in (("lengths", lengths), ("masks", masks)):
            for path, new_key in _by_path({} if names is None else names, option).items():
                self._plan_addition(option, path, new_key)
        self._named = dict.fromkeys(self._paddings, "padding_value") | self._measured

    def _plan_addition(self, option: str, path: Path, new_key: Hashable) -> None:
        if not path:
            raise ValueError(f"{option} needs the key of a field, got ()")
        if not isinstance(new_key, Hashable):
            raise TypeError(f"the new keys in {option} must be hashable, got {new_key!r}")
        beside = self._additions.setdefault(path[:-1], [])
        # An index may mean a tuple, where the new key goes unused.
        if not isinstance(path[-1], int) and any(new_key == taken for _, _, taken in beside):
            raise ValueError(f"{option} adds the key {new_key!r}, which is added already")
        beside.append((option, path[-1], new_key))
        self._measured.setdefault(path, option)

    def __call__(self, batch: Iterable[Any]) -> Any:
        joiner = Joiner(share=True)
        leaves: dict[Path, Any] = {}
        result = self._collate(as_samples(batch, "batch"), (), joiner, leaves)
        for path in self._named:
            self._require_field(path, leaves)
        joiner.finish()
        return result

    def _require_field(self, path: Path, leaves: dict[Path, Any]) -> None:
        if path not in leaves:
            found = ", ".join(repr(p[0] if len(p) == 1 else p) for p in leaves)
            raise ValueError(
                f"{self._named[path]} names {name_field(path)}, "
                f"but the samples' fields are {found or 'none'}"
            )

    def _collate(
        self, samples: Samples, path: Path, joiner: Joiner, leaves: dict[Path, Any]
    ) -> Any:
        """Notes each field in ``leaves``, with its column if lengths or a mask will need it."""
        padding = self._paddings.get(path, self._padding)
        measured = path in self._measured
        if not measured and (out := joiner.try_join(samples, self._layout, padding)) is not None:
            leaves[path] = None
            return out

        first = samples[0]
        if isinstance(first, Mapping):
            columns = joiner.split_mappings(samples, path)
        elif isinstance(first, tuple):
            columns = split_sequences(samples, path)
        elif is_dataclass_instance(first):
            columns = split_dataclasses(samples, path)
        else:
            leaves[path] = None
            if _is_text(samples, path):
                return list(samples)
            if not measured:
                return joiner.join(samples, self._layout, padding, path)
            leaves[path] = joiner.read(samples, self._layout, padding, path)
            return joiner.write(leaves[path], padding, path)

        fields = {
            key: self._collate(column, (*path, key), joiner, leaves)
            for key, column in columns.items()
        }
        for option, key, new_key in self._additions.get(path, ()):
            if (*path, key) in leaves:  # otherwise __call__ reports it, once it knows every field
                tensor = self._measure(option, (*path, key), joiner, leaves[(*path, key)])
                fields[_place(first, fields, option, new_key)] = tensor
        return _rebuild(first, fields)

    def _measure(self, option: str, path: Path, joiner: Joiner, column: Any) -> Tensor:
        if column is None or column.holds_scalars:
            raise ValueError(f"{option} names {name_field(path)}, which is not a padded field")
        if option == "masks":
            return joiner.mask(column, self._layout.pad_left)
        lengths = column.lengths()
        out = joiner.try_join(lengths, self._layout, ZERO)
        return joiner.join(lengths, self._layout, ZERO, path) if out is None else out


def _as_count(value: Any, option: str) -> int:
    if isinstance(value, bool):  # as if the option were a switch
        raise TypeError(f"{option} must be an integer, got {value!r}")
    return check_int(option, value, 1, NO_LIMIT)


def _by_path(values: Mapping[Any, Any], option: str) -> dict[Path, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{option} must be a mapping from a key to a new key, got {values!r}")
    return {key if isinstance(key, tuple) else (key,): value for key, value in values.items()}


def _is_text(samples: Samples, path: Path) -> bool:
    """Whether a field holds strings or None, alone or in lists, such as words before their ids."""
    if isinstance(samples[0], _TEXT):
        require_alike(samples, path, lambda sample: isinstance(sample, _TEXT))
        return True
    for value in samples:
        for _ in range(MAX_DEPTH):
            if not isinstance(value, (list, tuple)) or not value:
                break
            value = value[0]
        if not isinstance(value, (list, tuple)):
            is_text = isinstance(value, (str, bytes)) and isinstance(samples[0], list)
            if is_text:
                require_alike(samples, path, lambda sample: isinstance(sample, (list, tuple)))
            return is_text
    return False


def _place(first: Any, fields: dict[Hashable, Any], option: str, new_key: Hashable) -> Hashable:
    """The key under which a container like ``first`` gains a field."""
    if isinstance(first, Mapping):
        if new_key in fields:
            raise ValueError(f"{option} adds the key {new_key!r}, which the batch has already")
        return new_key
    if isinstance(first, tuple) and not is_namedtuple(first):
        return len(fields)
    raise ValueError(
        f"{option} cannot add a field to {type(first).__name__}, whose fields are fixed"
    )


def _rebuild(first: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(first, Mapping):
        return fields
    if is_namedtuple(first):
        return first._make(fields.values())
    if isinstance(first, tuple):
        return tuple(fields.values())
    return with_fields(first, fields)
