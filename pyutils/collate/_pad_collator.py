from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import torch

from pyutils.collate._collate import collate
from pyutils.collate._fields import Options, make_fields, read_options
from pyutils.collate._old_pickles import upgrade_pad_collator
from pyutils.collate._padding import Number
from pyutils.collate._structure import as_samples
from pyutils.collate._tokenizer import TokenizerFields, read_tokenizer, rename_labels

T = TypeVar("T")
ByField: TypeAlias = T | Mapping[Any, T]
Keys: TypeAlias = Hashable | Iterable[Hashable] | Mapping[Any, bool]


class PadCollator:
    """A picklable ``collate_fn`` that pads every numeric field of nested samples.

    It recurses through mappings, tuples, namedtuples and dataclasses. Each option takes one value
    for all fields, or ``{key: value}``. A key is a mapping's key, a tuple's index or a field's
    name, and a tuple of keys leads to a nested field.

    Args:
        padding_value: What fills the padding.
        padding_side: ``"right"`` or ``"left"``.
        multiple_of: The padded length is rounded up to a multiple of this, after any cut.
        max_length: Longer samples are cut to this length.
        lengths: ``{key: new_key}`` adds the field's int64 lengths after the cut, on the CPU. A
            tuple gains lengths, then masks, at its end.
        masks: ``{key: new_key}`` adds a bool mask beside the field, false on its padding.
        dim: The dimension of a sample that side, cut, rounding, lengths and masks concern. Other
            ragged dimensions are padded at their end.
        truncation_side: The side that ``max_length`` removes.
        dtype: The dtype of the result, or by key that of added lengths or a mask.
        concatenate: Keys that are joined along their first dimension, with no batch dimension.
        passthrough: Keys that come back as lists, whatever they hold.
        strict: If false, an option may name a field that is absent, and a mask that the samples
            bring is padded, not made.

    Example:
        >>> batch = pyutils.PadCollator(-1, lengths={"ids": "n"})([{"ids": [5, 6]}, {"ids": [7]}])
        >>> batch["ids"].tolist(), batch["n"].tolist()
        ([[5, 6], [7, -1]], [2, 1])
    """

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
        options = read_options(
            padding_value=padding_value,
            padding_side=padding_side,
            multiple_of=multiple_of,
            max_length=max_length,
            lengths=lengths,
            masks=masks,
            dim=dim,
            truncation_side=truncation_side,
            dtype=dtype,
            concatenate=concatenate,
            passthrough=passthrough,
            strict=strict,
        )
        self._configure(options, None)

    @staticmethod
    def for_tokenizer(tokenizer: Any, **options: Any) -> "PadCollator":
        """Replaces transformers' ``DataCollatorForSeq2Seq`` or ``DataCollatorWithPadding``.

        Token fields become int64 and are padded on the tokenizer's side: ids with its pad token,
        and labels with -100. So are prefixed ones, such as ``chosen_labels``, and any vector as
        long as the ids is padded like them, with 0. An ``attention_mask`` is made if the samples
        have none, and ``label`` or ``label_ids`` is renamed to ``labels``. Other numeric fields
        are padded with 0, and other objects come back in lists.

        Args:
            tokenizer: Its pad token and sides are read once.
            **options: Those of `PadCollator`, with ``strict=False``. One side, ``dim``,
                ``max_length`` or ``multiple_of`` concerns the token fields, and one
                ``padding_value`` or ``dtype`` the others. What is set by key for the ids also
                applies to the fields that are as long.

        Returns:
            A collator of mappings, which gives a ``dict``.

        Example:
            >>> import types
            >>> collator = pyutils.PadCollator.for_tokenizer(types.SimpleNamespace(pad_token_id=0))
            >>> collator([{"input_ids": [5, 6]}, {"input_ids": [7]}])["attention_mask"].tolist()
            [[1, 1], [1, 0]]
        """
        settings, collator = read_tokenizer(tokenizer), PadCollator(**options)
        collator._configure({name: collator._options[name] for name in options}, settings)
        return collator

    def _configure(self, options: Options, tokenizer: dict[str, Any] | None) -> None:
        self._options, self._tokenizer = options, tokenizer
        self._fields = TokenizerFields(tokenizer, options) if tokenizer else make_fields(options)

    def __call__(self, batch: Iterable[Any]) -> Any:
        out = collate(as_samples(batch, "batch"), self._fields)
        return rename_labels(out) if self._tokenizer else out

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fields"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_pad_collator(state) if "_layout" in state else state)
        self._configure(self._options, self._tokenizer)
