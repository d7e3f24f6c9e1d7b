"""Finding batch normalization in a model."""

from torch import nn

from pyutils._core import torch_compat

# The lazy classes derive from none of the others until their first forward.
_BATCH_NORMS = (
    torch_compat.BATCH_NORM_BASE,
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
)


def has_batchnorms(model: nn.Module) -> bool:
    """Return whether the model is or contains a batch norm, synchronized and lazy ones included."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return any(isinstance(module, _BATCH_NORMS) for module in model.modules())
