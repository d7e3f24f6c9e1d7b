"""Saving and resuming with one file for each checkpoint."""

import argparse
import os
import shutil
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyutils._core.atomic import Replacement, atomic_write, errors_naming, make_directories
from pyutils._core.checks import abbreviate
from pyutils._core.nested import rebuild
from pyutils._core.optimizers import load_optimizer
from pyutils._core.paths import StrPath, as_path, exists
from pyutils._core.ranks import is_main_process
from pyutils._core.secrets import without_secrets
from pyutils._core.serialization import save_atomically, unmasked_write_errors, why_refused
from pyutils._core.state_dicts import load_state
from pyutils._core.stray_shards import refuse_shards
from pyutils._core.warnings import warn
from pyutils._core.wrappers import unwrap
from pyutils.drop_in._loading import all_or_nothing, load_dict, require_entries

# The entries in which scripts keep their settings. Any other may be data, and is left alone.
_SETTINGS = ("args", "cfg", "config", "hparams", "hyper_parameters", "opt", "options", "settings")


def save_on_master(*args: Any, **kwargs: Any) -> None:
    """Call ``torch.save`` on rank 0 only, with no barrier. A write to a path is atomic.

    Credentials in a ``Namespace``, or in an entry such as ``args`` or ``config``, are saved as
    None. Sharded tensors are refused.

    Args:
        *args: As for ``torch.save``.
        **kwargs: Likewise.

    Example:
        >>> pyutils.save_on_master({"epoch": 7}, "last.pth")
    """
    # Every rank looks, so that none is left waiting for one that has raised.
    refuse_shards(args[0] if args else kwargs.get("obj"), "save_on_master")
    if is_main_process():
        _save_to_path_or_file(*args, **kwargs)


def _save_to_path_or_file(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(obj, argparse.Namespace):
        obj = without_secrets(obj)
    elif isinstance(obj, dict):
        keys = [k for k, v in obj.items() if k in _SETTINGS or isinstance(v, argparse.Namespace)]
        obj = rebuild(obj, {key: without_secrets(obj[key]) for key in keys}) if keys else obj
    if isinstance(f, (str, os.PathLike)):
        save_atomically(obj, as_path(f, "f"), *args, **kwargs)
    elif hasattr(f, "write"):
        with unmasked_write_errors():
            torch.save(obj, f, *args, **kwargs)
    else:
        raise TypeError(f"f must be a path or a binary file, got {f!r}")


def restart_from_checkpoint(
    ckp_path: StrPath, run_variables: MutableMapping[str, Any] | None = None, **kwargs: Any
) -> None:
    """Resume from a file if it exists. After an error nothing has changed.

    Args:
        ckp_path: The file, or ``""`` for none.
        run_variables: Its keys are overwritten with the saved values. It raises instead if no
            model is loaded, or if one's weights are both missing and unexpected.
        **kwargs: For each entry to load, the object that loads it, non-strictly where it can.
            None is skipped, and so is an entry that the file lacks.

    Example:
        >>> model, progress = nn.Linear(2, 2), {"epoch": 0}
        >>> torch.save({"model": model.state_dict(), "epoch": 7}, "last.pth")
        >>> pyutils.restart_from_checkpoint("last.pth", progress, model=model)
        Resuming from last.pth
          model: loaded, <All keys matched successfully>
        >>> progress
        {'epoch': 7}
    """
    path = as_path(ckp_path, "ckp_path")
    # An empty option means "do not resume", also once argparse has made a path of it.
    if ckp_path in ("", Path(""), os.devnull) or not exists(path):
        return
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder, and ckp_path must be a file. A Checkpointer's folder is loaded "
            "by its restore method."
        )
    targets = {key: target for key, target in kwargs.items() if target is not None}
    wanted = [*targets, *(run_variables or ())]
    checkpoint = load_dict(path, wanted)
    # A loss with only buffers, as DINO's, does not make up for the model.
    modules = {key: target for key, target in targets.items() if isinstance(target, nn.Module)}
    models = [key for key, module in modules.items() if any(True for _ in module.parameters())]
    found = {key for key in wanted if checkpoint.get(key) is not None}
    found -= {key for key in models if not checkpoint.get(key)}
    if (needed := (run_variables and models) or wanted) and found.isdisjoint(needed):
        raise ValueError(
            f"Cannot resume: {path} has nothing under {abbreviate(needed)}. "
            f"Its entries are {abbreviate(checkpoint, 20)}."
        )
    outcomes = {key: "skipped, the checkpoint has none" for key in wanted if key not in found}
    outcomes |= {key: "skipped, no object was given" for key in kwargs if key not in targets}
    with all_or_nothing(*(targets[key] for key in targets if key in found)):
        for key in filter(found.__contains__, targets):
            outcomes[key] = _load_entry(key, targets[key], checkpoint[key], path, run_variables)
    print(f"Resuming from {path}", *(f"  {k}: {text}" for k, text in outcomes.items()), sep="\n")
    if run_variables is not None:
        run_variables.update({key: checkpoint[key] for key in run_variables if key in checkpoint})


