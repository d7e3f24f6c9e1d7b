"""Fast kernels and dependable helpers for PyTorch training loops."""

from pyutils import _kernel_checks as _kernel_checks
from pyutils import (
    checkpoint,
    collate,
    datafiles,
    dist,
    drop_in,
    ema,
    loss,
    meters,
    oom,
)
from pyutils._core.types import FloatOrTensor
from pyutils._core.warnings import PyutilsWarning
from pyutils.checkpoint import *
from pyutils.collate import *
from pyutils.collate import pad_sequence as pad_sequence
from pyutils.datafiles import *
from pyutils.dist import *
from pyutils.drop_in import *
from pyutils.ema import *
from pyutils.loss import *
from pyutils.loss import CrossEntropyLoss as CrossEntropyLoss
from pyutils.loss import cross_entropy as cross_entropy
from pyutils.loss import linear_cross_entropy as linear_cross_entropy
from pyutils.meters import *
from pyutils.oom import *
from pyutils.patching import patch as patch

__version__ = "0.3.0"

# Left out are `patch` and the names that torch also has, so that a star import hides nothing.
__all__ = ["FloatOrTensor", "PyutilsWarning", "dist"]
__all__ += checkpoint.__all__
__all__ += collate.__all__
__all__ += datafiles.__all__
__all__ += dist.__all__
__all__ += drop_in.__all__
__all__ += ema.__all__
__all__ += loss.__all__
__all__ += meters.__all__
__all__ += oom.__all__
