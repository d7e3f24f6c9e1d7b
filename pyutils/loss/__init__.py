"""Cross-entropy and token statistics, alone or fused with the linear layer before them."""

from pyutils.loss._distillation import distillation_loss
from pyutils.loss._functions import cross_entropy as cross_entropy
from pyutils.loss._functions import token_stats
from pyutils.loss._fuse_loss import fuse_loss
from pyutils.loss._fusion import Fusion as Fusion
from pyutils.loss._linear import linear_cross_entropy as linear_cross_entropy
from pyutils.loss._linear import linear_distillation_loss, linear_token_stats
from pyutils.loss._modules import CrossEntropyLoss as CrossEntropyLoss
from pyutils.loss._modules import LabelSmoothingCrossEntropy
from pyutils.loss._wrapping import find_fusion as find_fusion

__all__ = [
    "LabelSmoothingCrossEntropy",
    "distillation_loss",
    "fuse_loss",
    "linear_distillation_loss",
    "linear_token_stats",
    "token_stats",
]

# Saved objects and `torch.serialization.safe_globals` both go by this name.
CrossEntropyLoss.__module__ = LabelSmoothingCrossEntropy.__module__ = __name__
