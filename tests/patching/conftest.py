import pytest

import pyutils
from pyutils._core import torch_compat
from pyutils.patching import _kernels


@pytest.fixture
def any_size(monkeypatch):
    """Sends even the smallest calls to the kernels."""
    for name in ("MIN_CPU_LOGITS", "MIN_CUDA_LOGITS", "MIN_CLASSES", "MIN_STRIDED_CLASSES"):
        monkeypatch.setattr(_kernels, name, 0)
    monkeypatch.setattr(_kernels, "MIN_TENSORS", 1)


@pytest.fixture
def known_torch():
    if not torch_compat.IS_TESTED_VERSION:
        pytest.skip("the patch leaves this torch alone")


@pytest.fixture
def handle(any_size):
    with pyutils.patch() as handle:
        yield handle
