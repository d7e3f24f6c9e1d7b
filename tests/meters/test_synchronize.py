from unittest import mock

import pytest
import torch

from pyutils import AverageMeter, Checkpointer, MetricLogger, SmoothedValue, dist
from support.ranks import rank_outcomes, run_ranks


class Largest(SmoothedValue):
    def synchronize_between_processes(self):
        largest = torch.tensor(self.max)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        self.update(largest)


def sync_repeatedly():
    meter, seen = SmoothedValue(), []

    def sync():
        meter.synchronize_between_processes()
        seen.append((meter.total, meter.count))

    meter.update([1.0, 3.0][dist.get_rank()], n=[1, 3][dist.get_rank()])
    sync()
    sync()
    meter.update(5.0)
    sync()
    state = meter.state_dict()
    meter = SmoothedValue()
    meter.load_state_dict(state)
    sync()
    meter.total = meter.count = 0
    meter.update(2.0)
    sync()
    return seen, list(meter.deque)


def sync_unequal_loggers():
    logger = MetricLogger()
    if dist.get_rank() == 0:
        logger.update(loss=10.0, accuracy=1.0)
    elif dist.get_rank() == 1:
        logger.add_meter("rare", SmoothedValue(fmt="{value:g} {global_avg:g}"))
        logger.update(accuracy=1.0, rare=7.0, loss=10.0)
    logger.synchronize_between_processes()
    logger.synchronize_between_processes()
    return {name: (m.global_avg, m.count) for name, m in logger.meters.items()}, str(logger.rare)


def count_exchanges(meters):
    logger = MetricLogger()
    logger.update(**{f"m{index}": 1.0 for index in range(meters)})
    with mock.patch("torch.distributed.all_gather", wraps=dist.all_gather) as spy:
        logger.synchronize_between_processes()
    return spy.call_count, logger.m0.count


def sync_other_classes():
    logger = MetricLogger()
    for name in ["ab", "ba"][dist.get_rank()]:
        logger.add_meter(name, Largest())
    logger.update(a=1.0 + dist.get_rank(), b=20.0 - dist.get_rank())
    logger.synchronize_between_processes()
    return logger.a.value, logger.b.value


def sync_with_a_meter_on_rank_one(kind):
    logger = MetricLogger()
    if dist.get_rank() == 1:
        logger.add_meter("odd", kind())
    logger.synchronize_between_processes()


def test_syncing_again_counts_nothing_twice():
    sums = [(10, 4), (10, 4), (20, 6), (20, 6), (4, 2)]
    assert run_ranks(sync_repeatedly) == [(sums, [1, 5, 2]), (sums, [3, 5, 2])]


def test_meters_are_matched_by_name_and_united():
    meters = {"loss": (10, 2), "accuracy": (1, 2), "rare": (7, 1)}
    assert run_ranks(sync_unequal_loggers, world_size=3) == [(meters, "7 7")] * 3


def test_one_exchange_serves_any_number_of_meters():
    assert run_ranks(count_exchanges, 200) == [(2, 2)] * 2  # The start, then the rest.


def test_other_classes_sync_themselves_in_one_order():
    assert run_ranks(sync_other_classes) == [(2, 20)] * 2


@pytest.mark.parametrize(("kind", "expected"), [(Largest, ValueError), (AverageMeter, TypeError)])
def test_a_meter_that_cannot_sync_raises_on_every_rank(kind, expected):
    for error in rank_outcomes(sync_with_a_meter_on_rank_one, kind):
        assert isinstance(error, expected)
        assert "'odd'" in str(error)


def test_without_a_group_nothing_changes():
    logger = MetricLogger()
    logger.update(loss=2.0)
    logger.synchronize_between_processes()
    logger.loss.synchronize_between_processes()
    assert (logger.loss.total, logger.loss.count) == (2, 1)


def save_or_restore_meters(directory):
    logger, meter = MetricLogger(), SmoothedValue()
    checkpointer = Checkpointer(directory, {"logger": logger, "meter": meter})
    if checkpointer.restore() is None:
        logger.update(pooled=1.0)
        logger.synchronize_between_processes()
        meter.update(dist.get_rank(), n=10)
        logger.meters[f"on {dist.get_rank()}"].update(1.0)
        checkpointer.save(1)
    meter.synchronize_between_processes()
    logger.synchronize_between_processes()
    return meter.count, meter.global_avg, {name: m.count for name, m in logger.meters.items()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyutils.PyutilsWarning")
def test_each_value_counts_once_on_another_number_of_ranks(tmp_path):
    expected = (20, 0.5, {"pooled": 2, "on 0": 1, "on 1": 1})
    for ranks in (2, 3):
        assert run_ranks(save_or_restore_meters, tmp_path, world_size=ranks) == [expected] * ranks
    assert save_or_restore_meters(tmp_path) == expected
