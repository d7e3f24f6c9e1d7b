"""Small models, and ways to look at an update."""

import functools
import io
import sys

import pytest
import torch
from torch import nn


def constant(value, device="cpu", dtype=torch.float32):
    model = nn.Linear(2, 2, bias=False, device=device, dtype=dtype)
    return fill(model, value)


def fill(model, value):
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def level(tensor):
    (value,) = tensor.unique().tolist()
    return value


def convnet(device="cpu"):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)).to(device)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def varied_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 2))
    model[2].weight = model[0].weight
    model[3].requires_grad_(False)
    return model


def checks_pairs(update):
    """Whether a call takes the slow path, which checks each pair in Python."""
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    try:
        update()
    finally:
        sys.setprofile(None)
    return "check_pair" in called


@functools.cache
def second_device():
    """A device other than the CPU that holds real values: a GPU, or else torch's lazy one."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    pytest.importorskip("torch._lazy.ts_backend").init()
    return torch.device("lazy", 0)
