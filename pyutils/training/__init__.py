"""What the training scripts that descend from DETR and DeiT expect of their ``utils.py``."""

from pyutils.training._resuming import auto_load_model, load_model
from pyutils.training._saving import save_model
from pyutils.training._scaler import NativeScalerWithGradNormCount, get_grad_norm_
from pyutils.training._schedule import cosine_scheduler

__all__ = [
    "NativeScalerWithGradNormCount",
    "auto_load_model",
    "cosine_scheduler",
    "get_grad_norm_",
    "load_model",
    "save_model",
]
