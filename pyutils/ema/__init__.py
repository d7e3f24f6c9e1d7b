"""Moving averages of a model's weights."""

from pyutils._core.applied import trained_weights as trained_weights
from pyutils._core.pickling import alias_for_pickles
from pyutils.ema._commands import add_commands as add_commands
from pyutils.ema._ema import EMA
from pyutils.ema._format import AverageFormat
from pyutils.ema._model_tensors import ModelTensors as ModelTensors
from pyutils.ema._model_tensors import Route as Route
from pyutils.ema._posthoc import PostHocEMA
from pyutils.ema._reconstruct import reconstruct_ema
from pyutils.ema._schedule import default_warmup
from pyutils.ema._tracker import include_all
from pyutils.ops.ema import ema_update_

__all__ = ["EMA", "PostHocEMA", "ema_update_", "reconstruct_ema"]

# Saved objects and `torch.serialization.safe_globals` both go by these names.
EMA.__module__ = PostHocEMA.__module__ = __name__

alias_for_pickles("pyutils._ema_format", AverageFormat=AverageFormat)
alias_for_pickles("pyutils._model_tensors", ModelTensors=ModelTensors, Route=Route)
alias_for_pickles(__name__, _default_warmup=default_warmup, _include_all=include_all)
