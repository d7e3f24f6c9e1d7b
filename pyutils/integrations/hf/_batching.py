"""Makes transformers' Trainer train from a TokenLoader."""

import base64
import functools
import io
import itertools
import tempfile
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from pyutils._core.serialization import safe_torch_load
from pyutils.collate import PackCollator, PadCollator, TokenLoader, check_packing

_LOADING = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
_ONLY_PAD = ("DataCollatorWithPadding", "DataCollatorForSeq2Seq", "DataCollatorWithFlattening")


def batch_by_tokens(
    trainer: transformers.Trainer, max_tokens: float, *, pack: bool = False, lengths: Any = None
) -> None:
    """Make ``trainer`` train on batches that fill a token budget. Evaluation stays as it is.

    Each label of an optimizer step weighs the same, under accumulation and on several ranks, and
    the trainer's checkpoints hold the position in the data.

    Args:
        trainer: Its dataset, collator, seed and loader settings are used, but not its batch size.
        max_tokens: The budget of one batch on one rank.
        pack: Join each batch into one row. A model that lets the samples mix is refused.
        lengths: As for `pyutils.TokenLoader`.

    Example:
        >>> import transformers
        >>> from pyutils.integrations.hf import batch_by_tokens
        >>> config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
        >>> arguments = transformers.TrainingArguments("run", use_cpu=True)
        >>> data = [{"input_ids": [7] * n, "labels": [7] * n} for n in (3, 8, 4, 7)]
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> trainer = transformers.Trainer(model, arguments, train_dataset=data)
        >>> batch_by_tokens(trainer, max_tokens=16)
        >>> len(trainer.get_train_dataloader())
        2
    """
    owner: Any = trainer
    args, parallelism = owner.args, getattr(owner.accelerator, "parallelism_config", None)
    sizes = getattr(parallelism, "non_data_parallel_size", 1), getattr(owner.model, "tp_size", 1)
    if max(args.n_gpu, *(size or 1 for size in sizes)) > 1:
        raise ValueError("batch_by_tokens needs one process per GPU, and only data parallelism")
    if hasattr(owner.get_batch_samples, "__wrapped__"):
        raise ValueError("batch_by_tokens was called for this trainer already")
    # A model that the trainer has yet to shard may have no weights.
    checks_late = pack and (owner.is_fsdp_enabled or owner.is_deepspeed_enabled)
    if pack and not checks_late:
        _check_packing(owner)
    collator = _choose_collator(owner, pack)

    def get_train_dataloader() -> TokenLoader:
        names = (*_LOADING, "multiprocessing_context")
        options: Any = {name: getattr(args, f"dataloader_{name}", None) for name in names}
        options["collate_fn"] = owner._get_collator_with_removed_columns(collator, "training")
        options["seed"] = args.seed if args.data_seed is None else args.data_seed
        dataset = _share_of_rank(owner.train_dataset, args.process_index, args.world_size)
        return _Loader(dataset, max_tokens, pack=pack, lengths=lengths, **options)

    owner.add_callback(_Callback(owner, checks_late, resumes=not args.ignore_data_skip))
    # The loader's state replaces the skipping of batches, for which older versions have no hook.
    args.ignore_data_skip |= not hasattr(owner, "get_resumed_dataloader")
    owner.get_resumed_dataloader = lambda loader, _: loader
    owner.get_train_dataloader = get_train_dataloader
    _weight_by_labels(owner)


class _Loader(TokenLoader):
    def __iter__(self) -> Iterator[Any]:
        """Trainer stops at the length by itself, and takes an empty pass for the end."""
        is_over = False
        while not is_over:
            for batch in super().__iter__():
                is_over = self.sampler is None
                yield batch


