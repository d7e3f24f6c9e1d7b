import pytest

from pyutils.collate import _joiner


@pytest.fixture
def without_conversion(backend, monkeypatch):
    """Like ``backend``, but the kernels must take the samples as they are."""

    def refuse(*_):
        raise AssertionError("the samples were converted in Python")

    if backend != "python":
        monkeypatch.setattr(_joiner.FallbackColumn, "__init__", refuse)
