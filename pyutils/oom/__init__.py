"""Recognizing that memory ran out, and finding or keeping to a batch size that fits."""

from pyutils._core.memory import is_oom_error
from pyutils.oom._bisection import Interval
from pyutils.oom._errors import wrap_cuda_oom_error
from pyutils.oom._finder import find_batch_size
from pyutils.oom._splitting import MemorySafeModel
from pyutils.oom._tuner import BatchSizeTuner

__all__ = [
    "BatchSizeTuner",
    "Interval",
    "MemorySafeModel",
    "find_batch_size",
    "is_oom_error",
    "wrap_cuda_oom_error",
]

BatchSizeTuner.__module__ = Interval.__module__ = __name__
MemorySafeModel.__module__ = wrap_cuda_oom_error.__module__ = __name__
