"""`PadCollator.for_tokenizer`: chooses a collator's options from the samples' fields."""

import enum
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from pyutils._core.nested import Kind, classify
from pyutils.collate._fields import first_number, is_as_long_as, is_integer, rank_of
from pyutils.collate._layout import IGNORED_LABEL
from pyutils.collate._options import by_path, read_keys
from pyutils.collate._pad_collator import PadCollator
from pyutils.collate._structure import Samples, as_samples, name_sample

_IDS, _MASK = "input_ids", "attention_mask"
_LABELS = ("labels", "label", "label_ids")
# What a tokenizer returns beside the ids, with an entry for each token.
_COMPANIONS = (_MASK, "token_type_ids", "special_tokens_mask")
# These may have a row for each token, but the names have other uses too.
_TOKEN_ROWS = ("offset_mapping", "bbox")
_TOKEN_OPTIONS = ("padding_side", "multiple_of", "max_length", "truncation_side", "dim")


class Role(enum.IntEnum):
    OBJECT = 0  # comes back in a list
    DATA = 1  # is padded with no regard to the tokenizer
    ALIGNED = 2  # has a row for each token, or is as long by chance: takes only the side
    TOKENS = 3


# A field's key and role, the ids that it must stay in step with, and whether to widen it to int64.
Field = tuple[Hashable, Role, str | None, bool]


