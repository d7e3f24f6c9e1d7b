"""Saving and loading training state.

The names that are imported but not in ``__all__`` are for the package's other subjects.
"""

from pyutils.checkpoint._checkpointer import Checkpointer
from pyutils.checkpoint._commands import add_commands as add_commands
from pyutils.checkpoint._export import export_weights
from pyutils.checkpoint._files import (
    load_checkpoint,
    restart_from_checkpoint,
    save_checkpoint,
    save_on_master,
)
from pyutils.checkpoint._files import load_dict as load_dict
from pyutils.checkpoint._interpolate import interpolate_optimizer
from pyutils.checkpoint._loading import load_state as load_state
from pyutils.checkpoint._optimizers import load_optimizer as load_optimizer
from pyutils.checkpoint._pretrained import load_pretrained_weights
from pyutils.checkpoint._serialization import DamagedCheckpointError, safe_torch_load
from pyutils.checkpoint._serialization import is_archive as is_archive
from pyutils.checkpoint._serialization import save_atomically as save_atomically
from pyutils.checkpoint._serialization import why_refused as why_refused
from pyutils.checkpoint._serialization import write_weights as write_weights

__all__ = [
    "Checkpointer",
    "DamagedCheckpointError",
    "export_weights",
    "interpolate_optimizer",
    "load_checkpoint",
    "load_pretrained_weights",
    "restart_from_checkpoint",
    "safe_torch_load",
    "save_checkpoint",
    "save_on_master",
]
