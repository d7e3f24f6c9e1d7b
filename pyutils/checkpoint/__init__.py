"""Saving and loading training state."""

from pyutils.checkpoint._checkpointer import Checkpointer
from pyutils.checkpoint._files import (
    load_checkpoint,
    restart_from_checkpoint,
    save_checkpoint,
    save_on_master,
)
from pyutils.checkpoint._interpolate import interpolate_optimizer
from pyutils.checkpoint._pretrained import load_pretrained_weights
from pyutils.checkpoint._serialization import DamagedCheckpointError, safe_torch_load

# For the package's other subjects.
from pyutils.checkpoint._serialization import save_atomically as save_atomically
from pyutils.checkpoint._serialization import write_weights as write_weights

__all__ = [
    "Checkpointer",
    "DamagedCheckpointError",
    "interpolate_optimizer",
    "load_checkpoint",
    "load_pretrained_weights",
    "restart_from_checkpoint",
    "safe_torch_load",
    "save_checkpoint",
    "save_on_master",
]