def _load_entry(key: str, target: Any, state: Any, path: Path, run_variables: object) -> str:
    if hasattr(target, "param_groups"):  # Wrappers such as LARC are no `Optimizer`.
        load_optimizer(target, state)
        return "loaded"
    if not hasattr(target, "load_state_dict"):
        raise TypeError(
            f"{key} must have a load_state_dict method, got {target!r}; "
            "plain values belong in run_variables"
        )
    result = load_state(target, state, strict=False, source=f"{path} [{key!r}]")
    if run_variables and getattr(result, "missing_keys", None) and result.unexpected_keys:
        raise RuntimeError(
            f"Cannot resume: {path} [{key!r}] lacks {abbreviate(result.missing_keys)}, and has "
            f"{abbreviate(result.unexpected_keys)} instead. Rename them, or pass no run_variables "
            "to load only the weights that match."
        )
    return "loaded" if result is None else f"loaded, {result}"


def save_checkpoint(
    model: nn.Module,
    optim: torch.optim.Optimizer | None,
    tokenizer: Any,
    is_best: bool,
    epoch: int,
    path: StrPath,
    amp: Any = None,
    global_step: int = -1,
    fn: StrPath = "checkpoint.pth",
    fn_best: StrPath = "checkpoint_best.pth",
    fn_cfg: StrPath = "config.json",
    fn_tok: StrPath = "tokenizer.pth",
    args: Any = None,
) -> None:
    """Write a checkpoint, the model's config and the tokenizer into a directory, each atomically.

    Args:
        model: It is saved without its wrappers. Sharded tensors are refused.
        optim: The optimizer, or None.
        tokenizer: Anything that pickles.
        is_best: Whether to copy the checkpoint to ``fn_best``.
        epoch: For `load_checkpoint` to return.
        path: The directory.
        amp: A gradient scaler.
        global_step: For `load_checkpoint` to return.
        fn: The checkpoint's file name.
        fn_best: That of the best one.
        fn_cfg: That for ``model.config.to_json_file``, if the model has it.
        fn_tok: That of the tokenizer.
        args: A namespace or mapping, saved as a dict without ``writer`` or credentials.

    Example:
        >>> pyutils.save_checkpoint(nn.Linear(2, 2), None, None, True, epoch=3, path="out")
    """
    directory = as_path(path, "path")
    model = unwrap(model)
    checkpoint = {
        "model": model.state_dict(),
        "optim": None if optim is None else optim.state_dict(),
        "epoch": epoch,
        "amp": None if amp is None else amp.state_dict(),
        "global_step": global_step,
        "args": _settings(args),
    }
    refuse_shards(checkpoint, "save_checkpoint")
    make_directories(directory)
    save_atomically(checkpoint, directory / fn)
    if is_best:
        with open(directory / fn, "rb") as latest, atomic_write(directory / fn_best) as best:
            shutil.copyfileobj(latest, best)
    config: Any = getattr(model, "config", None)
    if hasattr(config, "to_json_file"):
        with errors_naming(directory / fn_cfg), Replacement(directory / fn_cfg) as replacement:
            config.to_json_file(str(replacement.path_for_library()))
    save_atomically(tokenizer, directory / fn_tok)
    if reason := why_refused(directory / fn):
        warn(f"The new checkpoint holds {reason}")


def _settings(args: Any) -> dict[str, Any]:
    if args is None:
        return {}
    if not isinstance(args, Mapping) and not hasattr(args, "__dict__"):
        raise TypeError(f"args must be a namespace, a mapping or None, got {args!r}")
    settings = args if isinstance(args, Mapping) else vars(args)
    # By custom `writer` is a TensorBoard writer, which cannot be pickled.
    return without_secrets({name: value for name, value in settings.items() if name != "writer"})


def load_checkpoint(
    model: nn.Module,
    optim: torch.optim.Optimizer | None,
    path: StrPath,
    amp: Any = None,
    fn: StrPath = "checkpoint.pth",
    fn_best: StrPath = "checkpoint_best.pth",
    load_best: bool = False,
    strict: bool = True,
) -> tuple[int, int]:
    """Load what `save_checkpoint` wrote. After an error nothing has changed.

    Args:
        model: The model, with or without wrappers.
        optim: The optimizer, or None to skip it. If its state is absent or unfit, this raises.
        path: The directory.
        amp: A gradient scaler.
        fn: The checkpoint's file name.
        fn_best: That of the best one.
        load_best: Whether to load the best one.
        strict: As for the model's ``load_state_dict``.

    Returns:
        ``(epoch, global_step)``, with -1 for a step that was not saved.

    Example:
        >>> pyutils.save_checkpoint(nn.Linear(2, 2), None, None, True, epoch=3, path="out")
        >>> pyutils.load_checkpoint(nn.Linear(2, 2), None, "out", load_best=True)
        (3, -1)
    """
    file = as_path(path, "path") / (fn_best if load_best else fn)
    checkpoint = load_dict(file)
    require_entries(checkpoint, ("model", "epoch"), file)
    if optim is not None and checkpoint.get("optim") is None:
        raise ValueError(f"{file} has no optimizer state. To go on without it, pass None as optim.")
    with all_or_nothing(unwrap(model), optim, amp):
        load_state(unwrap(model), checkpoint["model"], strict=strict, source=file)
        if optim is not None:
            load_optimizer(optim, checkpoint["optim"])
        if amp is not None and checkpoint.get("amp") is not None:
            amp.load_state_dict(checkpoint["amp"])
    return checkpoint["epoch"], checkpoint.get("global_step", -1)
