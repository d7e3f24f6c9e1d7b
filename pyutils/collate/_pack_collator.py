from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from pyutils._core.nested import Kind, classify
from pyutils.collate._joiner import Joiner
from pyutils.collate._layout import IGNORED_LABEL, Join, Layout, as_count, round_up
from pyutils.collate._padding import ZERO, Padding, as_number
from pyutils.collate._structure import (
    Samples,
    as_samples,
    first_number,
    is_as_long_as,
    is_integer,
    name_field,
    name_sample,
    names_labels,
)
from pyutils.collate._tokenizer import IDS, MASK
from pyutils.ops.columns import mark_sequences

_ADDED = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")
_ADDED_NUMBERS = ("max_length_q", "max_length_k", "use_cache")
_IGNORED = Padding(IGNORED_LABEL)
_MAX_TOKENS = 2**31 - 1  # the offsets are int32


class PackCollator:
    """A picklable ``collate_fn`` that joins a batch into one row, with no padding between samples.

    The result has what transformers' models need to keep the samples apart: ``position_ids``,
    ``seq_idx``, ``cu_seq_lens_q``, ``cu_seq_lens_k``, ``max_length_q``, ``max_length_k`` and
    ``use_cache=False``. Other fields with an entry for each token are joined too, and the rest
    come one for each sample. ``attention_mask`` and empty samples are dropped.

    Args:
        key: The field that holds the token ids. A sample may also be the ids alone.
        labels: The field that holds the labels, which are the ids if it is absent. The first label
            of each sample becomes -100, for a model that shifts them. None makes no labels: use
            it for labels that are shifted already.
        multiple_of: The row is padded to a multiple of this, with one more sequence. There, an
            integer field whose name ends in ``labels`` gets -100.
        padding_value: The id that pads it.

    Example:
        >>> batch = pyutils.PackCollator()([[5, 6, 7], [8, 9]])
        >>> batch["labels"].tolist(), batch["position_ids"].tolist()
        ([[-100, 6, 7, -100, 9]], [[0, 1, 2, 0, 1]])
    """

    def __init__(
        self,
        *,
        key: Hashable = IDS,
        labels: Hashable | None = "labels",
        multiple_of: int = 1,
        padding_value: int = 0,
    ) -> None:
        if key == labels:
            raise ValueError(f"key and labels must differ, got {key!r} for both")
        self._key, self._labels = key, labels
        self._row = Layout(Join.PACK, multiple_of=as_count(multiple_of, "multiple_of"))
        self._token_row = self._row._replace(dtype=torch.int64)
        self._padding = Padding(as_number(padding_value, "padding_value"))
        if self._padding[torch.int64] is None:
            raise ValueError(f"padding_value must be a token id, got {padding_value!r}")

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("_row", "_token_row", "_padding")}
        return state | {"multiple_of": self._row.multiple_of, "padding_value": self._padding.value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_row" not in state:  # which version 0.2.0 stored
            options = {name: state.pop(name) for name in ("multiple_of", "padding_value")}
            PackCollator.__init__(self, **options)
        vars(self).update(state)

    def __call__(self, batch: Iterable[Any]) -> dict[Hashable, Any]:
        with Joiner(share=True) as joiner:
            samples = as_samples(batch, "batch")
            columns = {self._key: samples}
            if classify(samples[0]) is Kind.MAPPING:
                columns = joiner.split(Kind.MAPPING, samples, ())
            self._check_keys(columns)
            column = self._read_tokens(self._key, columns, self._padding, joiner)
            shape, lengths, device = column.shape, column.lengths(), column.device
            out: dict[Any, Any] = {self._key: joiner.write(column, self._padding, (self._key,))}
            has_labels = any(label is not None for label in columns.get(self._labels, ()))
            if has_labels:
                column = self._read_tokens(self._labels, columns, _IGNORED, joiner)
                self._require_lengths(self._labels, column.lengths(), lengths)
                out[self._labels] = joiner.write(column, _IGNORED, (self._labels,))
            elif self._labels is not None:
                out[self._labels] = joiner.empty(shape, torch.int64, device)

            tokens = sum(lengths)
            sequences = [length for length in (*lengths, shape[1] - tokens) if length]
            positions = joiner.empty(shape, torch.int64, device)
            sequence_ids = joiner.empty(shape, torch.int32, device)
            offsets = joiner.empty((len(sequences) + 1,), torch.int32, device)
            out.update(zip(_ADDED, (positions, sequence_ids, offsets, offsets), strict=True))
            # With a cache, transformers ignores the boundaries and samples attend to each other.
            out.update(zip(_ADDED_NUMBERS, (max(sequences), max(sequences), False), strict=True))
            for key, values in columns.items():
                if key == MASK:
                    _require_no_padding(values, joiner.direct)
                elif key not in (self._key, self._labels):
                    out[key] = self._collate_other(key, samples, values, lengths, joiner)

        labels = None if self._labels is None else out[self._labels]
        if labels is not None and not has_labels:
            labels.copy_(out[self._key])
            if tokens < shape[1]:
                labels[0, tokens:] = IGNORED_LABEL
        marks = (positions, sequence_ids, offsets, labels)
        mark_sequences(sequences, *marks, IGNORED_LABEL, joiner.direct)
        return out

    def _check_keys(self, columns: dict[Hashable, Samples]) -> None:
        if self._key not in columns:
            found = ", ".join(map(repr, columns)) or "none"
            raise ValueError(f"key is {self._key!r}, but the samples' fields are {found}")
        for key in columns:
            if key in _ADDED or key in _ADDED_NUMBERS:
                raise ValueError(
                    f"PackCollator adds the key {key!r}, which the samples have already"
                )

    def _read_tokens(
        self, key: Hashable, columns: dict[Hashable, Samples], padding: Padding, joiner: Joiner
    ) -> Any:
        rows = columns[key]
        if isinstance(rows[0], tuple):
            rows = [list(row) if isinstance(row, tuple) else row for row in rows]
        try:  # before the cast to int64, which takes memory
            count = sum(map(Tensor.numel if type(rows[0]) is Tensor else len, rows))
        except TypeError:
            sized = [r for r in rows if isinstance(r, list) or getattr(r, "ndim", 0) > 0]
            count = sum(map(len, sized))
        if (count := round_up(count, self._row.multiple_of)) > _MAX_TOKENS:
            raise ValueError(f"a packed batch needs 1 to {_MAX_TOKENS} tokens, got {count}")
        column = joiner.read(rows, self._token_row, padding, (key,))
        if len(shape := column.shape) != 2:
            raise ValueError(
                f"{name_field((key,))} needs one integer for each token, "
                f"but its samples have {len(shape) - 1} dimensions"
            )
        if not shape[1] and key == self._key:
            raise ValueError(f"a packed batch needs 1 to {_MAX_TOKENS} tokens, got 0")
        return column

    def _require_lengths(self, key: Hashable, own: list[int], of_ids: list[int]) -> None:
        for index in range(len(own)) if own != of_ids else ():
            if own[index] != of_ids[index]:
                raise ValueError(
                    f"{name_sample(index, (key,))} has {own[index]} tokens, "
                    f"but its {name_field((self._key,))} has {of_ids[index]}"
                )

    def _collate_other(
        self, key: Hashable, samples: Samples, values: Samples, lengths: list[int], joiner: Joiner
    ) -> Any:
        number = first_number(samples, key)
        layout = self._row
        if number is None or not is_as_long_as(samples, key, self._key):
            layout = Layout(Join.PAD_ALL)
            values = [value for value, length in zip(values, lengths, strict=True) if length]
        if number is None:
            return values
        # Padded with 0, labels that are shifted already would train the model on the padding.
        if names_labels(key) and is_integer(number):
            return joiner.join(values, layout._replace(dtype=torch.int64), _IGNORED, (key,))
        return joiner.join(values, layout, ZERO, (key,))


def _require_no_padding(masks: Samples, direct: bool) -> None:
    """Once the mask is dropped, nothing would keep the model from training on pad tokens."""
    if all(type(mask) is list and mask.count(1) == len(mask) for mask in masks):
        return
    joined = Joiner(False, direct).join(masks, Layout(Join.PAD_ALL), Padding(1), (MASK,))
    if joined.ndim != 2:
        raise ValueError(
            f"{name_field((MASK,))} needs one number for each token, but its samples have "
            f"{joined.ndim - 1} dimensions: tokenize each sample without return_tensors"
        )
    if not joined.all():
        where = name_sample(int((joined == 0).nonzero()[0, 0]), (MASK,))
        raise ValueError(
            f"{where} has a 0, so the sample is padded already: tokenize without padding"
        )
