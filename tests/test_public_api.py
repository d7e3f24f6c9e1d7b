"""What ``import pyutils`` and a star import give. `tests/release` pins the released signatures."""

import torch

import pyutils

NAMED_LIKE_TORCHS = {"CrossEntropyLoss", "cross_entropy", "linear_cross_entropy", "pad_sequence"}


def test_a_star_import_takes_nothing_away():
    namespace = {}
    exec("import torch.distributed as dist\nfrom pyutils import *", namespace)
    assert not NAMED_LIKE_TORCHS & namespace.keys()
    assert namespace["dist"].all_reduce is torch.distributed.all_reduce
    assert namespace["FloatOrTensor"] == float | torch.Tensor
    assert namespace["EMA"] is pyutils.EMA
