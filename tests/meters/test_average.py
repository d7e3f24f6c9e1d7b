import math

import numpy as np
import pytest
import torch

from pyutils import AverageMeter


def attributes(meter):
    return meter.val, meter.avg, meter.sum, meter.count


def test_weighted_mean_and_reset():
    meter = AverageMeter()
    assert attributes(meter) == (0, 0, 0, 0)
    meter.update(2)
    meter.update(6.0, n=3)
    assert attributes(meter) == (6, 5, 20, 4)
    meter.reset()
    meter.update(0, 0)
    assert attributes(meter) == (0, 0, 0, 0)


@pytest.mark.parametrize("zero", [0, np.int64(0), torch.tensor(0)])
@pytest.mark.parametrize("value", [7.0, math.nan, torch.tensor(math.inf)])
def test_zero_weight_changes_no_average(value, zero):
    meter = AverageMeter()
    meter.update(value, zero)
    assert meter.avg == 0
    meter.update(3.0, 2)
    meter.update(value, zero)
    assert (meter.avg, meter.sum, meter.count) == (3, 6, 2)


def test_tensors_keep_their_shape_and_dtype_but_no_graph():
    meter = AverageMeter()
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    meter.update(weight * 1)
    meter.update(weight * 3)
    torch.testing.assert_close(meter.avg, torch.tensor([2.0, 4.0]))
    assert not any(tensor.requires_grad for tensor in (meter.val, meter.avg, meter.sum))


@pytest.mark.parametrize(
    "one",
    [
        torch.ones((), dtype=torch.bfloat16),
        torch.ones((), dtype=torch.float16),
        torch.ones((), dtype=torch.uint8),
        torch.tensor(True),
        np.float16(1),
        np.int8(1),
    ],
)
def test_narrow_types_do_not_stall_or_overflow(one):
    meter = AverageMeter()
    for _ in range(1000):
        meter.update(one, n=100)
    assert (meter.avg, meter.sum) == (1, 100_000)


@pytest.mark.parametrize("value", [torch.tensor(2**30, dtype=torch.int32), np.int32(2**30)])
def test_int32_does_not_overflow(value):
    meter = AverageMeter()
    meter.update(value, n=8)
    assert meter.sum == 2**33


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_weight_for_each_element(make):
    meter = AverageMeter()
    meter.update(make([1.0, math.nan]), n=make([1, 0]))
    meter.update(make([3.0, 5.0]), n=make([1, 2]))
    assert meter.avg.tolist() == [2, 5]


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_later_writes_to_the_value_do_not_reach_the_meter(make):
    meter, value = AverageMeter(), make(1)
    meter.update(value)
    value += 5
    assert attributes(meter) == (1, 1, 1, 1)


def test_a_bad_value_changes_nothing():
    meter = AverageMeter()
    meter.update(2.0)
    with pytest.raises(TypeError, match=r"val .*'3'"):
        meter.update("3")
    with pytest.raises(TypeError, match=r"n .*None"):
        meter.update(3.0, None)
    assert attributes(meter) == (2, 2, 2, 1)


@pytest.mark.parametrize("tenth", [torch.tensor(0.1), np.float32(0.1)])
def test_a_float32_mean_does_not_drift(tenth):
    meter = AverageMeter()
    meter.update(tenth, n=499_000)  # From here on, a float32 sum would round each term by 2%.
    for _ in range(1000):
        meter.update(tenth)
    assert float(meter.avg) == pytest.approx(0.1, rel=1e-7)
