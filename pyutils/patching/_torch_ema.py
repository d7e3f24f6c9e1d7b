"""torch_ema's ``ExponentialMovingAverage``."""

from typing import Any

from pyutils.patching import _kernels
from pyutils.patching._replacement import Replacement


def _update(self: Any, parameters: Any = None) -> None:
    _kernels.check_dtypes(self.shadow_params)
    parameters = self._get_parameters(parameters)
    _kernels.check_pairs(self.shadow_params, parameters)
    count = None if self.num_updates is None else self.num_updates + 1
    decay = self.decay if count is None else min(self.decay, (1 + count) / (10 + count))
    _kernels.average_(self.shadow_params, parameters, decay)
    self.num_updates = count


_KNOWN = "7bdc1374"  # 0.3
REPLACEMENTS = [Replacement("torch_ema.ema", "ExponentialMovingAverage.update", _update, _KNOWN)]
