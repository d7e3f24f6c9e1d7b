"""After its first update an EMA checks nothing in Python, and still misses no change."""

import math
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyutils import EMA, PostHocEMA, ema_update_
from pyutils.ema import _update
from pyutils.ops import ema as ema_op
from pyutils.ops import native
from support.devices import on_device
from support.memory import extra_peak_bytes
from tests.ema.models import (
    checks_pairs,
    constant,
    convnet,
    fill,
    level,
    second_device,
)
from tests.versions import OP_ERROR


@pytest.mark.parametrize("kind", ["float", "device decay", "post-hoc"])
def test_no_allocation_and_no_python_check(device, native_backend, kind, tmp_path):
    model = convnet(device).bfloat16()
    if kind == "post-hoc":
        ema = PostHocEMA(model, tmp_path)
    else:
        ema = EMA(model, 0.9 if kind == "float" else on_device(0.9, device), buffers="copy")
    assert checks_pairs(ema.update) and not checks_pairs(ema.update)
    assert extra_peak_bytes(ema.update, device) == 0


@pytest.mark.parametrize("options", [{}, {"every": 2, "start_step": 1}, {"warmup": False}])
def test_a_device_decay_gives_what_a_float_does(device, backend, options):
    model, decay = convnet(device), on_device(0.25, device)
    ours, plain = (EMA(model, value, buffers="copy", **options) for value in (decay, 0.25))
    for step in range(1, 9):
        fill(model, step)[1].running_mean.fill_(step)
        decay.fill_(step / 8)
        plain.decay = step / 8
        ours.update(), plain.update()
        assert_close(ours.shadow, plain.shadow, atol=0, rtol=0)
        assert float(ours.current_decay) == plain.current_decay


def test_ema_update_with_a_device_decay(device, backend):
    average = torch.zeros(3, device=device)
    ema_update_([average], [torch.ones_like(average)], on_device(0.75, device))
    assert level(average) == 0.25


def test_a_non_contiguous_weight_skips_the_python_checks(device, backend):
    model = nn.Sequential(constant(0, device), constant(0, device))
    model[0].weight.data = torch.zeros(2, 4, device=device)[:, ::2]
    ema = EMA(model, 0.5, warmup=False)
    ema.update()
    fill(model, 2)
    assert not checks_pairs(ema.update)
    assert list(map(level, ema.shadow.values())) == [1, 1]


def test_an_offloaded_average_skips_the_python_checks(backend):
    ema = EMA(model := constant(0, second_device()), 0.5, warmup=False, device="cpu")
    ema.update()
    nn.init.constant_(model.weight, 2)
    assert not checks_pairs(ema.update)
    assert ema.shadow["weight"].is_cpu and level(ema.shadow["weight"]) == 1


def test_tensors_cross_devices_in_bounded_batches(native_backend, monkeypatch):
    monkeypatch.setattr(ema_op, "_BATCH_BYTES", 40)
    averages = [torch.zeros(size) for size in (4, 4, 4, 30, 1)]
    tensors = [torch.full(a.shape, 2.0 * n).to(second_device()) for n, a in enumerate(averages)]
    counts = operations(lambda: ema_update_(averages, tensors, 0.5))
    assert counts["pyutils::ema_update_"] == 3 and list(map(level, averages)) == [0, 1, 2, 3, 4]


def operations(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        call()
    return Counter(event.name for event in profiler.events() if event.cpu_parent is None)


@pytest.mark.parametrize("call", ["EMA", "ema_update_"])
def test_the_fallback_is_one_call_of_torchs_own(device, monkeypatch, call):
    monkeypatch.setattr(native, "backend", "python")
    model, teacher = convnet(device), convnet(device)
    update = EMA(model).update if call == "EMA" else lambda: ema_update_(teacher, model, 0.9)
    update()
    assert operations(update) == {"aten::_foreach_lerp_": 1} and not checks_pairs(update)


def test_the_fallback_keeps_infinities_that_were_loaded(device, backend):
    ema = EMA(model := constant(1, device), 0.5, warmup=False)
    ema.update()
    ema.load_average(fill(model, -math.inf))
    ema.update(), ema.update()
    assert level(ema.shadow["weight"]) == -math.inf


def test_lists_are_checked_once_and_forgotten_with_their_memory(backend):
    before, block, ones = len(_update._plans), torch.zeros(2, 4), torch.ones(4)
    calls = [partial(ema_update_, [row], [ones], 0.5) for row in block]
    assert list(map(checks_pairs, calls * 2)) == [True, True, False, False]
    assert level(block) == 0.75
    with pytest.raises(ValueError, match="shapes"):
        ema_update_([block[0]], [ones[:1]], 0.5)
    del block, calls
    assert len(_update._plans) <= before


def test_changes_are_noticed_after_many_updates(backend):
    ema = EMA(model := constant(0), 0.5, warmup=False)

    def settle():
        for _ in range(3):
            ema.update()

    settle()
    ema.shadow["weight"] = ema.shadow["weight"].bfloat16()
    settle()
    assert ema.shadow["weight"].dtype == torch.float32
    model.weight.data = torch.tensor([[0.0, 8], [16, 0]]).T
    settle()
    assert ema.shadow["weight"].tolist() == [[0, 14], [7, 0]]
    model.weight.data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'weight'.*freed"):
        ema.update()
    model.weight.data = torch.zeros(4, 1)
    with pytest.raises(ValueError, match=r"'weight'.*\(4, 1\)"):
        ema.update()


def test_a_shadow_that_lists_a_tied_weight_twice(backend):
    model = nn.Sequential(constant(0), constant(0))
    model[1].weight = model[0].weight
    ema = EMA(model, 0.5, warmup=False)
    ema.shadow["1.weight"] = ema.shadow["0.weight"].detach()
    fill(model, 8)
    for expected in (4, 6, 7):
        ema.update()
        assert level(ema.shadow["1.weight"]) == expected


def test_remembering_many_lists_never_hides_an_overlap(native_backend):
    blocks, ones = torch.zeros(20, 10), torch.ones(5)
    for _ in range(2):
        for block in blocks:
            ema_update_([block[:5], block[5:]], [ones, ones], 0.5)
            with pytest.raises(OP_ERROR, match="shares memory"):
                ema_update_([block[:5], block[4:9]], [ones, ones], 0.5)
    assert level(blocks) == 0.75
