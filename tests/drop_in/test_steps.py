"""The scaler, the gradient norm and the schedule."""

import copy
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from pyutils import NativeScalerWithGradNormCount, cosine_scheduler, get_grad_norm_


def problem(device="cpu"):
    """A weight, its optimizer, and a loss whose gradient is (3, 4)."""
    weight = nn.Parameter(torch.zeros(2, device=device))
    slope = torch.tensor([3.0, 4.0], device=device)
    return weight, torch.optim.SGD([weight], lr=1), lambda: weight @ slope


@pytest.mark.parametrize(
    ("clip", "expected"), [(None, [-3, -4]), (0, [-3, -4]), (math.inf, [-3, -4]), (1, [-0.6, -0.8])]
)
@pytest.mark.parametrize("given", [lambda w: None, lambda w: w, lambda w: iter([w])])
def test_a_step_returns_the_norm_before_clipping(clip, expected, given, device):
    weight, optimizer, loss = problem(device)
    norm = NativeScalerWithGradNormCount()(loss(), optimizer, clip, given(weight))
    assert (norm.shape, norm.item()) == ((), 5)
    assert weight.tolist() == pytest.approx(expected)


def test_gradients_accumulate_until_the_update(device):
    (weight, optimizer, loss), scaler = problem(device), NativeScalerWithGradNormCount()
    assert scaler(loss(), optimizer, update_grad=False) is None
    assert weight.tolist() == [0, 0]
    assert scaler(loss(), optimizer) == 10
    assert weight.tolist() == [-6, -8]


def test_a_negative_limit_is_refused_before_backward():
    weight, optimizer, loss = problem()
    with pytest.raises(ValueError, match=r"clip_grad .*-1"):
        NativeScalerWithGradNormCount()(loss(), optimizer, clip_grad=-1)
    assert weight.grad is None


def test_with_no_gpu_the_scale_is_1_and_nothing_warns(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    real = torch.amp.GradScaler("cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scaler = NativeScalerWithGradNormCount()
        scaler.load_state_dict(real.state_dict())
    assert scaler.state_dict() == real.state_dict() | {"scale": 1.0}
    assert scaler.state_dict_key == "amp_scaler"


def test_scaling_skips_an_overflow_and_resumes(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    unscaled, real = NativeScalerWithGradNormCount().state_dict(), torch.amp.GradScaler
    with monkeypatch.context() as patch:
        patch.setattr(torch.amp, "GradScaler", lambda *_, **__: real("cpu"))
        scaler = NativeScalerWithGradNormCount()
    resumed = copy.deepcopy(scaler)
    weight, optimizer, loss = problem()
    assert not scaler(loss() * 1e36, optimizer).isfinite()
    optimizer.zero_grad()
    assert scaler(loss(), optimizer) == 5
    assert weight.tolist() == [-3, -4]
    for state in (scaler.state_dict(), {}, unscaled):
        resumed.load_state_dict(state)
        assert resumed.state_dict()["scale"] == 2**15


def test_gradient_norms():
    weight, _, loss = problem()
    for nothing in ([], weight):
        torch.testing.assert_close(get_grad_norm_(nothing), torch.tensor(0.0))
    loss().backward()
    unused = nn.Parameter(torch.ones(1))
    assert [get_grad_norm_([weight, unused], p) for p in (1, 2, math.inf, "inf")] == [7, 5, 4, 4]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((1, 0, 2, 3, 1), [0, 0.5, 1, 1, 0.75, 0.25]),
        ((1, 0, 2, 3, 0, 0, 3), [0, 0.5, 1, 1, 0.75, 0.25]),
        ((1, 0, 1, 6, 0.5, 0.5), [0.5, 0.75, 1, 1, 0.75, 0.25]),
        ((1, 3, 1, 2), [1, 2]),
        ((2, 0, 1, 3, 1), [0, 1, 2]),
        ((1, 0, 0, 3), []),
    ],
)
def test_schedules(arguments, expected):
    values = cosine_scheduler(*arguments)
    assert values.dtype == np.float64
    assert values.tolist() == pytest.approx(expected, abs=1e-15)


def test_a_warm_up_longer_than_the_run_is_named():
    with pytest.raises(ValueError, match=r"warm-up of 15 steps .* run of 3"):
        cosine_scheduler(1, 0, 1, 3, warmup_epochs=5)
