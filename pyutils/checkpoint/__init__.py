"""Saving and restoring a training run."""

from types import SimpleNamespace

from pyutils._core.pickling import alias_for_pickles
from pyutils._core.serialization import DamagedCheckpointError, safe_torch_load
from pyutils.checkpoint._checkpointer import Checkpointer
from pyutils.checkpoint._commands import add_commands as add_commands
from pyutils.checkpoint._export import export_weights

__all__ = ["Checkpointer", "DamagedCheckpointError", "export_weights", "safe_torch_load"]

Checkpointer.__module__ = __name__
alias_for_pickles("pyutils.checkpoint._checkpointer", _Background=SimpleNamespace)
alias_for_pickles(
    "pyutils.checkpoint._serialization", DamagedCheckpointError=DamagedCheckpointError
)
