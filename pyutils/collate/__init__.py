"""Groups samples of different lengths into batches, and pads or packs them."""

from pyutils._core.pickling import alias_for_pickles
from pyutils.collate._batch_plan import BatchPlan
from pyutils.collate._collate_fn import collate_fn
from pyutils.collate._loader import TokenLoader
from pyutils.collate._pack_collator import PackCollator
from pyutils.collate._packing_check import check_packing as check_packing
from pyutils.collate._pad_collator import PadCollator
from pyutils.collate._pad_sequence import pad_sequence as pad_sequence
from pyutils.collate._sampler import TokenBatchSampler

__all__ = ["PackCollator", "PadCollator", "TokenBatchSampler", "TokenLoader", "collate_fn"]

PackCollator.__module__ = PadCollator.__module__ = __name__
TokenBatchSampler.__module__ = TokenLoader.__module__ = __name__
alias_for_pickles(f"{__name__}._batch_plan", Plan=BatchPlan)
alias_for_pickles(f"{__name__}._tokenizer", TokenizerCollator=PadCollator)
