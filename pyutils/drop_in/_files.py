"""Saving and resuming with one file for each checkpoint."""

import os
import shutil
from collections.abc import Collection, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyutils._core.atomic import Replacement, atomic_write, errors_naming, make_directories
from pyutils._core.optimizers import load_optimizer
from pyutils._core.paths import StrPath, as_path
from pyutils._core.ranks import is_main_process
from pyutils._core.serialization import (
    load,
    save_atomically,
    unmasked_write_errors,
    warn_if_refused,
)
from pyutils._core.state_dicts import load_state
from pyutils._core.stray_shards import holds_shards, refuse_foreign_shards
from pyutils._core.warnings import warn
from pyutils._core.wrappers import unwrap


def save_on_master(*args: Any, **kwargs: Any) -> None:
    """Call ``torch.save`` on rank 0 only, with no barrier. A write to a path is atomic."""
    # Every rank looks, so that none is left waiting for one that has raised.
    if holds_shards(args[0] if args else kwargs.get("obj")):
        raise ValueError(
            "save_on_master would write only rank 0's shards of these sharded tensors. Save them "
            "with a Checkpointer, or gather each with full_tensor() on every rank first."
        )
    if is_main_process():
        _save_to_path_or_file(*args, **kwargs)


def _save_to_path_or_file(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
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
    """Resume from ``ckp_path`` if that file exists.

    Each keyword is a key of the checkpoint, and its value the object that loads that entry,
    non-strictly where it can. The keys of ``run_variables`` are overwritten with saved values.
    """
    path = as_path(ckp_path, "ckp_path")
    # An empty option means "do not resume", also once argparse has made a path of it.
    if ckp_path in ("", Path(""), os.devnull):
        return
    if not path.exists():
        if links := [p for p in (path, *path.parents) if p.is_symlink() and not p.exists()]:
            message = f"Not resuming: {links[0]} links to {os.readlink(links[0])}, which is missing"
            warn(message)
        return
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder, and ckp_path must be a file. A Checkpointer's folder is loaded "
            "by its restore method."
        )
    wanted = [key for key, target in kwargs.items() if target is not None] + [
        *(run_variables or ())
    ]
    checkpoint = load_dict(path, wanted)
    if wanted and checkpoint.keys().isdisjoint(wanted):
        found = list(checkpoint)
        more = f" and {len(found) - 20} more" if len(found) > 20 else ""
        message = f"Nothing is resumed: {path} has none of {wanted}, only {found[:20]}{more}"
        warn(message)
    print(f"Resuming from {path}")
    for key, target in kwargs.items():
        if target is None:
            outcome = "skipped, no object was given"
        elif checkpoint.get(key) is None:
            outcome = "skipped, the checkpoint has none"
        elif hasattr(target, "param_groups"):  # Wrappers such as LARC are no `Optimizer`.
            fits = _load_optimizer_or_warn(target, checkpoint[key], path)
            outcome = "loaded" if fits else "skipped, the saved state does not fit"
        elif hasattr(target, "load_state_dict"):
            result = load_state(target, checkpoint[key], strict=False, source=f"{path} [{key!r}]")
            outcome = "loaded" if result is None else f"loaded, {result}"
        else:
            raise TypeError(
                f"{key} must have a load_state_dict method, got {target!r}; "
                "plain values belong in run_variables"
            )
        print(f"  {key}: {outcome}")
    if run_variables is not None:
        run_variables.update({key: checkpoint[key] for key in run_variables if key in checkpoint})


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
    """Write a checkpoint, the model's config and the tokenizer into the directory ``path``."""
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
    if holds_shards(checkpoint):
        warn(
            "save_checkpoint writes only this rank's shards of sharded tensors, so each rank needs "
            "a path of its own. A Checkpointer saves all of them, for any number of ranks.",
        )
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
    warn_if_refused(directory / fn)


def _settings(args: Any) -> dict[str, Any]:
    if args is None:
        return {}
    if not isinstance(args, Mapping) and not hasattr(args, "__dict__"):
        raise TypeError(f"args must be a namespace, a mapping or None, got {args!r}")
    settings = args if isinstance(args, Mapping) else vars(args)
    # By custom `writer` is a TensorBoard writer, which cannot be pickled.
    return {name: value for name, value in settings.items() if name != "writer"}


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
    """Load what `save_checkpoint` wrote into ``path``, and return ``(epoch, global_step)``."""
    file = as_path(path, "path") / (fn_best if load_best else fn)
    checkpoint = load_dict(file)
    if missing := [key for key in ("model", "epoch") if key not in checkpoint]:
        raise ValueError(f"{file} has no {missing[0]!r} entry, only {list(checkpoint)[:10]}")
    load_state(unwrap(model), checkpoint["model"], strict=strict, source=file)
    _load_optimizer_or_warn(optim, checkpoint.get("optim"), file)
    if amp is not None and checkpoint.get("amp") is not None:
        amp.load_state_dict(checkpoint["amp"])
    return checkpoint["epoch"], checkpoint.get("global_step", -1)


def load_dict(path: Path, used: Collection[str] | None = None) -> Mapping[str, Any]:
    """Load a file that holds a dict. Its entries ``used``, by default all, must be this rank's."""
    checkpoint = load(path)
    if not isinstance(checkpoint, Mapping):
        raise ValueError(f"{path} must hold a dict, but holds a {type(checkpoint).__name__}")
    refuse_foreign_shards(checkpoint if used is None else [*map(checkpoint.get, used)], path)
    return checkpoint


def _load_optimizer_or_warn(optimizer: Any, state: Any, path: Path) -> bool:
    if optimizer is None:
        reason = "no optimizer was given"
    elif state is None:
        reason = "the checkpoint has none"
    else:
        try:
            load_optimizer(optimizer, state)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"it does not fit ({type(error).__name__}: {error})"
        else:
            return True
    warn(f"The optimizer state was not loaded from {path}: {reason}")
    return False
