from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from pyutils._core.nested import Kind, classify
from pyutils.collate._fields import first_number, is_as_long_as, is_integer
from pyutils.collate._joiner import Joiner
from pyutils.collate._layout import IGNORED_LABEL, Join, Layout, as_count
from pyutils.collate._padding import ZERO, Padding, as_number
from pyutils.collate._structure import Samples, as_samples, name_field, name_sample
from pyutils.ops.sequences import mark_sequences

_MASK = "attention_mask"
_ADDED = (
    "position_ids",
    "seq_idx",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
)
_PADDED, _JOINED = Layout(Join.PAD_ALL), Layout(Join.CONCATENATE_ALL)
_IGNORED = Padding(IGNORED_LABEL)
_MAX_TOKENS = 2**31 - 1  # the offsets are int32


class PackCollator:
    """A picklable ``collate_fn`` that joins a batch into one row, with no padding between samples.

    The result has what transformers' models need to keep the samples apart: ``position_ids``,
    ``seq_idx``, ``cu_seq_lens_q``, ``cu_seq_lens_k``, ``max_length_q`` and ``max_length_k``. Call
    the model with ``use_cache=False``. Other fields with an entry for each token are joined too,
    and the rest come one for each sample. ``attention_mask`` and empty samples are dropped.

    Args:
        key: The field that holds the token ids. A sample may also be the ids alone.
        labels: The field that holds the labels, which are the ids if it is absent. The first label
            of each sample becomes -100, for a model that shifts them. None makes no labels.
        multiple_of: The row is padded to a multiple of this, with one more sequence.
        padding_value: The id that pads it.
    """

    def __init__(
        self,
        *,
        key: Hashable = "input_ids",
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

    def __call__(self, batch: Iterable[Any]) -> dict[Hashable, Any]:
        samples = as_samples(batch, "batch")
        joiner = Joiner(share=True)
        if classify(samples[0]) is Kind.MAPPING:
            columns = joiner.split(Kind.MAPPING, samples, ())
        else:
            columns = {self._key: samples}
        self._check_keys(columns)

        ids, shape, lengths = self._join_tokens(self._key, columns, self._padding, joiner)
        if not 0 < shape[1] <= _MAX_TOKENS:
            raise ValueError(f"a packed batch needs 1 to {_MAX_TOKENS} tokens, got {shape[1]}")
        out: dict[Hashable, Any] = {self._key: ids}
        has_labels = any(label is not None for label in columns.get(self._labels, ()))
        labels = None
        if has_labels:
            labels, _, own_lengths = self._join_tokens(self._labels, columns, _IGNORED, joiner)
            self._require_lengths(own_lengths, lengths)
        elif self._labels is not None:
            labels = joiner.empty(shape, torch.int64, ids.device)
        if labels is not None:
            out[self._labels] = labels

        real = sum(lengths)
        sequences = [length for length in (*lengths, shape[1] - real) if length]
        positions = joiner.empty(shape, torch.int64, ids.device)
        sequence_ids = joiner.empty(shape, torch.int32, ids.device)
        offsets = joiner.empty((len(sequences) + 1,), torch.int32, ids.device)
        longest = max(sequences)
        added = (positions, sequence_ids, offsets, offsets, longest, longest)
        out.update(zip(_ADDED, added, strict=True))
        for key in columns:
            if key == _MASK:
                _require_no_padding(columns[key])
            elif key not in (self._key, self._labels):
                out[key] = self._collate_other(key, samples, columns[key], lengths, joiner)

        joiner.finish()
        if labels is not None and not has_labels:
            labels.copy_(ids)
            if real < shape[1]:
                labels[0, real:] = IGNORED_LABEL
        marks = (positions, sequence_ids, offsets, labels)
        mark_sequences(sequences, *marks, IGNORED_LABEL, joiner.direct)
        return out

    def _check_keys(self, columns: dict[Hashable, Samples]) -> None:
        if self._key not in columns:
            found = ", ".join(map(repr, columns)) or "none"
            raise ValueError(f"key is {self._key!r}, but the samples' fields are {found}")
        for key in _ADDED:
            if key in columns:
                raise ValueError(
                    f"PackCollator adds the key {key!r}, which the samples have already"
                )

    def _join_tokens(
        self, key: Hashable, columns: dict[Hashable, Samples], padding: Padding, joiner: Joiner
    ) -> tuple[Tensor, tuple[int, ...], list[int]]:
        rows = columns[key]
        if isinstance(rows[0], tuple):
            rows = [list(row) if isinstance(row, tuple) else row for row in rows]
        column = joiner.read(rows, self._token_row, padding, (key,))
        shape = column.shape
        if len(shape) != 2:
            raise ValueError(
                f"{name_field((key,))} needs one integer for each token, "
                f"but its samples have {len(shape) - 1} dimensions"
            )
        return joiner.write(column, padding, (key,)), shape, column.lengths()

    def _require_lengths(self, of_labels: list[int], of_ids: list[int]) -> None:
        if of_labels != of_ids:
            index = next(i for i, length in enumerate(of_ids) if length != of_labels[i])
            raise ValueError(
                f"{name_sample(index, (self._labels,))} has {of_labels[index]} steps, "
                f"but its {name_field((self._key,))} has {of_ids[index]}"
            )

    def _collate_other(
        self, key: Hashable, samples: Samples, values: Samples, lengths: list[int], joiner: Joiner
    ) -> Any:
        number = first_number(samples, key)
        is_numeric = number is not None
        if is_numeric and is_as_long_as(samples, key, self._key):
            # Padded with 0, labels that are shifted already would train the model on the padding.
            if isinstance(key, str) and key.endswith("labels") and is_integer(number):
                return joiner.join(values, self._token_row, _IGNORED, (key,))
            return joiner.join(values, self._row, ZERO, (key,))
        kept = [value for value, length in zip(values, lengths, strict=True) if length]
        return joiner.join(kept, _PADDED, ZERO, (key,)) if is_numeric else kept


def _require_no_padding(masks: Samples) -> None:
    """Once the mask is dropped, nothing would keep the model from training on pad tokens."""
    if all(type(mask) is list and mask.count(1) == len(mask) for mask in masks):
        return
    if Joiner(share=False).join(masks, _JOINED, ZERO, (_MASK,)).all():
        return
    index = next(i for i, mask in enumerate(masks) if not torch.tensor(list(mask)).all())
    raise ValueError(
        f"{name_sample(index, (_MASK,))} has a 0, so the sample is padded already: "
        "tokenize without padding"
    )
