"""What the two EMA callbacks share."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from pyutils.ema import EMA


def ema_factory(decay: float | Tensor, options: dict[str, Any]) -> Callable[[nn.Module], EMA]:
    """The model is ready only once training begins, but bad options should fail before that."""
    EMA(nn.Module(), decay, **options)
    return partial(EMA, decay=decay, **options)


def is_applied(ema: EMA | None) -> bool:
    return ema is not None and ema.backup is not None


def loss_scale(scaler: Any) -> float:
    """It falls exactly when a step is skipped, of which a fused optimizer gives no other sign."""
    return 1.0 if scaler is None else scaler.get_scale()