class _Callback(transformers.TrainerCallback):
    """Keeps the loader's state in the trainer's, which is written last in a checkpoint."""

    def __init__(self, trainer: Any, checks_packing: bool, resumes: bool) -> None:
        self._trainer, self._checks_packing, self._resumes = trainer, checks_packing, resumes

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._checks_packing:
            _check_packing(self._trainer)
        if state.global_step and self._resumes:
            if (text := state.stateful_callbacks.get("TokenLoader")) is None:
                raise ValueError(
                    "the checkpoint was saved without batch_by_tokens, so its position in the data "
                    "is unknown. Pass ignore_data_skip=True to start the data again."
                )
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "TokenLoader")).write_bytes(base64.b64decode(text))
                objects["train_dataloader"].load_state_dict(safe_torch_load(path))

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        torch.save(objects["train_dataloader"].state_dict(), file := io.BytesIO())
        state.stateful_callbacks["TokenLoader"] = base64.b64encode(file.getvalue()).decode()


class _EveryNth(torch.utils.data.IterableDataset):
    def __init__(self, dataset: Any, first: int, step: int) -> None:
        self._dataset, self._first, self._step = dataset, first, step
        if hasattr(dataset, "set_epoch"):
            self.set_epoch = dataset.set_epoch

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._dataset, self._first, None, self._step)


def _share_of_rank(dataset: Any, rank: int, world_size: int) -> Any:
    """Trainer divides a stream between the ranks, which TokenLoader leaves to its caller."""
    if world_size == 1 or not isinstance(dataset, torch.utils.data.IterableDataset):
        return dataset
    if not hasattr(dataset, "_distributed"):
        return _EveryNth(dataset, rank, world_size)
    from datasets.distributed import split_dataset_by_node

    return dataset if dataset._distributed else split_dataset_by_node(dataset, rank, world_size)


def _check_packing(trainer: Any) -> None:
    vocabulary = trainer.model.config.get_text_config().vocab_size
    with trainer.accelerator.autocast():  # flash attention takes no float32
        check_packing(trainer.model_wrapped, vocabulary, trainer.args.device)


def _choose_collator(trainer: Any, pack: bool) -> Any:
    collator = trainer.data_collator
    is_default, name = collator is transformers.default_data_collator, type(collator).__name__
    if not pack and is_default:  # which cannot pad
        token = getattr(getattr(trainer.model, "config", None), "pad_token_id", None) or 0
        return PadCollator.for_tokenizer(types.SimpleNamespace(pad_token_id=max(token, 0)))
    if not pack or isinstance(collator, PackCollator):
        return collator
    is_causal = name == "DataCollatorForLanguageModeling" and not getattr(collator, "mlm", True)
    if is_default or is_causal or name in _ONLY_PAD or isinstance(collator, PadCollator):
        return PackCollator()
    raise ValueError(
        f"pack=True would replace {collator!r}, which may do more than pad. Move that work into "
        "the dataset, and pass data_collator=pyutils.PackCollator()."
    )


def _weight_by_labels(trainer: Any) -> None:
    """Scale each batch's mean by its share of the labels, as many models ignore Trainer's count."""
    model = trainer.model
    get_batch_samples, compute = trainer.get_batch_samples, trainer.compute_loss
    shifts = getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder
    trainer.args.average_tokens_across_devices, scale = True, None

    def count(batch: Mapping[str, Any]) -> Any:
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor):
            return next(len(value) for value in batch.values() if isinstance(value, torch.Tensor))
        is_shifted_later = shifts and "shift_labels" not in batch
        return (labels[..., 1:] if is_shifted_later else labels).ne(-100).sum()

    @functools.wraps(get_batch_samples)
    def get_counted_batches(*arguments: Any) -> Any:
        nonlocal scale
        batches, items = get_batch_samples(*arguments)
        is_scaled = trainer.compute_loss_func or getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled or not batches:  # such a loss divides by Trainer's count
            return batches, items
        own = torch.as_tensor(sum(map(count, batches)), device=trainer.args.device)
        # Trainer divides a mean by the number of batches, and the ranks average their gradients.
        total = trainer.accelerator.reduce(own, "sum").clamp(min=1)
        scale = len(batches) * trainer.args.world_size / total
        return batches, None

    @functools.wraps(compute)
    def compute_loss(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if scale is None or not model.training or arguments or options.get("return_outputs"):
            return compute(model, inputs, *arguments, **options)
        weight = count(inputs) * scale
        return compute(model, inputs, **options).where(weight > 0, 0) * weight

    trainer.get_batch_samples, trainer.compute_loss = get_counted_batches, compute_loss
