"""Makes one call with and without the patch."""

import re
from collections.abc import Mapping
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import pyutils


@contextmanager
def kernels_run():
    """Gives a set, which on exit holds the names of the kernels that the profiler saw."""
    names = set()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield names
    found = (re.fullmatch(r"pyutils::(\w+?)_?", event.name) for event in profiler.events())
    names.update(match[1] for match in found if match)


def accelerated(report, call=""):
    """How many such calls a report says were accelerated."""
    counts = re.findall(rf"{call}: ([\d,]+) of", report)
    return sum(int(count.replace(",", "")) for count in counts)


def assert_alike(result, expected, tolerance):
    assert type(result) is type(expected)
    if isinstance(expected, Mapping):
        assert list(result) == list(expected)
        assert_alike(list(result.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list | tuple):
        for pair in zip(result, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        torch.testing.assert_close(result, expected, equal_nan=True, **tolerance)
    else:
        assert result == expected


def assert_same(call, **tolerance):
    """Checks the result, or the error, against the library's own. Returns the report."""
    try:
        expected = call()
    except Exception as error:
        with pyutils.patch() as handle, pytest.raises(type(error)) as raised:
            call()
        assert type(raised.value) is type(error) and str(raised.value) == str(error)
    else:
        with pyutils.patch() as handle:
            result = call()
        assert_alike(result, expected, tolerance)
    return handle.report()


def with_gradient(loss_of, logits):
    """A call that gives a loss and the logits' gradient."""

    def call():
        leaf = logits.detach().requires_grad_()
        loss = loss_of(leaf)
        upstream = torch.linspace(0.5, 1.5, loss.numel()).view(loss.shape).to(loss)
        return loss, *torch.autograd.grad(loss, leaf, upstream)

    return call
