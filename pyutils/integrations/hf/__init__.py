"""The fused loss, token batches and the EMA under Hugging Face's transformers."""

from pyutils.integrations._versions import require

require("transformers", (4, 57), extra="hf")

from pyutils.integrations.hf._batching import batch_by_tokens  # noqa: E402
from pyutils.integrations.hf._ema import EMACallback  # noqa: E402
from pyutils.integrations.hf._fuse import fuse_loss  # noqa: E402

__all__ = ["EMACallback", "batch_by_tokens", "fuse_loss"]
