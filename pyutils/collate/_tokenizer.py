"""`PadCollator.for_tokenizer`: chooses each field's record from its name and its samples."""

import collections
import enum
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from pyutils._core.nested import Kind, classify
from pyutils.collate._fields import ALL, Fields, Options, make_fields
from pyutils.collate._layout import IGNORED_LABEL
from pyutils.collate._structure import (
    Samples,
    first_number,
    is_as_long_as,
    is_integer,
    name_sample,
    names_labels,
    rank_of,
)

IDS, MASK = "input_ids", "attention_mask"
_LABELS = ("labels", "label", "label_ids")
# What a tokenizer returns beside the ids, with an entry for each token.
_COMPANIONS = (MASK, "token_type_ids", "special_tokens_mask")
# These may have a row for each token, but the names have other uses too.
_TOKEN_ROWS = ("offset_mapping", "bbox")
_TOKEN_OPTIONS = ("padding_side", "multiple_of", "max_length", "truncation_side", "dim")


class Role(enum.IntEnum):
    OBJECT = 0  # comes back in a list
    DATA = 1  # is padded with no regard to the tokenizer
    ALIGNED = 2  # has a row for each token, or is as long by chance: takes only the side
    TOKENS = 3


class _Description(NamedTuple):
    role: Role
    ids: str | None = None  # the field that it must stay in step with
    to_int64: bool = False
    padding: int | None = None


def read_tokenizer(tokenizer: Any) -> dict[str, Any]:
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
    return {
        IDS: tokenizer.pad_token_id,
        "token_type_ids": getattr(tokenizer, "pad_token_type_id", 0),
        "padding_side": getattr(tokenizer, "padding_side", "right"),
        "truncation_side": getattr(tokenizer, "truncation_side", "right"),
        "makes_mask": MASK in getattr(tokenizer, "model_input_names", [MASK]),
    }


class TokenizerFields:
    def __init__(self, tokenizer: dict[str, Any], options: Options) -> None:
        self._tokenizer = tokenizer
        self._options: Options = {"strict": {ALL: False}, **options}
        self._is_by_key = any(set(options.get(name, ())) - {ALL} for name in _TOKEN_OPTIONS)
        self._known: dict[Hashable, Fields] = {}

    def choose(self, samples: Samples) -> Fields:
        if classify(samples[0]) is not Kind.MAPPING:
            raise TypeError(
                "for_tokenizer collates mappings, such as a tokenizer returns, "
                f"but sample 0 has type {type(samples[0]).__name__}"
            )
        described = tuple([(key, self._describe(key, samples)) for key in samples[0]])
        if described not in self._known:
            self._known[described] = make_fields(self._complete(dict(described), samples[0]))
        return self._known[described]

    def _describe(self, key: Hashable, samples: Samples) -> _Description:
        name, ids = _strip_prefix(key, samples[0])
        number = first_number(samples, key)
        if name == IDS or (name in _COMPANIONS and ids):
            padding = 1 if name == "special_tokens_mask" else self._tokenizer.get(name, 0)
            return _Description(Role.TOKENS, ids, is_integer(number), padding)
        if number is None:
            return _Description(Role.OBJECT)
        ids = ids or IDS
        if name in _LABELS and is_integer(number):
            in_step = self._is_by_key and is_as_long_as(samples, key, ids)
            # Python's ints need no widening, and a regression label of 1 may come before 0.5.
            widen = type(number) is not int
            return _Description(Role.TOKENS, ids if in_step else None, widen, IGNORED_LABEL)
        # Padded with 0, `shift_labels` would train the model on the padding.
        padding = IGNORED_LABEL if names_labels(key) and is_integer(number) else None
        widen = padding is not None and type(number) is not int
        # Float labels of one length may be a score for each class, as long as the ids by chance.
        if not is_as_long_as(samples, key, ids) or (
            name in _LABELS and len({len(sample[key]) for sample in samples}) == 1
        ):
            return _Description(Role.DATA, None, widen, padding)
        if rank_of(samples[0][key]) != (2 if key in _TOKEN_ROWS else 1):
            return _Description(Role.ALIGNED, ids, widen, padding)
        return _Description(
            Role.TOKENS, ids, widen, IGNORED_LABEL if name in _LABELS else padding or 0
        )

    def _complete(
        self, described: dict[Hashable, _Description], first: Mapping[Any, Any]
    ) -> Options:
        """The user's options, and by key what the tokenizer implies for the other fields."""
        if IDS in first and rank_of(first[IDS]) != 1 and "dim" not in self._options:
            raise ValueError(
                f"{name_sample(0, (IDS,))} has {rank_of(first[IDS])} dimensions, not one. "
                "Tokenize each sample without return_tensors, or pass dim=-1 for several rows."
            )
        options = collections.defaultdict(dict, {k: dict(v) for k, v in self._options.items()})
        named = {path[0] for name in options for path in options[name] if path and name != "strict"}
        shared = {o: options[o].pop(ALL, self._tokenizer.get(o)) for o in _TOKEN_OPTIONS}
        for key, (role, ids, to_int64, padding) in described.items():
            path = (key,)
            if path in options["passthrough"] or (role is Role.OBJECT and key not in named):
                options["passthrough"][path] = True
                continue
            if padding is not None:
                options["padding_value"].setdefault(path, padding)
            if to_int64 or role is Role.TOKENS:
                options["dtype"].setdefault(path, torch.int64 if to_int64 else None)
            for option in () if path in options["concatenate"] else _TOKEN_OPTIONS:
                value = self._options.get(option, {}).get((ids,), shared[option])
                least = Role.ALIGNED if option == "padding_side" else Role.TOKENS
                if value is not None and role >= least:
                    options[option].setdefault(path, value)
        has_ids = IDS in first and (IDS,) not in options["passthrough"]
        needs_mask = has_ids and self._tokenizer["makes_mask"] and MASK not in first
        if needs_mask and options["masks"].setdefault((IDS,), MASK) == MASK:
            options["dtype"].setdefault((MASK,), torch.int64)
        return options


def rename_labels(batch: dict[Any, Any]) -> dict[Any, Any]:
    for key in _LABELS:
        if isinstance(batch.get(key), list) and all(label is None for label in batch[key]):
            del batch[key]
        elif key in batch and "labels" not in batch:
            batch["labels"] = batch.pop(key)
    return batch


def _strip_prefix(key: Hashable, sample: Mapping[Any, Any]) -> tuple[Any, str | None]:
    """A key without a prefix such as ``chosen_`` or ``decoder_``, and the key of its ids."""
    if isinstance(key, str):
        for name in (IDS, *_COMPANIONS, "labels"):
            if key.endswith(name) and (ids := key.removesuffix(name) + IDS) in sample:
                return name, ids
    return key, None
