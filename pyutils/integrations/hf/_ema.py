"""An exponential moving average of the weights under ``Trainer``."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from pyutils._core.serialization import safe_torch_load, save_atomically
from pyutils._core.sharding import sharded_like
from pyutils._core.warnings import warn
from pyutils._core.wrappers import unwrap
from pyutils.ema import EMA, trained_weights
from pyutils.integrations._averaging import ema_factory, is_applied
from pyutils.integrations._versions import require

if TYPE_CHECKING:
    from transformers import Trainer

FILE_NAME = "ema.pt"


class EMACallback(TrainerCallback):
    """Averages after each optimizer step, and evaluates and predicts on the average.

    The model and its saved files hold the trained weights. The average goes beside them, in
    ``ema.pt``, and comes back on resuming and with ``load_best_model_at_end``.

    Args:
        trainer: The one that this callback is then added to.
        decay: As in ``EMA``, like the other options.
    """

    def __init__(
        self, trainer: "Trainer", decay: float | Tensor = 0.9999, **ema_options: Any
    ) -> None:
        if not hasattr(trainer, "callback_handler"):
            raise TypeError(f"trainer must be a transformers Trainer, got {type(trainer).__name__}")
        require("accelerate", (1, 4), extra="hf")
        self._trainer: Any = trainer
        self._new_ema = ema_factory(decay, ema_options)
        self._ema: EMA | None = None
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._resume_from: Any = None
        # No event comes before an evaluation, or before old checkpoints are pruned, and none says
        # where a run resumes from.
        self._wrap("train", self._train)
        self._wrap("evaluate", self._on_the_average)
        self._wrap("predict", self._on_the_average)
        self._wrap("save_model", self._save_model)

    @property
    def ema(self) -> EMA:
        """It starts from the trainer's model when training begins, or when first asked for."""
        return self._existing_ema() or self._start()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if state is not trainer.state:
            raise ValueError("this EMACallback was made for another Trainer")
        if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("EMACallback cannot average FSDP1's flattened weights: use FSDP2")
        if self._resume_from is not None:
            self._load(self._resume_from)
        elif state.global_step:  # a subclass's `train` has chosen the checkpoint
            warn(
                f"the run resumes at step {state.global_step}, but the average starts again from "
                "its weights: give resume_from_checkpoint to trainer.train() to continue it",
            )
            self._start()
        elif self._existing_ema() is None:
            self._start()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._trainer.accelerator.optimizer_step_was_skipped:
            self.ema.update()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not args.load_best_model_at_end:
            return
        # All ranks wait, since one with a disk of its own may know of no best checkpoint.
        self._trainer.accelerator.wait_for_everyone()
        # Trainer has loaded that checkpoint's weights, but its average is what was judged best.
        if state.best_model_checkpoint is not None:
            self._load(state.best_model_checkpoint)

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        method = getattr(self._trainer, name)

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self not in self._trainer.callback_handler.callbacks:
                return method(*args, **kwargs)
            return wrapper(method, *args, **kwargs)

        setattr(self._trainer, name, call)

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if sum(isinstance(c, EMACallback) for c in self._trainer.callback_handler.callbacks) > 1:
            raise ValueError("a Trainer can evaluate only one average, but has two EMACallbacks")
        self._resume_from = (args[0] if args else kwargs.get("resume_from_checkpoint")) or None
        if self._resume_from is True:
            self._resume_from = get_last_checkpoint(self._trainer.args.output_dir)
        return train(*args, **kwargs)

    def _on_the_average(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (ema := self._existing_ema()) is None or is_applied(ema):
            return evaluate(*args, **kwargs)
        # A schedule-free optimizer moves the weights for an evaluation, and back afterwards.
        if hasattr(optimizer := self._trainer.optimizer, "eval"):
            optimizer.eval()
        with ema:
            return evaluate(*args, **kwargs)

    def _save_model(
        self, save_model: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        trainer = self._trainer
        folder = Path(trainer.args.output_dir if output_dir is None else output_dir)
        is_checkpoint = folder.name == f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        # Inside `with callback.ema`, the average is the model that the caller wants saved.
        if (ema := self._existing_ema()) is None or (is_applied(ema) and not is_checkpoint):
            save_model(output_dir, *args, **kwargs)
            return
        with trained_weights([ema]):
            self._save(folder)  # first, so that a kill cannot leave weights with no average
            save_model(output_dir, *args, **kwargs)

    def _save(self, folder: Path) -> None:
        state = self.ema.state_dict()
        should_save = self._trainer.args.should_save
        # Every rank takes part in joining shards, and only one tensor is whole on a device at once.
        joined = ((name, sharded_like(value, None)) for name, value in state["shadow"].items())
        state["shadow"] = {name: value.cpu() for name, value in joined if should_save}
        if should_save:
            folder.mkdir(parents=True, exist_ok=True)
            save_atomically(state, folder / FILE_NAME)

    def _existing_ema(self) -> EMA | None:
        """None too once ``model_init`` has made another model."""
        return self._ema if self._model() is unwrap(self._trainer.model) else None

    def _start(self) -> EMA:
        model = unwrap(self._trainer.model)
        self._ema = None  # frees the old average first
        self._ema, self._model = self._new_ema(model), weakref.ref(model)
        return self._ema

    def _load(self, folder: str | Path) -> None:
        path = Path(folder, FILE_NAME)
        if not path.exists():
            message = f"{folder} has no {FILE_NAME}, so the average starts again from its weights"
            warn(message)
            self._start()
            return
        self.ema.load_state_dict(safe_torch_load(path))
