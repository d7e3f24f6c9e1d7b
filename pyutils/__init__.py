"""Fast kernels and dependable helpers for PyTorch training loops."""

# ruff: noqa: F403
from pyutils import (
    _moved,
    checkpoint,
    collate,
    datafiles,
    dist,
    ema,
    experiment,
    loss,
    meters,
    oom,
    training,
)
from pyutils._core.types import FloatOrTensor as FloatOrTensor
from pyutils.checkpoint import *
from pyutils.collate import *
from pyutils.datafiles import *
from pyutils.dist import *
from pyutils.ema import *
from pyutils.experiment import *
from pyutils.loss import *
from pyutils.meters import *
from pyutils.oom import *
from pyutils.training import *

__version__ = "0.1.0"

_SUBJECTS = (checkpoint, collate, datafiles, dist, ema, experiment, loss, meters, oom, training)
# These are left out, so that a star import replaces none of torch's.
_NAMED_LIKE_TORCHS = {"CrossEntropyLoss", "cross_entropy", "linear_cross_entropy", "pad_sequence"}
__all__ = sorted(
    {"FloatOrTensor", "dist"}.union(*(subject.__all__ for subject in _SUBJECTS))
    - _NAMED_LIKE_TORCHS
)

_moved.install()
