import pytest

from pyutils.loss import _fusion


@pytest.fixture(autouse=True)
def _chunk_small_heads(monkeypatch):
    """So that tiny models take the path of real ones."""
    monkeypatch.setattr(_fusion, "FEWEST_LOGITS", 0)