class TokenizerCollator(PadCollator):
    def __init__(self, tokenizer: Any, **options: Any) -> None:
        if not hasattr(tokenizer, "pad_token_id"):
            raise TypeError(
                "for_tokenizer needs a tokenizer with a pad_token_id, "
                f"got {type(tokenizer).__name__}. For a processor, pass processor.tokenizer."
            )
        if tokenizer.pad_token_id is None or tokenizer.pad_token_id < 0:
            raise ValueError(
                "the tokenizer has no pad token. Set one first, for example with "
                "tokenizer.pad_token = tokenizer.eos_token"
            )
        self._options: dict[str, Any] = {"strict": False} | options
        self._tokenizer_sides: dict[str, Any] = {
            side: getattr(tokenizer, side, "right") for side in ("padding_side", "truncation_side")
        }
        super().__init__(**self._tokenizer_sides | self._options)
        self._values = {
            _IDS: tokenizer.pad_token_id,
            "token_type_ids": getattr(tokenizer, "pad_token_type_id", 0),
            "special_tokens_mask": 1,
        } | dict.fromkeys(_LABELS, IGNORED_LABEL)
        self._makes_mask = _MASK in getattr(tokenizer, "model_input_names", [_MASK])
        self._is_by_key = any(isinstance(options.get(name), Mapping) for name in _TOKEN_OPTIONS)
        self._collators: dict[tuple[Field, ...], PadCollator] = {}

    def __call__(self, batch: Iterable[Any]) -> Any:
        samples = as_samples(batch, "batch")
        if classify(samples[0]) is not Kind.MAPPING:
            raise TypeError(
                "for_tokenizer collates mappings, such as a tokenizer returns, "
                f"but sample 0 has type {type(samples[0]).__name__}"
            )
        fields = tuple(self._describe(key, samples) for key in samples[0])
        if fields not in self._collators:
            self._collators[fields] = self._make_collator(fields, samples[0])
        out = self._collators[fields](samples)
        for key in _LABELS:
            if isinstance(out.get(key), list) and all(label is None for label in out[key]):
                del out[key]
            elif key in out and "labels" not in out:
                out["labels"] = out.pop(key)
        return out

    def _describe(self, key: Hashable, samples: Samples) -> Field:
        first = samples[0]
        name, ids = _parse_key(key, first)
        number = first_number(samples, key)
        if number is None and not (name == _IDS or name in _COMPANIONS):
            return key, Role.OBJECT, None, False
        if name in _LABELS:
            return self._describe_labels(key, ids or _IDS, number, samples)
        if ids is not None:
            return key, Role.TOKENS, ids, is_integer(number)
        if is_as_long_as(samples, key, _IDS):
            is_sure = rank_of(first[key]) == (2 if key in _TOKEN_ROWS else 1)
            return key, Role.TOKENS if is_sure else Role.ALIGNED, _IDS, False
        return key, Role.DATA, None, False

    def _describe_labels(self, key: Hashable, ids: str, number: Any, samples: Samples) -> Field:
        if is_integer(number):
            in_step = self._is_by_key and is_as_long_as(samples, key, ids)
            # Python's ints need no widening, and a regression label of 1 may come before 0.5.
            return key, Role.TOKENS, ids if in_step else None, type(number) is not int
        # Floats of one length may be a score for each class, as long as the ids by chance.
        if is_as_long_as(samples, key, ids) and len({len(sample[key]) for sample in samples}) > 1:
            return key, Role.TOKENS if rank_of(samples[0][key]) == 1 else Role.ALIGNED, ids, False
        return key, Role.DATA, None, False

    def _make_collator(self, fields: tuple[Field, ...], first: Mapping[Any, Any]) -> PadCollator:
        if _IDS in first and rank_of(first[_IDS]) != 1 and "dim" not in self._options:
            raise ValueError(
                f"{name_sample(0, (_IDS,))} has {rank_of(first[_IDS])} dimensions, not one. "
                "Tokenize each sample without return_tensors, or pass dim=-1 for several rows."
            )
        options = self._tokenizer_sides | self._options
        chosen = {path[0] for path in self._named if path}
        fields = tuple(field for field in fields if field[:1] not in self._passthrough)
        for option in filter(options.__contains__, _TOKEN_OPTIONS):
            options[option] = self._spread(option, options[option], fields)

        values, dtypes = {}, {}
        for key, role, _, widens in fields:
            if role is Role.TOKENS:
                values[key] = self._values.get(_parse_key(key, first)[0], 0)
            if widens:
                dtypes[key] = torch.int64
        masks = by_path(options.get("masks") or {}, "masks")
        if self._makes_mask and _IDS in values and _MASK not in first:
            masks.setdefault((_IDS,), _MASK)
            if masks[_IDS,] == _MASK:
                dtypes[_MASK] = torch.int64
        others = [key for key, role, _, _ in fields if role is not Role.OBJECT]
        objects = [key for key, role, _, _ in fields if role is Role.OBJECT and key not in chosen]
        options.update(
            padding_value=_merge(options.get("padding_value", {}), values, others),
            dtype=_merge(options.get("dtype", {}), dtypes, [k for k in others if k not in values]),
            masks=masks,
            passthrough=[*self._passthrough, *((key,) for key in objects)],
        )
        return PadCollator(**options)

    def _spread(self, option: str, value: Any, fields: tuple[Field, ...]) -> dict[Any, Any]:
        """``option`` by key: one value goes to all token fields, the ids' to their companions."""
        own = by_path(value, option) if isinstance(value, Mapping) else {}
        default = self._tokenizer_sides.get(option) if isinstance(value, Mapping) else value
        concatenated = read_keys("concatenate", self._options.get("concatenate", ()))
        least = Role.ALIGNED if option == "padding_side" else Role.TOKENS
        spread = {
            (key,): own.get((ids,), default)
            for key, role, ids, _ in fields
            if role >= least and (key,) not in concatenated
        }
        return {path: value for path, value in spread.items() if value is not None} | own


def _parse_key(key: Hashable, sample: Mapping[Any, Any]) -> tuple[Any, str | None]:
    """A key without a prefix such as ``chosen_`` or ``decoder_``, and the key of its ids."""
    if isinstance(key, str):
        for name in (_IDS, *_COMPANIONS, "labels"):
            if key.endswith(name) and (ids := key.removesuffix(name) + _IDS) in sample:
                return name, ids
    return key, None


def _merge(given: Any, own: dict[Any, Any], others: list[Hashable]) -> dict[Any, Any]:
    """``own`` under what the user gave by key, or over the one value that is for the ``others``."""
    ours = {(key,): value for key, value in own.items()}
    if isinstance(given, Mapping):
        return ours | by_path(given, "an option")
    return {(key,): given for key in others} | ours
