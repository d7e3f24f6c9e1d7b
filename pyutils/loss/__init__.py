"""Cross-entropy and token statistics, alone or fused with the linear layer before them."""

from pyutils.loss._functions import cross_entropy, token_stats
from pyutils.loss._linear import linear_cross_entropy, linear_token_stats
from pyutils.loss._modules import CrossEntropyLoss, LabelSmoothingCrossEntropy

__all__ = [
    "CrossEntropyLoss",
    "LabelSmoothingCrossEntropy",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_stats",
    "token_stats",
]

# Saved objects and `torch.serialization.safe_globals` both go by this name.
CrossEntropyLoss.__module__ = LabelSmoothingCrossEntropy.__module__ = __name__
