import pytest
from torch import nn

from pyutils import has_batchnorms


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.BatchNorm1d(1), True),
        (nn.BatchNorm3d(1), True),
        (nn.SyncBatchNorm(1), True),
        (nn.LazyBatchNorm2d(), True),
        (nn.InstanceNorm2d(1), False),
        (nn.LazyInstanceNorm2d(), False),
        (nn.LayerNorm(1), False),
    ],
)
def test_at_the_root_and_nested(layer, expected):
    assert has_batchnorms(layer) is expected
    assert has_batchnorms(nn.Sequential(nn.ReLU(), nn.Sequential(layer))) is expected
