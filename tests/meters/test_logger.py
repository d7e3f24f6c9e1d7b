import copy
import pickle
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from pyutils import MetricLogger, SmoothedValue
from tests.meters.devices import remote


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(4))


class Recorder(list):
    update = list.append


def positions(text):
    return re.findall(r"\[[ \d]+/[\d?]+\]", text)


def test_meters_appear_on_first_use():
    logger = MetricLogger(delimiter=" | ")
    logger.add_meter("lr", SmoothedValue(window_size=1, fmt="{value:.1e}"))
    logger.update(loss=torch.tensor([2.0]), lr=np.float32(0.5))
    logger.meters["top1"].update(50, n=4)
    assert str(logger) == "lr: 5.0e-01 | loss: 2.000000 (2.000000) | top1: 50.000000 (50.000000)"
    assert logger.top1.count == 4
    with pytest.raises(AttributeError, match="top5"):
        _ = logger.top5
    assert list(logger.meters) == ["lr", "loss", "top1"]


def test_a_bad_value_is_named_and_makes_no_meter():
    logger = MetricLogger()
    with pytest.raises(TypeError, match=r"grad_norm .*high"):
        logger.update(grad_norm="high")
    assert not logger.meters


def test_other_meters_get_python_numbers():
    logger = MetricLogger()
    logger.add_meter("loss", Recorder())
    logger.update(loss=remote(2.0))
    assert [type(value) for value in logger.loss] == [float]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copy_and_pickle(clone):
    logger = MetricLogger()
    logger.update(loss=remote(2.0))
    cloned = clone(logger)
    cloned.update(loss=4.0, new=1.0)
    assert cloned.loss.global_avg == 3


def test_a_pickle_holds_no_device_tensor():
    logger = MetricLogger()
    logger.meters["loss"].update(remote(2.0), n=remote(3))
    assert b"torch" not in pickle.dumps(logger)


def test_log_lines(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    class Slow(list):
        def __iter__(self):
            for item in super().__iter__():
                now[0] += 2
                yield item

    logger = MetricLogger(delimiter="  ")
    for step in logger.log_every(Slow(range(12)), 5, "{Epoch}"):
        now[0] += 8
        logger.update(n=step)
    timings = "time: 10.000000  data: 2.000000"
    assert capsys.readouterr().out.splitlines() == [
        f"{{Epoch}}  [ 0/12]  eta: 0:01:50  n: 0.000000 (0.000000)  {timings}",
        f"{{Epoch}}  [ 5/12]  eta: 0:01:00  n: 2.000000 (2.500000)  {timings}",
        f"{{Epoch}}  [10/12]  eta: 0:00:10  n: 5.000000 (5.000000)  {timings}",
        f"{{Epoch}}  [11/12]  eta: 0:00:00  n: 5.000000 (5.500000)  {timings}",
        "{Epoch} Total time: 0:02:00 (10.000000 s / it)",
    ]


def test_peak_memory_is_shown_in_mebibytes(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.max_memory_allocated", lambda: 123 * 2**20)
    list(MetricLogger().log_every([0], 1))
    assert capsys.readouterr().out.splitlines()[0].endswith("\tmax mem: 123")


def test_empty_iterable(capsys):
    assert list(MetricLogger().log_every([], 1)) == []
    assert re.fullmatch(r" Total time: 0:00:00 \(\d\.\d{6} s / it\)\n", capsys.readouterr().out)


@pytest.mark.parametrize("iterable", [Stream(), DataLoader(Stream(), batch_size=None)])
def test_iterable_without_a_length(iterable, capsys):
    assert list(MetricLogger().log_every(iterable, 2)) == [0, 1, 2, 3]
    assert positions(capsys.readouterr().out) == ["[0/?]", "[2/?]", "[3/4]"]


def test_bad_frequency():
    with pytest.raises(ValueError, match=r"print_freq .*0"):
        next(MetricLogger().log_every([1], 0))


def test_printing_builds_no_tensors():
    class Forbid(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            pytest.fail(f"called {func}")

    logger = MetricLogger()
    with Forbid():
        for step in logger.log_every(range(3), 1):
            logger.update(loss=float(step))
    assert logger.loss.median == 1
