"""The package's warnings."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class PyutilsWarning(Warning):
    """The base of every warning that pyutils gives, so that one filter handles them all.

    Each is also a ``RuntimeWarning`` if it is about missing kernels, and else a ``UserWarning``.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", pyutils.PyutilsWarning)
    """


class PyutilsUserWarning(PyutilsWarning, UserWarning):
    pass


class PyutilsRuntimeWarning(PyutilsWarning, RuntimeWarning):
    pass


def warn(message: str, category: type[PyutilsWarning] = PyutilsUserWarning) -> None:
    """Warn, and point at the nearest caller outside the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
