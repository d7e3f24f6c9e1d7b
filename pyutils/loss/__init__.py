"""Cross-entropy with label smoothing, alone or fused with the linear layer before it."""

from pyutils.loss._functions import cross_entropy
from pyutils.loss._linear import linear_cross_entropy
from pyutils.loss._modules import LabelSmoothingCrossEntropy

__all__ = ["LabelSmoothingCrossEntropy", "cross_entropy", "linear_cross_entropy"]

# Saved objects and `torch.serialization.safe_globals` both go by this name.
LabelSmoothingCrossEntropy.__module__ = __name__
