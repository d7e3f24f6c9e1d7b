"""transformers' collators."""

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyutils.collate import PackCollator, PadCollator
from pyutils.patching._kernels import UNUSUAL, or_decline, require_kernel
from pyutils.patching._replacement import Declined, Replacement

_COLLATORS = "transformers.data.data_collator"
_MASK = "attention_mask"
_CPU = torch.device("cpu")


def _select(features: Any, keys: Iterable[str]) -> list[dict[str, Any]]:
    """These fields of each sample, if they are all lists, all tensors or all arrays."""
    samples = [{key: feature[key] for key in keys} for feature in features]
    kinds = {type(row) for sample in samples for row in sample.values()}
    if kinds not in ({list}, {Tensor}, {np.ndarray}):
        raise Declined(UNUSUAL)
    for sample in samples:
        lengths = set(map(len, sample.values()))
        if len(lengths) > 1 or 0 in lengths:
            raise Declined("a sample that is empty, or whose fields differ in length")
    return samples


def _as_ids(padded: Tensor) -> Tensor:
    if padded.dim() != 2 or not padded.is_cpu or padded.dtype not in (torch.int64, torch.int32):
        raise Declined(UNUSUAL)
    return padded.long()


def _check_batch(features: Any, return_tensors: Any) -> None:
    require_kernel("pad", _CPU)
    is_batch = isinstance(features, list | tuple) and features and isinstance(features[0], Mapping)
    if not is_batch or return_tensors != "pt":
        raise Declined(UNUSUAL)


@functools.lru_cache(maxsize=32)
def _pad_collator(
    values: tuple[tuple[str, int], ...], side: str, multiple: int, mask_of: str | None
) -> PadCollator:
    mask: Any = {"masks": {mask_of: _MASK}, "dtype": {_MASK: torch.int64}} if mask_of else {}
    return PadCollator(dict(values), padding_side=side, multiple_of=multiple, **mask)


def _pad(
    tokenizer: Any,
    features: Any,
    padding: Any = True,
    max_length: int | None = None,
    pad_to_multiple_of: int | None = None,
    *others: Any,
    return_tensors: Any = None,
    **options: Any,
) -> Any:
    """Every padding collator pads through this, and then treats the labels in its own way."""
    base = sys.modules["transformers.tokenization_utils_base"]
    _check_batch(features, return_tensors)
    for name in ("pad", "_pad"):
        method = getattr(getattr(tokenizer, name, None), "__func__", None)
        if method is not getattr(base.PreTrainedTokenizerBase, name):
            raise Declined("a tokenizer or processor that pads in its own way")
    is_longest = (padding is True or padding == "longest") and max_length is None
    is_fixed = padding == "max_length" and max_length
    first, ids, pad_id = features[0], tokenizer.model_input_names[0], tokenizer.pad_token_id
    if others or options or not (is_longest or is_fixed) or pad_id is None or pad_id < 0:
        raise Declined(UNUSUAL)

    has_mask = _MASK in tokenizer.model_input_names
    values = {"token_type_ids": tokenizer.pad_token_type_id, "special_tokens_mask": 1}
    values |= {_MASK: 0} if has_mask else {}
    values = {ids: pad_id} | {key: value for key, value in values.items() if key in first}
    samples = or_decline(_select, features, values)
    multiple = 1 if pad_to_multiple_of is None else pad_to_multiple_of
    if max_length is not None:
        multiple = -(-max_length // multiple) * multiple
        if any(len(sample[ids]) > multiple for sample in samples):
            raise Declined("a sample longer than max_length")
    mask_of = ids if has_mask and _MASK not in first else None
    settings = tuple(values.items()), tokenizer.padding_side, multiple, mask_of
    padded = or_decline(lambda: _pad_collator(*settings)(samples))

    def unpadded(key: str) -> Any:
        column = [feature[key] for feature in features]
        return column if type(first[ids]) is list else base.to_py_obj(column)

    keys = dict.fromkeys([*first, *padded])
    batch = or_decline(
        lambda: {key: _as_ids(padded[key]) if key in padded else unpadded(key) for key in keys}
    )
    return base.BatchEncoding(batch, tensor_type="pt")


def _flatten(self: Any, features: Any, return_tensors: Any = None, separator_id: Any = None) -> Any:
    _check_batch(features, self.return_tensors if return_tensors is None else return_tensors)
    separator = self.separator_id if separator_id is None else separator_id
    if separator != -100 or getattr(self, "position_ids_start", 0):
        raise Declined(UNUSUAL)
    keys = ["input_ids", "labels"]
    samples = or_decline(_select, features, keys if "labels" in features[0] else keys[:1])
    packed = or_decline(PackCollator(), samples)
    keys += ["position_ids"] * self.return_position_ids + ["seq_idx"] * self.return_seq_idx
    if self.return_flash_attn_kwargs:
        keys += ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]
        packed["cu_seq_lens_k"] = packed["cu_seq_lens_q"].clone()
    _as_ids(packed["input_ids"])
    return {key: packed[key] for key in keys}


_PADS = ("PreTrainedTokenizerBase.pad", "PreTrainedTokenizerBase._pad")
# From releases between 4.57 and 5.27.
REPLACEMENTS = [
    Replacement(
        _COLLATORS, "pad_without_fast_tokenizer_warning", _pad, "8b1ee59f 5b160217 94fd472d", _PADS
    ),
    Replacement(
        _COLLATORS,
        "DataCollatorWithFlattening.__call__",
        _flatten,
        "bf07940c d34474ff 1cada73a af4095f7",
    ),
]
