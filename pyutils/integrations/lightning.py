"""An exponential moving average of the weights under Lightning's ``Trainer``."""

import copy
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, strategies
from torch import Tensor

from pyutils._core.applied import trained_weights
from pyutils._core.warnings import warn
from pyutils._core.wrappers import match_names
from pyutils.ema import EMA, ModelTensors, holds
from pyutils.integrations._averaging import ema_factory, is_applied, loss_scale

__all__ = ["EMACallback"]

_SHARDED = (strategies.FSDPStrategy, strategies.DeepSpeedStrategy, strategies.ModelParallelStrategy)


class EMACallback(Callback):
    """Averages after each optimizer step, and validates, tests and predicts on the average.

    The module keeps the trained weights. As with ``WeightAveraging``, a checkpoint has the average
    as ``state_dict`` and the trained weights as ``current_model_state``.

    Args:
        decay, **ema_options: As in ``EMA``.

    Example:
        >>> from pyutils.integrations.lightning import EMACallback
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[EMACallback(0.999)], logger=False)
    """

    def __init__(self, decay: float | Tensor = 0.9999, **ema_options: Any) -> None:
        self._new_ema = ema_factory(decay, ema_options)
        self._ema: EMA | None = None
        self._module: LightningModule | None = None
        self._step, self._scale = 0, 1.0  # as of the last optimizer step
        self._started_in_this_call = False
        self._applied_here = False
        # A strategy that trains in child processes hands back only the module's weights.
        self._handover = Path(tempfile.mkdtemp(prefix="pyutils-"), "ema.pt")
        weakref.finalize(self, shutil.rmtree, self._handover.parent, ignore_errors=True)

    @property
    def ema(self) -> EMA:
        if self._ema is None:
            raise AttributeError("there is no average until this process has trained or evaluated")
        return self._ema

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, _SHARDED):
            name = type(trainer.strategy).__name__
            raise ValueError(f"EMACallback needs whole weights on each rank, which {name} lacks")
        if sum(isinstance(c, EMACallback) for c in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ValueError("a Trainer can evaluate only one average, but has two EMACallbacks")
        self._started_in_this_call = False
        # Callbacks are not told of a checkpoint that has weights only.
        save = type(trainer.strategy).save_checkpoint.__get__(trainer.strategy)
        trainer.strategy.save_checkpoint = partial(self._save, save, trainer)  # type: ignore[method-assign]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By now the module is built, on its device, and the same on every rank.
        if not self._has_average(trainer, pl_module):
            self._start(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "MultiProcessing" in type(trainer.strategy.launcher).__name__ and not trainer.local_rank:
            self._handover.parent.mkdir(0o700, exist_ok=True)
            with self.ema:
                torch.save(self.ema.state_dict(), self._handover)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._scale = trainer.global_step, loss_scale(trainer.scaler)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step != self._step:
            before = self._scale
            self._step, self._scale = trainer.global_step, loss_scale(trainer.scaler)
            if self._scale >= before:
                self.ema.update()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_average(trainer, pl_module) and not is_applied(self._ema):
            self.ema.apply()
            self._applied_here = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._applied_here:
            self.ema.restore()
            self._applied_here = False

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_validation_end(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._module is not pl_module:
            return
        trained = checkpoint["state_dict"]
        averaged = _with_values_from(self.ema.model_state_dict(), trained)
        is_evaluating = is_applied(self.ema)
        with trained_weights([self.ema]):
            state = self.ema.state_dict()
            if is_evaluating:  # these share the module's memory, which gets the average back
                trained = copy.deepcopy(trained)
        # Only averages that are wider than their weights need room of their own in the file.
        for name, key in match_names(averaged, state["shadow"]).items():
            if averaged[key].dtype == state["shadow"][name].dtype:
                state["shadow"][name] = averaged[key]
        checkpoint.update(
            state_dict=averaged,
            current_model_state=trained,
            averaging_state={"n_averaged": torch.tensor(self.ema.num_updates)},
            ema_state=state,
        )

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if "current_model_state" not in checkpoint:
            if checkpoint["global_step"] and trainer.state.fn == "fit":
                warn("the checkpoint has no average, so it starts from the weights")
            self._ema = self._module = None
            return
        # Lightning has put the average into the module, so a new EMA begins as that average.
        self._start(pl_module)
        if "ema_state" in checkpoint:
            self.ema.load_state_dict(checkpoint["ema_state"])
        else:  # from WeightAveraging
            self.ema.num_updates = int(checkpoint["averaging_state"]["n_averaged"])
        pl_module.load_state_dict(checkpoint["current_model_state"], pl_module.strict_loading)

    def _save(
        self,
        save: Callable[..., None],
        trainer: Trainer,
        checkpoint: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        is_ours = self._module is trainer.lightning_module and self in trainer.callbacks  # type: ignore[attr-defined]
        if is_ours and "state_dict" in checkpoint and "optimizer_states" not in checkpoint:
            averaged = _with_values_from(self.ema.model_state_dict(), checkpoint["state_dict"])
            checkpoint = {**checkpoint, "state_dict": averaged}
        save(checkpoint, *args, **kwargs)

    def _start(self, pl_module: LightningModule) -> None:
        self._ema = None  # frees the old average first
        self._ema, self._module = self._new_ema(pl_module), pl_module
        self._started_in_this_call = True

    def _has_average(self, trainer: Trainer, pl_module: LightningModule) -> bool:
        # A checkpoint with weights only has replaced those that the average belongs to.
        if trainer.ckpt_path is not None and not self._started_in_this_call:
            self._ema = self._module = None
        elif not self._started_in_this_call and self._handover.exists():
            state = torch.load(self._handover, "cpu", weights_only=True, mmap=True)
            own, trained = ModelTensors(pl_module).everything(), state.pop("trained")
            if all(name in own and holds(own[name], value) for name, value in trained.items()):
                self._start(pl_module)
                self.ema.load_state_dict(state)
        return self._module is pl_module


def _with_values_from(source: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """A copy of ``state``, with its names and version metadata, and the values of ``source``."""
    result = copy.copy(state)
    result.update({name: source[key] for name, key in match_names(source, state).items()})
    return result
