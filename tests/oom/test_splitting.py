import collections
import dataclasses
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from pyutils import MemorySafeModel
from tests.oom.limits import MIB, exhaust_memory, in_child, limit_address_space, linux_only

X = torch.arange(10.0).reshape(5, 2)
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    cache: None = None


class Limited(nn.Module):
    """Applies a function, but runs out of memory above a batch size."""

    def __init__(self, function, limit):
        super().__init__()
        self.function, self.limit, self.sizes = function, limit, []

    def forward(self, x, *args, **kwargs):
        self.sizes.append(len(x))
        if len(x) > self.limit:
            exhaust_memory()
        return self.function(x, *args, **kwargs)


def split(function, size=2):
    model = MemorySafeModel(function)
    model.max_bs = size
    return model


def split_under_a_real_limit():
    def forward(x):
        first = torch.empty(len(x), 16 * MIB, dtype=torch.uint8)
        second = torch.empty_like(first)
        return x + (first.numel() == second.numel())

    model = MemorySafeModel(forward)
    # The failed batch of 8 holds 128 MiB, which the batch of 4 needs back.
    limit_address_space(160 * MIB)
    return model(torch.arange(8)).tolist(), model.max_bs


def test_it_halves_until_the_batch_fits_and_remembers(capsys):
    linear = nn.Linear(2, 3)
    model = MemorySafeModel(Limited(linear, limit=3))
    assert model.max_bs == 9595
    x = torch.randn(13, 2)
    output = model(x)
    torch.testing.assert_close(output, linear(x))
    assert (model.max_bs, model.model.sizes) == (3, [13, 6, 3, 3, 3, 3, 1])
    assert capsys.readouterr().out.count("memory") == 2
    output.sum().backward()
    assert linear.bias.grad.tolist() == [13] * 3
    model(x[:4])
    assert model.model.sizes[-2:] == [3, 1]


def test_a_small_batch_that_fits_leaves_the_limit_alone():
    model = MemorySafeModel(nn.Identity())
    assert model(X) is X
    assert model(X[:0]).shape == (0, 2)
    assert model.max_bs == 9595


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("x", [X, X[:4]])
def test_outputs_keep_their_structure(x, size):
    def run(function):
        return split(function, size)(x)

    for container in (tuple, list):
        output = run(lambda x, container=container: container([x, x + 1]))
        assert type(output) is list
        torch.testing.assert_close(output, [x, x + 1])
    output = run(lambda x: {"pair": Pair(x, None), "nested": (x,), "mode": "eval"})
    assert (output["mode"], output["pair"].y, type(output["nested"])) == ("eval", None, tuple)
    assert torch.equal(output["pair"].x, x)
    assert torch.equal(run(Output).logits, x)
    assert run(lambda x: None) is None
    assert run(lambda x: [str(row) for row in x]) == [str(row) for row in x]
    assert run(lambda x: x.numpy()).tolist() == x.tolist()


def test_only_arguments_with_a_row_for_each_sample_are_sliced():
    calls = []

    def forward(mode, x, names, array, extras, mask, scale, nothing, *, shift):
        calls.append((mode, names, array.tolist(), len(extras["x"]), len(mask), nothing))
        return x * scale + shift

    arguments = ("train", X, list("abcde"), np.arange(5), {"x": X}, X[:1], torch.tensor(2), None)
    assert torch.equal(split(forward, 3)(*arguments, shift=1), X * 2 + 1)
    assert calls == [
        ("train", ["a", "b", "c"], [0, 1, 2], 3, 1, None),
        ("train", ["d", "e"], [3, 4], 2, 1, None),
    ]


def test_batches_without_a_top_level_tensor():
    assert torch.equal(split(lambda batch: batch["x"][:2])({"x": X}), X)
    assert torch.equal(split(lambda rows: torch.stack(rows[:2]))(list(X)), X)
    assert split(lambda x: x)(x=X) is X


@pytest.mark.parametrize("mask", [X, {"padding": X}, ["a prompt"] * len(X)])
def test_a_batch_length_keyword_raises_only_when_splitting(mask):
    assert split(lambda x, mask: x, 5)(X, mask=mask) is X
    for model in (split(lambda x, mask: x), MemorySafeModel(Limited(lambda x, mask: x, 2))):
        with pytest.raises(ValueError, match="keyword 'mask'"):
            model(X, mask=mask)


def test_no_batch_norm_takes_its_statistics_from_a_slice():
    norm = nn.BatchNorm1d(2)
    untracked = nn.BatchNorm1d(2, track_running_stats=False).eval()
    for model in (split(norm), MemorySafeModel(Limited(norm, 2)), split(untracked)):
        with pytest.raises(ValueError, match="batch norm"):
            model(X)
    with pytest.raises(RuntimeError, match="running_mean"):  # Another fault is not hidden.
        MemorySafeModel(nn.BatchNorm1d(3))(X)
    assert torch.equal(split(norm.eval())(X), norm(X)) and norm.num_batches_tracked == 0


@pytest.mark.parametrize("function", [torch.sum, len, lambda x: x[None], lambda x: {len(x): x}])
def test_outputs_that_cannot_be_joined(function):
    with pytest.raises(ValueError, match="output"):
        split(function)(X)


@pytest.mark.parametrize("last", [RuntimeError, ValueError])
def test_a_fault_at_every_size_raises_the_first_error(last, capsys):
    def forward(x):
        raise (RuntimeError if len(x) > 1 else last)(f"bad shape {len(x)}")

    model = MemorySafeModel(forward)
    with pytest.raises(RuntimeError, match="bad shape 5") as caught:
        model(X)
    assert str(caught.value.__cause__) == "bad shape 1"
    assert model.max_bs == 9595
    assert "memory" not in capsys.readouterr().out


def test_when_nothing_fits_the_error_is_about_memory():
    model = MemorySafeModel(Limited(None, limit=0))
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        model(X)
    assert (model.max_bs, model.model.sizes) == (9595, [5, 2, 1])


def test_other_exceptions_are_not_retried():
    model = MemorySafeModel(Limited(lambda x: {}["key"], limit=5))
    with pytest.raises(KeyError):
        model(X)
    assert model.model.sizes == [5]


def test_the_failed_try_is_freed_first():
    references = []

    def forward(x):
        assert not any(reference() is not None for reference in references)
        if len(x) > 1:
            activation = x + 1
            activation.cycle = activation
            references.append(weakref.ref(activation))
            exhaust_memory()
        return x

    assert torch.equal(MemorySafeModel(forward)(X), X)
    assert len(references) == 2


@linux_only
def test_real_allocation_failures():
    assert in_child(split_under_a_real_limit) == (list(range(1, 9)), 4)
