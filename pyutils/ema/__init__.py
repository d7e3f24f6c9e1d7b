"""Moving averages of a model's weights."""

from pyutils._core.applied import trained_weights as trained_weights
from pyutils.ema._commands import add_commands as add_commands
from pyutils.ema._ema import EMA
from pyutils.ema._posthoc import PostHocEMA
from pyutils.ema._reconstruct import reconstruct_ema
from pyutils.ops.ema import ema_update_

__all__ = ["EMA", "PostHocEMA", "ema_update_", "reconstruct_ema"]

# Saved objects and `torch.serialization.safe_globals` both go by these names.
EMA.__module__ = PostHocEMA.__module__ = __name__
