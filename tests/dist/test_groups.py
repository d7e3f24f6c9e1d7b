"""Exchanges within a group, of sharded values, out of step, and on the right device."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import pyutils
from pyutils import dist
from support.ranks import rank_outcomes, run_ranks


def reduce_in_groups():
    rank = dist.get_rank()
    group = [dist.new_group([0]), dist.new_group([1, 2])][rank > 0]
    logger, meter = pyutils.MetricLogger(), pyutils.SmoothedValue()
    logger.update(loss=rank)
    meter.update(rank)
    for _ in range(2):
        logger.synchronize_between_processes(group=group)
        meter.synchronize_between_processes(group=group)
    means = {
        pyutils.all_reduce_mean(rank, group=group),
        float(pyutils.reduce_dict({"a": rank}, group=group)["a"]),
        pyutils.dist_all_gather_dict_avg({"a": rank}, group=group)["a"],
        pyutils.gather_score(rank, 1, group=group).item(),
        logger.loss.global_avg,
        meter.global_avg,
    }
    with pytest.raises(ValueError, match="over one group cannot be over another"):
        logger.synchronize_between_processes()
    logger.reset()
    logger.update(loss=rank)
    logger.synchronize_between_processes()
    size = pyutils.find_batch_size(lambda _: None, limit=10 - rank, group=group)
    return means, logger.loss.global_avg, size, pyutils.get_rank(group)


def test_groups():
    expected = [({0}, 1, 10, 0), ({1.5}, 1, 8, 0), ({1.5}, 1, 8, 1)]
    assert run_ranks(reduce_in_groups, world_size=3) == expected


def means():
    return [pyutils.all_reduce_mean(make(dist.get_rank())) for make in (int, torch.tensor)]


def test_all_reduce_mean():
    value = torch.ones(())
    assert pyutils.all_reduce_mean(value) is value
    for results in run_ranks(means):
        assert [(type(result), result) for result in results] == [(float, 0.5)] * 2


def report_a_sharded_norm():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(1, 2, bias=False), mesh=init_device_mesh("cpu", (2,)))
    (model(torch.ones(1)) @ torch.tensor([3.0, 4.0])).backward()
    norm = torch.nn.utils.get_total_norm([model.weight.grad])
    with pytest.raises(TypeError, match="full_tensor"):
        pyutils.as_numpy(norm)
    logger = pyutils.MetricLogger()
    logger.update(norm=norm)
    values = {"norm": norm, "twice": 2 * norm}
    reduced = pyutils.reduce_dict(dict(sorted(values.items(), reverse=dist.get_rank() == 1)))
    return [
        reduced["norm"].item(),
        reduced["twice"].item() / 2,
        pyutils.dist_all_gather_dict_avg(values)["norm"].item(),
        pyutils.gather_score(norm, 1).item(),
        pyutils.all_reduce_mean(norm),
        pyutils.get_grad_norm_(model.parameters()).item(),
        logger.norm.value,
    ]


def test_a_sharded_gradient_norm_is_whole():
    assert run_ranks(report_a_sharded_norm) == [pytest.approx([5] * 7)] * 2


def swap_two_calls():
    calls = [lambda: pyutils.reduce_dict({}), pyutils.MetricLogger().synchronize_between_processes]
    calls[dist.get_rank()]()


def test_ranks_in_different_calls_name_both():
    for error in rank_outcomes(swap_two_calls):
        assert isinstance(error, RuntimeError)
        assert "rank 0 is in reduce_dict while rank 1 is in MetricLogger.sync" in str(error)


def save_on_rank_0_only(directory):
    checkpointer = pyutils.Checkpointer(directory, {})
    if dist.get_rank() == 0:
        checkpointer.save(1)
    pyutils.all_reduce_mean(1.0)


def test_a_save_on_one_rank_names_both_calls(tmp_path):
    for error in rank_outcomes(save_on_rank_0_only, tmp_path):
        assert "Checkpointer.save while rank 1 is in all_reduce_mean" in str(error)


def evaluate_each_sample_once(samples):
    data = TensorDataset(torch.tensor([[1.0, 0.0]] * samples), torch.tensor([0, 1, 1][:samples]))
    share = range(pyutils.get_rank(), len(data), pyutils.get_world_size())
    logger = pyutils.MetricLogger()
    for scores, labels in DataLoader(data, batch_size=2, sampler=share):
        logger.meters["top1"].update(pyutils.accuracy(scores, labels)[0], n=len(labels))
    logger.synchronize_between_processes()
    return logger.top1.global_avg


@pytest.mark.parametrize("samples", [3, 1])
def test_the_documented_evaluation_counts_each_sample_once(samples):
    assert run_ranks(evaluate_each_sample_once, samples) == [100 / samples] * 2


class OnGpu1(torch.Tensor):
    is_cuda, device = True, torch.device("cuda", 1)


def devices_of_exchanges(current):
    entered, value = [], torch.ones(()).as_subclass(OnGpu1)
    with (
        mock.patch("torch.cuda.is_initialized", lambda: True),
        mock.patch("torch.cuda.current_device", lambda: current),
        mock.patch("torch.cuda.device", lambda d: contextlib.nullcontext(entered.append(d))),
    ):
        pyutils.all_reduce_mean(value)
        pyutils.gather_score(1.0, value)
        with pytest.raises(TypeError):  # Also when the exchange only carries an error.
            pyutils.reduce_dict({"a": value, "b": None})
        pyutils.all_reduce_mean(1.0)
    return entered


def test_an_exchange_goes_to_the_gpu_of_its_tensors():
    assert run_ranks(devices_of_exchanges, 0) == [[torch.device("cuda", 1)] * 4] * 2
    assert run_ranks(devices_of_exchanges, 1) == [[]] * 2


def reduce_without_set_device(store):
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl", store.as_uri(), rank=rank, world_size=world_size)
    value = torch.tensor(float(rank), device=f"cuda:{rank}")
    reduced = pyutils.reduce_dict({"a": value})["a"]
    assert (reduced.device, torch.cuda.current_device()) == (value.device, 0)
    return {reduced.item(), pyutils.all_reduce_mean(value), pyutils.gather_score(value, 1).item()}


@pytest.mark.cuda
def test_nccl_works_in_a_script_that_never_sets_its_device(tmp_path):
    ranks = min(torch.cuda.device_count(), 2)
    results = run_ranks(
        reduce_without_set_device, tmp_path / "store", world_size=ranks, start_group=False
    )
    assert results == [{(ranks - 1) / 2}] * ranks
