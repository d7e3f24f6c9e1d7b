"""Subgroups, ZeRO, the background thread's group, and shards in single files."""

import gc
import os
import sys
import threading
import time
import warnings
import zlib
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pyutils
from pyutils import Checkpointer
from pyutils._core.sharding import full_tensor
from pyutils.dist import get_rank
from support.memory import extra_peak_bytes
from support.ranks import rank_outcomes, run_ranks
from tests.checkpoint.states import Box, cpu_as_gpu, saved, steps
from tests.faults import mounted, names

pytestmark = pytest.mark.slow


def sharded_model(values=(1.0, 2.0, 3.0, 4.0), group=None):
    model = nn.Linear(1, 4)
    model.weight.data = torch.tensor(values).view(4, 1)
    model.bias.data.zero_()
    if dist.is_initialized():
        mesh = dist.DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
        fully_shard(model, mesh=mesh)
    return model


def weights(model):
    return full_tensor(model.weight).flatten().tolist()


def check_tensors_with_one_crc(directory):
    data = bytes([get_rank()]) * 2000
    data += zlib.crc32(data).to_bytes(4, "little")
    assert zlib.crc32(data) == 0x2144DF1C  # As for any data that is followed by its CRC.
    box = Box(torch.tensor(list(data), dtype=torch.uint8))
    checkpointer = Checkpointer(directory, {"box": box})
    checkpointer.save(1)
    checkpointer.restore()
    assert bytes(box.state.tolist()) == data


def check_only_rank_zero_copies_what_gpus_share(directory):
    state = torch.ones(1 << 20)
    with (
        cpu_as_gpu(),
        mock.patch("pyutils.checkpoint._saving._BROADCAST_SIZE", state.nbytes // 64),
        Checkpointer(directory, {"box": Box(state)}, background=True) as checkpointer,
    ):
        copies = extra_peak_bytes(lambda: checkpointer.save(1)) / state.nbytes
    assert copies == pytest.approx(1 - get_rank(), abs=0.1)


def check_calls_out_of_step(directory):
    checkpointer = Checkpointer(directory, {})
    with pytest.raises(RuntimeError, match=r"Checkpointer\.save.*Checkpointer\.due"):
        checkpointer.due() if get_rank() else checkpointer.save(1)
    assert Checkpointer(directory, {}, interval=1000 * get_rank()).due()


def check_shards_on_a_bucket(directory):
    with mounted("mountpoint"):
        checkpointer = Checkpointer(directory, {"model": sharded_model()}, keep=1)
        checkpointer.save(1)
        checkpointer.save(2)
    fresh = sharded_model([0.0] * 4)
    assert Checkpointer(directory, {"model": fresh}).restore() == 2
    assert weights(fresh) == [1, 2, 3, 4] and len(names(directory)) == 1


def check_metadata_that_cannot_be_read_back(directory):
    from pyutils.checkpoint._sharded import _Writer

    checkpointer = Checkpointer(directory, {"model": sharded_model()}, keep=1)
    checkpointer.save(1)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(_Writer, "storage_meta", lambda self: timedelta(1))  # A later torch's.
        checkpointer.save(2)
    assert sum("datetime.timedelta" in str(w.message) for w in caught) == 1 - get_rank()
    assert steps(directory) == [1, 2]


def check_background_shards_leave_the_gpu_alone(directory):
    from pyutils.checkpoint._sharded import _Writer

    write, copy_ahead = _Writer.write_data, []

    def watch(self, *args):
        copy_ahead.append(self.per_thread_copy_ahead)
        return write(self, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_Writer, "write_data", watch)
        with Checkpointer(directory, {"model": sharded_model()}, background=True) as checkpointer:
            checkpointer.save(1)
    assert copy_ahead == [0]


def check_a_gloo_group_that_cannot_be_made(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "no-such-device")
        with pytest.raises(RuntimeError, match="Set GLOO_SOCKET_IFNAME"):
            Checkpointer(directory, {}, background=True)


def check_nothing_remains_of_closed_checkpointers(directory):
    def resources():
        gc.collect()
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    before, closed = resources(), []
    for step in range(20):
        with Checkpointer(directory, {"box": Box(1)}, background=True) as checkpointer:
            checkpointer.save(step)
        closed.append(checkpointer)
    time.sleep(0.1)  # A thread that has been joined is still listed for a moment.
    assert all(now <= then for now, then in zip(resources(), before, strict=True))
    assert threading.active_count() == 1
    checkpointer.save(20)
    assert checkpointer.restore() == 20


def run_checks(directory):
    for name, check in globals().copy().items():
        if name.startswith("check_"):
            check(directory / name)
            dist.barrier()
    return True


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors and threads in /proc")
def test_on_two_ranks(tmp_path):
    assert run_ranks(run_checks, tmp_path) == [True, True]


def wait_for_a_stuck_rank(directory):
    group = dist.new_group(timeout=timedelta(seconds=2))

    class Stuck(Box):
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            time.sleep(3 * get_rank())
            return set, ()

    with Checkpointer(directory, {"box": Box(Stuck())}, background=True, group=group) as saver:
        saver.save(1)


def test_a_background_save_keeps_the_groups_timeout(tmp_path):
    first, _ = rank_outcomes(wait_for_a_stuck_rank, tmp_path)
    assert "2000ms" in str(first)


def two_jobs(directory):
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    job = min(get_rank(), 1)
    with pytest.raises(ValueError, match="not in the Checkpointer's group"):
        Checkpointer(directory, {}, group=groups[1 - job])
    for background in (False, True):
        values = [job + background + 1.0, 2.0, 3.0, 4.0]
        objects = {"model": sharded_model(values, groups[job]), "box": Box(get_rank())}
        options = {"group": groups[job], "background": background}
        with Checkpointer(directory / str(job), objects, **options) as checkpointer:
            checkpointer.save(job)
            assert not checkpointer.due()
        objects = {"model": sharded_model([0.0] * 4, groups[job]), "box": Box()}
        assert Checkpointer(directory / str(job), objects, group=groups[job]).restore() == job
        assert (weights(objects["model"]), objects["box"].state) == (values, get_rank())
    dist.barrier()


def test_each_group_has_its_own_checkpoints(tmp_path):
    run_ranks(two_jobs, tmp_path, world_size=3)
    assert [len(list(saved(tmp_path / job)[0].glob("rank-*"))) for job in "01"] == [1, 2]


def train_with_zero(directory, until):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20), nn.Linear(20, 1))
    params = list(model.parameters())
    groups = [{"params": params[:2], "lr": 0.1}, {"params": params[2:]}]
    if dist.is_initialized():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optim = ZeroRedundancyOptimizer(groups, torch.optim.Adam, lr=0.01)
    else:
        optim = torch.optim.Adam(groups, lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optim, 0.5)
    objects = {"model": model, "optim": optim, "schedule": schedule}
    with Checkpointer(directory, objects, background=True) as checkpointer:
        for step in range((checkpointer.restore() or 0) + 1, until + 1):
            optim.zero_grad()
            model(torch.full([20], step / 10)).square().sum().backward()
            optim.step()
            schedule.step()
            checkpointer.save(step)
    return model.state_dict()


