"""An exponential moving average of the weights under ``Trainer``."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from pyutils._core.applied import trained_weights
from pyutils._core.serialization import safe_torch_load, save_atomically
from pyutils._core.sharding import full_tensor
from pyutils._core.warnings import warn
from pyutils._core.wrappers import unwrap
from pyutils.ema import EMA
from pyutils.integrations._averaging import ema_factory, is_applied, loss_scale

if TYPE_CHECKING:
    from transformers import Trainer

FILE_NAME = "ema.pt"


class EMACallback(TrainerCallback):
    """Averages after each optimizer step, and evaluates and predicts on the average.

    The model and its checkpoints hold the trained weights, with the average in ``ema.pt``.
    ``save_model`` writes the average, and keeps the trained weights in ``ema.pt``.

    Args:
        trainer: The one that this callback is then added to.
        decay, **ema_options: As in ``EMA``.

    Example:
        >>> from pyutils.integrations.hf import EMACallback
        >>> from transformers import Trainer, TrainingArguments
        >>> trainer = Trainer(nn.Linear(2, 2), TrainingArguments("run", report_to=[]))
        >>> trainer.add_callback(EMACallback(trainer, 0.999))
    """

    def __init__(
        self, trainer: "Trainer", decay: float | Tensor = 0.9999, **ema_options: Any
    ) -> None:
        if not hasattr(trainer, "callback_handler"):
            raise TypeError(f"trainer must be a transformers Trainer, got {type(trainer).__name__}")
        self._trainer: Any = trainer
        self._new_ema = ema_factory(decay, ema_options)
        self._ema: EMA | None = None
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._resume_from: Any = None
        self._scale = 1.0
        # No event comes before an evaluation, or before old checkpoints are pruned, and none says
        # where a run resumes from.
        self._wrap("_load_optimizer_and_scheduler", self._note_checkpoint)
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
        if sum(isinstance(c, EMACallback) for c in trainer.callback_handler.callbacks) > 1:
            raise ValueError("a Trainer can evaluate only one average, but has two EMACallbacks")
        self._scale = loss_scale(trainer.accelerator.scaler)
        folder, self._resume_from = self._resume_from, None
        if folder is not None:
            self._load(folder)
        elif state.global_step:
            raise RuntimeError(
                f"the run resumes at step {state.global_step}, but not through Trainer's own "
                "resume_from_checkpoint, so EMACallback cannot find the average"
            )
        elif self._existing_ema() is None:
            self._start()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        accelerator = self._trainer.accelerator
        before, self._scale = self._scale, loss_scale(accelerator.scaler)
        if self._scale >= before and not accelerator.optimizer_step_was_skipped:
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

    def _note_checkpoint(self, load: Callable[..., None], checkpoint: str | None) -> None:
        self._resume_from = checkpoint
        load(checkpoint)

    def _on_the_average(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (ema := self._existing_ema()) is None or is_applied(ema):
            return method(*args, **kwargs)
        # A schedule-free optimizer moves the weights for an evaluation, and back afterwards.
        if hasattr(optimizer := self._trainer.optimizer, "eval"):
            optimizer.eval()
        with ema:
            return method(*args, **kwargs)

    def _save_model(
        self, save_model: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        trainer = self._trainer
        folder = Path(trainer.args.output_dir if output_dir is None else output_dir)
        ema = self._existing_ema()

        def save() -> None:
            self._save(folder)  # first, so that a kill cannot leave one set of weights alone
            save_model(output_dir, *args, **kwargs)

        if (
            ema is not None
            and folder.name == f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        ):
            with trained_weights([ema]):
                save()
        elif ema is None or is_applied(ema):  # `with callback.ema` asks for the average alone
            save_model(output_dir, *args, **kwargs)
        else:
            self._on_the_average(save)

    def _save(self, folder: Path) -> None:
        state = self.ema.state_dict()
        should_save = self._trainer.args.should_save
        # Every rank takes part in joining shards, and only one tensor is whole on a device at once.
        for key in sorted(state.keys() & {"shadow", "trained"}):
            joined = ((name, full_tensor(value)) for name, value in state[key].items())
            state[key] = {name: value.cpu() for name, value in joined if should_save}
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
            warn(f"{folder} has no {FILE_NAME}, so the average starts from its weights")
            self._start()
            return
        self.ema.load_state_dict(safe_torch_load(path))
