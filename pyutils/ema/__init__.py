"""Moving averages of a model's weights."""

from pyutils._core.pickling import alias_for_pickles
from pyutils.ema._commands import add_commands as add_commands
from pyutils.ema._ema import EMA
from pyutils.ema._format import AverageFormat
from pyutils.ema._model_tensors import ModelTensors as ModelTensors
from pyutils.ema._model_tensors import Route
from pyutils.ema._posthoc import PostHocEMA
from pyutils.ema._reconstruct import reconstruct_ema
from pyutils.ema._sources import averaged_module as averaged_module
from pyutils.ema._sources import read_average as read_average
from pyutils.ema._tracker import holds as holds
from pyutils.ema._update import ema_update_

__all__ = ["EMA", "PostHocEMA", "ema_update_", "reconstruct_ema"]

# Saved objects and `torch.serialization.safe_globals` both go by these names.
EMA.__module__ = PostHocEMA.__module__ = ema_update_.__module__ = __name__

alias_for_pickles("pyutils._ema_format", AverageFormat=AverageFormat)
alias_for_pickles("pyutils._model_tensors", ModelTensors=ModelTensors, Route=Route)
# These two functions were the defaults, for which True and None now stand.
alias_for_pickles(__name__, _default_warmup=True, _include_all=None)
alias_for_pickles("pyutils.ema._schedule", default_warmup=True)
alias_for_pickles("pyutils.ema._tracker", include_all=None)
