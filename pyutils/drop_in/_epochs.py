"""Saving ``checkpoint-<epoch>.pth``, and resuming from ``args.resume`` or from the newest."""

import numbers
import re
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from pyutils._core.applied import trained_weights
from pyutils._core.atomic import make_directories
from pyutils._core.optimizers import load_optimizer
from pyutils._core.paths import as_path, exists
from pyutils._core.ranks import gather_results, is_main_process
from pyutils._core.secrets import redact_urls
from pyutils._core.serialization import DamagedCheckpointError, why_refused
from pyutils._core.state_dicts import load_state
from pyutils._core.warnings import warn
from pyutils._core.wrappers import unwrap
from pyutils.drop_in._files import save_on_master
from pyutils.drop_in._loading import (
    Checkpoint,
    all_or_nothing,
    load_dict,
    load_from_url,
    require_entries,
)
from pyutils.ema import EMA, averaged_module

_WEIGHTS, _COUNT = "model_ema", "model_ema_num_updates"


def save_model(
    args: Any,
    epoch: int | str,
    model: Any,
    model_without_ddp: nn.Module,
    optimizer: Any,
    loss_scaler: Any,
    model_ema: Any = None,
) -> None:
    """On rank 0, write ``checkpoint-<epoch>.pth`` into ``args.output_dir``, atomically.

    Args:
        args: Saved too, without credentials. With ``save_ckpt_num`` and ``save_ckpt_freq``, the
            file of their product's epochs ago is removed.
        epoch: A number, or a word such as ``"best"`` for a file that only serves to evaluate.
        model: With no scaler, one that has ``save_checkpoint``, as DeepSpeed's does, saves itself.
            Every rank must then make the call.
        model_without_ddp: The model to save.
        optimizer: The optimizer, or None.
        loss_scaler: The scaler, or None.
        model_ema: An `EMA`, one of timm's ``ModelEma`` classes or an ``AveragedModel``.

    Example:
        >>> from argparse import Namespace
        >>> model = nn.Linear(2, 2)
        >>> pyutils.save_model(Namespace(output_dir="run"), 0, model, model, None, None)
    """
    directory = as_path(args.output_dir, "args.output_dir")
    name = f"checkpoint-{epoch}"
    extras = {"epoch": epoch, **_average_entries(model_ema)}
    with trained_weights([model_ema]):
        if loss_scaler is None and hasattr(model, "save_checkpoint"):
            model.save_checkpoint(save_dir=str(directory), tag=name, client_state=extras)
            return
        parts = {"model": unwrap(model_without_ddp), "optimizer": optimizer, "scaler": loss_scaler}
        states = {key: part.state_dict() for key, part in parts.items() if part is not None}
        if is_main_process():
            make_directories(directory)
        save_on_master({**states, **extras, "args": args}, directory / f"{name}.pth")
    if not is_main_process():
        return
    if reason := why_refused(directory / f"{name}.pth"):
        warn(f"No older checkpoint is removed: {name}.pth holds {reason}")
        return
    age = (getattr(args, "save_ckpt_num", 0) or 0) * (getattr(args, "save_ckpt_freq", 0) or 0)
    if age > 0 and isinstance(epoch, numbers.Integral):
        (directory / f"checkpoint-{epoch - age}.pth").unlink(missing_ok=True)


def load_model(args: Any, model_without_ddp: nn.Module, optimizer: Any, loss_scaler: Any) -> None:
    """Resume from ``args.resume``, unless it is empty. After an error nothing has changed.

    Args:
        args: Its ``resume`` is a path or an HTTP(S) URL. If the file has an optimizer and an epoch,
            and ``args.eval`` is not set, ``args.start_epoch`` becomes the next epoch.
        model_without_ddp: The model to load.
        optimizer: Loaded when ``args.start_epoch`` is set. None loads only the weights.
        loss_scaler: Loaded with the optimizer.

    Example:
        >>> from argparse import Namespace
        >>> torch.save({"model": nn.Linear(2, 2).state_dict()}, "mae.pth")
        >>> pyutils.load_model(Namespace(resume="mae.pth"), nn.Linear(2, 2), None, None)
        Loaded the weights from mae.pth
    """
    if args.resume:
        _resume(args, _read(args.resume), model_without_ddp, optimizer, loss_scaler, None)


def auto_load_model(
    args: Any,
    model: Any,
    model_without_ddp: nn.Module,
    optimizer: Any,
    loss_scaler: Any,
    model_ema: Any = None,
) -> None:
    """Do what `load_model` does, find the newest checkpoint, and load an average.

    Args:
        args: With ``auto_resume`` and no ``resume``, that is set to the highest epoch's whole file
            in ``output_dir``, and every rank must make the call. If all are damaged, it raises.
        model: With no scaler, one that has ``load_checkpoint``, as DeepSpeed's does, loads itself.
        model_without_ddp: The model to load.
        optimizer: The optimizer, or None to load only the weights.
        loss_scaler: The scaler, or None.
        model_ema: As for `save_model`. It starts from the weights if the file has no average.

    Example:
        >>> from argparse import Namespace
        >>> args, model = Namespace(output_dir="run", resume="", auto_resume=True), nn.Linear(2, 2)
        >>> pyutils.save_model(args, 4, model, model, None, None)
        >>> pyutils.auto_load_model(args, model, model, None, None)
        Loaded the weights from run/checkpoint-4.pth
    """
    if not (args.resume or getattr(args, "auto_resume", False)):
        return
    if loss_scaler is None and hasattr(model, "load_checkpoint"):
        _let_model_resume(args, model, model_ema)
    elif checkpoint := _read(args.resume) if args.resume else _read_newest(args):
        _resume(args, checkpoint, model_without_ddp, optimizer, loss_scaler, model_ema)


