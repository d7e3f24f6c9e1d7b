"""Running statistics and progress logs that never make the host wait for a device."""

from pyutils.meters._accumulator import MetricsAccumulator
from pyutils.meters._accuracy import accuracy
from pyutils.meters._average import AverageMeter
from pyutils.meters._json_log import JsonLog
from pyutils.meters._logger import MetricLogger
from pyutils.meters._smoothed import SmoothedValue
from pyutils.meters._text import dict2markdown

__all__ = [
    "AverageMeter",
    "JsonLog",
    "MetricLogger",
    "MetricsAccumulator",
    "SmoothedValue",
    "accuracy",
    "dict2markdown",
]

AverageMeter.__module__ = MetricsAccumulator.__module__ = SmoothedValue.__module__ = __name__
JsonLog.__module__ = MetricLogger.__module__ = __name__
