"""Sends the calls that a script makes to torch, timm and other libraries to the kernels."""

from pyutils.patching._handle import patch
from pyutils.patching._run import run

__all__ = ["patch", "run"]
