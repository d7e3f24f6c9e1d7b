"""The fused loss, token batches and the EMA under Hugging Face's transformers."""

from pyutils.integrations.hf._batching import batch_by_tokens
from pyutils.integrations.hf._ema import EMACallback
from pyutils.integrations.hf._fuse import fuse_loss

__all__ = ["EMACallback", "batch_by_tokens", "fuse_loss"]