def _read(source: Any) -> Checkpoint:
    is_web = isinstance(source, str) and source.lower().startswith(("http://", "https://"))
    checkpoint = load_from_url(source) if is_web else load_dict(as_path(source, "args.resume"))
    require_entries(checkpoint, ["model"], redact_urls(source))
    return checkpoint


def _read_newest(args: Any) -> Checkpoint:
    """Read the newest whole checkpoint and name it in ``args.resume``. If none, return ``{}``."""
    found: dict[str, Any] = {}

    def read() -> str | None:
        paths = _newest_first(args, suffix=".pth")
        for path in paths:
            try:
                found.update(_read(path))
            except DamagedCheckpointError as error:
                if path == paths[-1]:
                    advice = f"No checkpoint in {path.parent} is whole. To start again, move them."
                    raise DamagedCheckpointError(f"{error}. {advice}") from error
                warn(f"Passing over a damaged checkpoint: {error}")
            else:
                args.resume = str(path)
                return path.name
        return None

    names = gather_results(read, call="auto_load_model")
    if len(set(names)) > 1:
        raise RuntimeError(
            f"the ranks would resume from different files, {names}: "
            f"all of them must see the same {args.output_dir}"
        )
    return found


def _newest_first(args: Any, suffix: str) -> list[Path]:
    directory = as_path(args.output_dir, "args.output_dir")
    pattern = re.compile(r"checkpoint-([0-9]+)" + re.escape(suffix))
    paths = directory.iterdir() if exists(directory) else ()
    numbered = [(int(m[1]), path) for path in paths if (m := pattern.fullmatch(path.name))]
    return [path for _, path in sorted(numbered, reverse=True)]


def _resume(
    args: Any, checkpoint: Checkpoint, model: nn.Module, optimizer: Any, scaler: Any, average: Any
) -> None:
    is_training = optimizer is not None and not getattr(args, "eval", False)
    goes_on = is_training and all(checkpoint.get(key) is not None for key in ("optimizer", "epoch"))
    source = redact_urls(args.resume)
    start_epoch = _next_epoch(checkpoint["epoch"], source) if goes_on else None
    copy = average if average is None or hasattr(average, "state_dict") else _averaged_copy(average)
    with all_or_nothing(model, optimizer, scaler, copy):
        load_state(model, checkpoint["model"], strict=True, source=source)
        if goes_on:
            load_optimizer(optimizer, checkpoint["optimizer"])
            if scaler is not None and checkpoint.get("scaler"):
                scaler.load_state_dict(checkpoint["scaler"])
        if average is not None:
            _load_average(average, checkpoint, source)
    if goes_on:
        args.start_epoch = start_epoch
        print(f"Resuming from {source} at epoch {start_epoch}")
    else:
        print(f"Loaded the weights from {source}")


def _let_model_resume(args: Any, model: Any, model_ema: Any) -> None:
    folders = [as_path(args.resume, "args.resume")] if args.resume else _newest_first(args, "")
    if not folders:
        return
    folder = folders[0]
    loaded, extras = model.load_checkpoint(str(folder.parent), tag=folder.name)
    if loaded is None:
        raise FileNotFoundError(f"{type(model).__name__} found no checkpoint in {folder}")
    args.resume = str(folder)
    if not getattr(args, "eval", False):
        args.start_epoch = _next_epoch(extras["epoch"], folder)
    if model_ema is not None:
        weights = getattr(model, "module", model).state_dict()
        _load_average(model_ema, {**extras, "model": weights}, folder)


def _next_epoch(epoch: Any, source: object) -> int:
    if not isinstance(epoch, numbers.Integral):
        raise ValueError(
            f"training cannot go on from {source}, whose epoch is {epoch!r}: "
            "resume from a numbered checkpoint, or set args.eval"
        )
    return int(epoch) + 1


def _average_entries(model_ema: Any) -> dict[str, Any]:
    """Return the average as a model's state dict, and its update count if it has one."""
    if model_ema is None:
        return {}
    if isinstance(model_ema, EMA):
        return {_WEIGHTS: model_ema.model_state_dict(), _COUNT: model_ema.num_updates}
    entries: dict[str, Any] = {_WEIGHTS: _averaged_copy(model_ema).state_dict()}
    if isinstance(model_ema, AveragedModel):
        entries[_COUNT] = int(model_ema.n_averaged)
    return entries


def _load_average(model_ema: Any, checkpoint: Checkpoint, source: object) -> None:
    """Load the checkpoint's average, or its model if it has none."""
    weights = checkpoint.get(_WEIGHTS) or checkpoint["model"]
    if isinstance(model_ema, EMA):
        model_ema.load_average(weights, num_updates=checkpoint.get(_COUNT))
        return
    load_state(_averaged_copy(model_ema), weights, strict=True, source=source)
    if isinstance(model_ema, AveragedModel):
        # At 0 its next update would replace the average.
        model_ema.n_averaged.fill_(checkpoint.get(_COUNT, 1))


def _averaged_copy(model_ema: Any) -> nn.Module:
    if (copy := averaged_module(model_ema)) is None:
        raise TypeError(
            "model_ema must be a pyutils.EMA, one of timm's ModelEma classes or a module, "
            f"got {type(model_ema).__name__}"
        )
    return copy
