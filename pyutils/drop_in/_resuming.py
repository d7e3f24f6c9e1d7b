"""Resuming from ``args.resume``, or from the newest ``checkpoint-<epoch>.pth``."""

import numbers
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from pyutils._core.optimizers import load_optimizer
from pyutils._core.paths import as_path
from pyutils._core.ranks import gather_results
from pyutils._core.serialization import DamagedCheckpointError, is_archive
from pyutils._core.state_dicts import load_state
from pyutils._core.warnings import warn
from pyutils.drop_in._averages import load_average
from pyutils.drop_in._download import load_from_url
from pyutils.drop_in._files import load_dict

Checkpoint = Mapping[str, Any]


def load_model(args: Any, model_without_ddp: nn.Module, optimizer: Any, loss_scaler: Any) -> None:
    """Load the weights from ``args.resume``, a path or an HTTP(S) URL, unless it is empty.

    If the file has an optimizer and an epoch, and ``args.eval`` is not set, also load the optimizer
    and the scaler, and set ``args.start_epoch`` to the next epoch.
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
    """Do what `load_model` does, and load ``model_ema``: from the weights if the file has none.

    With ``args.auto_resume`` and no ``args.resume``, that is set to the highest epoch's whole file
    in ``args.output_dir``, and every rank must make the call. With no scaler, a model that has
    ``load_checkpoint``, as DeepSpeed's does, loads itself.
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
    if "model" not in checkpoint:
        raise ValueError(f"{source} has no 'model' entry, only {list(checkpoint)[:10]}")
    return checkpoint


def _read_newest(args: Any) -> Checkpoint:
    """Read the newest whole checkpoint and name it in ``args.resume``. If none, return ``{}``."""
    found: dict[str, Any] = {}

    def read() -> str | None:
        for path in _newest_first(args, suffix=".pth"):
            try:
                found.update(_read(path))
            except (DamagedCheckpointError, pickle.UnpicklingError) as error:
                if isinstance(error, pickle.UnpicklingError) and is_archive(path):
                    raise  # It is whole, and holds a class that the user may yet allow.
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
    paths = directory.iterdir() if directory.exists() else ()
    numbered = [(int(m[1]), path) for path in paths if (m := pattern.fullmatch(path.name))]
    return [path for _, path in sorted(numbered, reverse=True)]


def _resume(
    args: Any, checkpoint: Checkpoint, model: nn.Module, optimizer: Any, scaler: Any, average: Any
) -> None:
    is_training = optimizer is not None and not getattr(args, "eval", False)
    goes_on = is_training and all(checkpoint.get(key) is not None for key in ("optimizer", "epoch"))
    start_epoch = _next_epoch(checkpoint["epoch"], args.resume) if goes_on else None
    load_state(model, checkpoint["model"], strict=True, source=args.resume)
    if average is not None:
        load_average(average, checkpoint, args.resume)
    if not goes_on:
        print(f"Loaded the weights from {args.resume}")
        return
    load_optimizer(optimizer, checkpoint["optimizer"])
    if scaler is not None and checkpoint.get("scaler"):
        scaler.load_state_dict(checkpoint["scaler"])
    args.start_epoch = start_epoch
    print(f"Resuming from {args.resume} at epoch {start_epoch}")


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
        load_average(model_ema, {**extras, "model": weights}, folder)


def _next_epoch(epoch: Any, source: object) -> int:
    if not isinstance(epoch, numbers.Integral):
        raise ValueError(
            f"training cannot go on from {source}, whose epoch is {epoch!r}: "
            "resume from a numbered checkpoint, or set args.eval"
        )
    return int(epoch) + 1
