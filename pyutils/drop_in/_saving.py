"""Writing ``checkpoint-<epoch>.pth``."""

import numbers
from typing import Any

from torch import nn

from pyutils._core.atomic import make_directories
from pyutils._core.paths import as_path
from pyutils._core.ranks import is_main_process
from pyutils._core.serialization import why_refused
from pyutils._core.warnings import warn
from pyutils._core.wrappers import unwrap
from pyutils.drop_in._averages import average_entries
from pyutils.drop_in._files import save_on_master
from pyutils.ema import trained_weights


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

    If ``args`` has ``save_ckpt_num`` and ``save_ckpt_freq``, the file of their product's epochs
    ago is then removed. With no scaler, a model that has ``save_checkpoint``, as DeepSpeed's does,
    saves itself, and every rank must make the call.
    """
    directory = as_path(args.output_dir, "args.output_dir")
    name = f"checkpoint-{epoch}"
    extras = {"epoch": epoch, **average_entries(model_ema)}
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
