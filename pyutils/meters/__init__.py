"""Running statistics and progress logs that never make the host wait for a device."""

from pyutils.meters._accumulator import MetricsAccumulator
from pyutils.meters._accuracy import accuracy
from pyutils.meters._average import AverageMeter
from pyutils.meters._json_log import JsonLog
from pyutils.meters._logger import MetricLogger
from pyutils.meters._markdown import dict2markdown
from pyutils.meters._smoothed import SmoothedValue

__all__ = [
    "AverageMeter",
    "JsonLog",
    "MetricLogger",
    "MetricsAccumulator",
    "SmoothedValue",
    "accuracy",
    "dict2markdown",
]
