"""Moving averages of a model's weights."""

from pyutils._core.applied import trained_weights as trained_weights
from pyutils.ema._ema import EMA
from pyutils.ops.ema import ema_update_

__all__ = ["EMA", "ema_update_"]

# Saved objects and `torch.serialization.safe_globals` both go by this name.
EMA.__module__ = __name__