def test_zero_resumes_on_the_same_ranks_on_more_and_as_plain_adam(tmp_path):
    for until, world_size in [(2, 2), (3, 2), (4, 3)]:
        run_ranks(train_with_zero, tmp_path / "zero", until, world_size=world_size)
    resumed, expected = (train_with_zero(tmp_path / name, 6) for name in ("zero", "plain"))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def frozen_model(values=(1.0, 2.0, 3.0, 4.0)):
    model = sharded_model(values)
    model.weight.requires_grad_(False)
    return model


def save_without_frozen(directory):
    model = frozen_model()
    checkpointer = Checkpointer(directory, {"model": model}, frozen=False)
    nn.init.ones_(model.bias)
    checkpointer.save(1)
    with pytest.raises(RuntimeError, match="frozen parameters 'weight'"):
        Checkpointer(directory, {"model": frozen_model([1.0, 2.0, 3.0, 5.0])}).restore()


@pytest.mark.filterwarnings("ignore:.*was saved by 2 ranks")
def test_frozen_shards_are_checked_at_any_world_size(tmp_path):
    run_ranks(save_without_frozen, tmp_path)
    assert list(pyutils.export_weights(tmp_path)) == ["bias"]
    model = frozen_model()
    Checkpointer(tmp_path, {"model": model}).restore()
    assert model.bias.eq(1).all()


def save_on_own_gpu(directory, port):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    # Nothing has called `set_device` yet.
    Checkpointer(directory, {"model": nn.Linear(64, 64, device=rank)}).save(1)
    torch.cuda.set_device(rank)
    model = fully_shard(nn.Linear(64, 64), mesh=init_device_mesh("cuda", (size,)))
    with Checkpointer(directory, {"model": model}, background=True) as checkpointer:
        checkpointer.save(2)
    assert checkpointer.restore() == 2
    return [gpu for gpu in range(size) if torch._C._cuda_hasPrimaryContext(gpu)]


@pytest.mark.cuda
def test_each_rank_uses_only_its_own_gpu(tmp_path):
    size, port = min(torch.cuda.device_count(), 2), pyutils.find_free_port()
    used = run_ranks(save_on_own_gpu, tmp_path, port, world_size=size, start_group=False)
    assert used == [[rank] for rank in range(size)]
