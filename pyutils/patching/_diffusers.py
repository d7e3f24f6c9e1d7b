"""diffusers' ``EMAModel``."""

import itertools
from typing import Any

from torch import nn

from pyutils.patching import _kernels
from pyutils.patching._replacement import Declined, Replacement


def _step(self: Any, parameters: Any) -> None:
    if isinstance(parameters, nn.Module):  # diffusers has a warning to give
        raise Declined(_kernels.UNUSUAL)
    parameters = list(parameters)
    trained = [parameter.requires_grad for parameter in parameters]
    _kernels.check_dtypes(itertools.compress(self.shadow_params, trained))
    _kernels.check_pairs(self.shadow_params, parameters)
    decay = self.get_decay(self.optimization_step + 1)
    # Frozen weights are copied first, since that does no harm if diffusers does it again.
    for chosen, rate in (([not flag for flag in trained], 0.0), (trained, decay)):
        if averages := list(itertools.compress(self.shadow_params, chosen)):
            _kernels.average_(averages, list(itertools.compress(parameters, chosen)), rate)
    self.optimization_step += 1
    self.cur_decay_value = decay


_KNOWN = "7653caf0 5dbb7d4b"  # 0.27; 0.31 to 0.43
REPLACEMENTS = [Replacement("diffusers.training_utils", "EMAModel.step", _step, _KNOWN)]
