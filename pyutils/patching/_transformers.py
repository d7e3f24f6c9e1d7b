"""transformers' collators, and the head of a model under its ``Trainer``."""

import functools
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.wrappers import unwrap
from pyutils.collate import PackCollator, PadCollator
from pyutils.loss import Fusion, find_fusion
from pyutils.patching import _kernels
from pyutils.patching._kernels import UNUSUAL, or_decline, require_kernel
from pyutils.patching._replacement import Declined, Replacement
from pyutils.patching._report import ACCELERATED

_COLLATORS = "transformers.data.data_collator"
_MASK, _SUM = "attention_mask", "smoothed_sum"
# A fusion remembers whether its model reads the logits.
_fusions: weakref.WeakKeyDictionary[Any, Fusion] = weakref.WeakKeyDictionary()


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
    require_kernel("pad", torch.device("cpu"))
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


def _find_fusion(trainer: Any, model: Any, owner: Any) -> Fusion:
    for name in ("compute_loss", "training_step"):
        if getattr(getattr(trainer, name), "__module__", None) != "transformers.trainer":
            raise Declined(f"a Trainer with its own {name}; add `pyutils.fuse_loss(model)`")
    if trainer.compute_loss_func or getattr(trainer.args, "past_index", -1) >= 0:
        raise Declined("compute_loss_func or past_index, which read the model's output")
    if any(map(torch_compat.has_output_hooks, (model, owner))):
        raise Declined("forward hooks that may read the logits, as under ZeRO-3")
    if any(map(torch_compat.is_compiled, (model, trainer.model, owner))):
        raise Declined("a compiled model; add `pyutils.fuse_loss(model)`")
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if max(trainer.args.n_gpu, getattr(parallelism, "non_data_parallel_size", 1)) > 1:
        raise Declined("DataParallel or model parallelism; add `pyutils.fuse_loss(model)`")
    if find_fusion(owner) is not None:
        raise Declined("fuse_loss has fused it already")
    head = or_decline(getattr(owner, "get_output_embeddings", lambda: None))
    if getattr(head, "out_features", 0) < _kernels.LARGE_HEAD:
        raise Declined("the model has no large language-model head")
    require_kernel("cross_entropy", trainer.args.device)
    # The outermost module is fused, so that a wrapper of the user's own can read the logits.
    return _fusions.get(owner) or _fusions.setdefault(
        owner, or_decline(Fusion, owner, head, quiet=True)
    )


def _smooth_inside(trainer: Any, owner: Any, labels: Tensor, fusion: Fusion) -> None:
    """Trainer smooths after the model's call, so sum its loss before that call returns."""
    library, smoother = sys.modules["transformers.trainer"], trainer.label_smoother
    if type(smoother) is not library.LabelSmoother or labels.dtype != torch.int64:
        raise Declined(UNUSUAL)
    name = (owner.base_model.model if library._is_peft_model(owner) else owner)._get_name()
    ignored = smoother.ignore_index
    if name in library.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        labels = F.pad(labels[..., 1:], (0, 1), value=ignored)
    is_counted = labels != ignored
    target = labels.clamp(min=0).where(is_counted, ignored).flatten()
    options = {"ignore_index": ignored, "label_smoothing": smoother.epsilon, "reduction": "sum"}

    def add_up(output: Any) -> Any:
        logits = output["logits"] if isinstance(output, dict) else output[0]
        if logits.shape[:-1] != labels.shape:
            return output
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2)
        return {_SUM: F.cross_entropy(logits, target, **options)}

    def divide(output: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not (isinstance(output, dict) and _SUM in output):
            return smoother(output, *args, **kwargs)
        count = kwargs.get("num_items_in_batch")
        return output[_SUM] / (is_counted.sum() if count is None else count)

    fusion.epilogue, trainer.label_smoother = add_up, divide


def _compute_loss(
    stock: Any,
    self: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, str]:
    if return_outputs or not torch.is_grad_enabled():
        raise Declined("evaluation, or another call that wants the logits")
    owner, smoother = unwrap(self.model), self.label_smoother
    fusion = _find_fusion(self, model, owner)
    if smoother is not None and "labels" in inputs:
        _smooth_inside(self, owner, inputs["labels"], fusion)
    fusion.outcomes.clear()
    fusion.install(owner)  # for this call alone, so that nothing saved holds it
    try:
        loss = stock(self, model, inputs, False, *args, **kwargs)
    finally:
        fusion.remove(owner)
        fusion.epilogue, self.label_smoother = None, smoother
    reason = next(iter(fusion.outcomes), "its forward did not run")
    return loss, ACCELERATED if reason is None else f"the model needs its logits: {reason}"


# The fingerprints are from releases between 4.57 and 5.27.
_PADS = (
    "8b1ee59f 5b160217 94fd472d",
    ("PreTrainedTokenizerBase.pad", "PreTrainedTokenizerBase._pad"),
)
_FLATTENS = "bf07940c d34474ff 1cada73a af4095f7"
_LOSSES = "345adf87 e267f46e 0ca2a640 0e9f7284 0b9ef159", ("LabelSmoother.__call__",)
REPLACEMENTS = [
    Replacement(_COLLATORS, "pad_without_fast_tokenizer_warning", _pad, *_PADS),
    Replacement(_COLLATORS, "DataCollatorWithFlattening.__call__", _flatten, _FLATTENS),
    Replacement("transformers.trainer", "Trainer.compute_loss", _compute_loss, *_LOSSES, True),
]
