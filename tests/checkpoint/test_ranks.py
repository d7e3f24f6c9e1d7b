"""`Checkpointer` in a process group: sharing, sharding, other world sizes and failures."""

import errno
import itertools
import os
import pickle
import threading
import warnings
import zlib

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from pyutils import Checkpointer
from pyutils.checkpoint._manifest import Manifest
from pyutils.dist import get_rank, get_world_size
from tests.checkpoint.states import Box, saved, steps
from tests.checkpoint.training import Training, assert_identical, make_model, whole
from tests.drop_in.test_safe_load import MakesDirectory
from tests.faults import Disk, flip_bit, names
from tests.ranks import rank_outcomes, run_ranks


def on_ranks(count, function, *args):
    """Run on ``count`` ranks, or with 0 in this process and without a group."""
    return run_ranks(function, *args, world_size=count) if count else [function(*args)]


def train_and_save(directory, parallel):
    return Training(directory, 0, parallel, "sampler").train(3, [3]).weights()


def restore_and_train(directory, parallel, saved_ranks):
    run = Training(directory, 1, parallel, "sampler")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        restored = run.restore().weights()
    notes = [warning for warning in caught if "will not repeat exactly" in str(warning.message)]
    assert len(notes) == (saved_ranks != get_world_size())
    draw = torch.rand(1).item()
    moments = [state["exp_avg"] for state in run.optim.state.values()]
    sharded = {isinstance(tensor, DTensor) for tensor in [*moments, *run.ema.shadow.values()]}
    assert sharded == {parallel == "fsdp"}
    run.train(5, [5])
    return restored, draw


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("fsdp", 2), ("fsdp", 3)),
        (("fsdp", 3), ("fsdp", 1)),
        (("fsdp", 2), (None, 0)),
        (("fsdp", 2), ("ddp", 2)),
        ((None, 0), ("fsdp", 2)),
        (("ddp", 2), ("fsdp", 2)),
        (("ddp", 2), ("ddp", 3)),
        (("ddp", 2), (None, 0)),
    ],
    ids=str,
)
def test_restores_into_another_arrangement(tmp_path, before, after):
    expected = on_ranks(before[1], train_and_save, tmp_path, before[0])[0]
    outcomes = on_ranks(after[1], restore_and_train, tmp_path, after[0], before[1] or 1)
    for restored, _ in outcomes:
        assert_identical(restored, expected)
    assert len({draw for _, draw in outcomes}) == len(outcomes)


def share_and_differ(directory):
    def make(common, own):
        return {"a": Box({"common": torch.full([100_000], common), "own": torch.full([500], own)})}

    objects, fresh = make(7.0, float(get_rank())), make(0.0, -1.0)
    Checkpointer(directory, objects).save(1)
    Checkpointer(directory, fresh).restore()
    assert_identical(fresh["a"].state, objects["a"].state)


def test_tensors_that_the_ranks_have_in_common_are_written_once(tmp_path):
    run_ranks(share_and_differ, tmp_path)
    first, second = (saved(tmp_path)[0] / f"rank-{rank}.pt" for rank in range(2))
    assert second.stat().st_size < 20_000 and first.stat().st_size > 400_000
    assert torch.load(first)["objects"]["a"]["common"].eq(7).all()


def optimizer_alone(directory):
    def make():
        model = make_model("fsdp")
        return model, torch.optim.Adafactor(model.parameters())

    model, optim = make()
    for param in model.parameters():
        rows = param.detach().new_zeros(len(param), 1).add_(len(param))
        optim.state[param] = {"step": torch.tensor(1.0), "row_var": rows}
    Checkpointer(directory, {"model": model, "optim": optim}).save(1)
    _, fresh = make()
    Checkpointer(directory, {"optim": fresh}).restore()
    for old, new in zip(optim.state.values(), fresh.state.values(), strict=True):
        for key, value in old.items():
            assert getattr(new[key], "placements", None) == getattr(value, "placements", None)
            assert torch.equal(whole(new[key]), whole(value))


def test_optimizer_state_of_another_shape_than_its_parameter(tmp_path):
    run_ranks(optimizer_alone, tmp_path)


def pipeline_stages(directory):
    stage = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pipeline", "data"))["data"]
    mine = torch.full([4], float(get_rank()))
    box = Box({"weight": distribute_tensor(mine.clone(), stage, [Replicate()])})
    checkpointer = Checkpointer(directory, {"box": box})
    checkpointer.save(1)
    box.state["weight"].fill_(9)
    checkpointer.restore()
    assert torch.equal(box.state["weight"].to_local(), mine)


def test_one_name_on_two_meshes_is_two_tensors(tmp_path):
    run_ranks(pipeline_stages, tmp_path)


def fail_each_call(directory, parallel, background, failing_rank):
    """Fail one rank's Nth file operation for every N, and return how each save ended."""
    model = make_model(parallel)
    checkpointer = Checkpointer(directory, {"model": model}, keep=1, background=background)
    warnings.simplefilter("ignore")
    endings = []
    for n in itertools.count():
        checkpointer.save(0)  # Also clears away what the last round left.
        checkpointer.wait()
        with Disk(directory, n if get_rank() == failing_rank else None).watching() as disk:
            try:
                checkpointer.save(1)
                checkpointer.wait()
                endings.append(None)
            except OSError as error:
                endings.append(error.errno)
        assert checkpointer.restore() in ([1] if endings[-1] is None else [0, 1])
        failed = torch.tensor(int(disk.failed))
        torch.distributed.all_reduce(failed)
        if not failed:
            return endings


@pytest.mark.parametrize("failing_rank", [0, 1])
@pytest.mark.parametrize(("parallel", "background"), [("ddp", True), ("fsdp", False)])
def test_one_ranks_failure_to_save_raises_on_all(tmp_path, parallel, background, failing_rank):
    first, second = run_ranks(fail_each_call, tmp_path, parallel, background, failing_rank)
    assert first == second and set(first) == {errno.ENOSPC, None}
    assert len(names(tmp_path)) == 1


def misuse(directory, fault):
    odd = get_rank() == 1
    box = Box(threading.Lock() if odd and fault == "unpicklable" else 0)
    place = directory / "local" if odd and fault == "directory" else directory
    step = {"step": 2, "negative": -1}.get(fault, 1) if odd else 1
    Checkpointer(place, {"box": box}).save(step)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("unpicklable", TypeError, "pickle"),
        ("directory", FileNotFoundError, "share one file system"),
        ("step", ValueError, "same on every rank, got [1, 2]"),
        ("negative", ValueError, "got -1"),
    ],
)
def test_one_ranks_mistake_raises_on_all(tmp_path, fault, error, message):
    for outcome in rank_outcomes(misuse, tmp_path, fault):
        assert isinstance(outcome, error) and message in str(outcome)
    assert steps(tmp_path) == []


def misfit_on_one_rank(directory):
    Checkpointer(directory, {"model": nn.Linear(2, 2)}).save(1)
    model = nn.Linear(2 + get_rank(), 2)
    before = model.bias.detach().clone()
    with pytest.raises(RuntimeError, match="size mismatch"):
        Checkpointer(directory, {"model": model}).restore()
    assert torch.equal(model.bias, before)


def test_one_ranks_failure_to_restore_changes_nothing_on_any(tmp_path):
    run_ranks(misfit_on_one_rank, tmp_path)


def damage_each_file(directory):
    run = Training(directory, 0, "fsdp").train(2, [1, 2])
    files = sorted(saved(directory)[-1].iterdir())
    for path in files:
        for expected in (1, 2):
            torch.distributed.barrier()
            if get_rank() == 0:
                flip_bit(path, path.stat().st_size // 2)
            torch.distributed.barrier()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert run.checkpointer.restore() == expected
            assert sum(str(path) in str(warning.message) for warning in caught) == 2 - expected
    return [path.name for path in files]


def test_damage_to_any_file_takes_every_rank_back(tmp_path):
    shards = [".metadata", "__0_0.distcp", "__1_0.distcp"]
    expected = [*shards, "manifest.json", "rank-0.pt", "rank-1.pt"]
    assert run_ranks(damage_each_file, tmp_path) == [expected] * 2


def synced_files(directory):
    checkpointer = Checkpointer(directory, {"model": make_model("fsdp")})
    with Disk(directory).watching() as disk:
        checkpointer.save(1)
    last_call = {path: call for call, path in disk.calls if call in ("write", "fsync")}
    assert set(last_call.values()) == {"fsync"}
    return {os.path.basename(path) for path in last_call}


def test_every_shard_is_synced_after_its_last_write(tmp_path):
    first, second = run_ranks(synced_files, tmp_path)
    assert first >= {"rank-0.pt", "__0_0.distcp", ".metadata.tmp", "manifest.json"}
    assert second == {"rank-1.pt", "__1_0.distcp"}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_shards_open_with_plain_torch(tmp_path):
    expected, _ = run_ranks(train_and_save, tmp_path, "fsdp")
    dcp_to_torch_save(saved(tmp_path)[0], tmp_path / "whole.pt")
    assert torch.equal(torch.load(tmp_path / "whole.pt")["model.0.weight"], expected["model"][0])


@pytest.mark.filterwarnings("ignore:.*was saved by")
def test_shard_metadata_runs_no_code(tmp_path):
    run_ranks(train_and_save, tmp_path, "fsdp")
    [directory] = saved(tmp_path)
    contents = pickle.dumps(MakesDirectory(os.makedirs, tmp_path / "ran"))
    (directory / ".metadata").write_bytes(contents)
    manifest = Manifest.read(directory)
    manifest.files[".metadata"] = {"bytes": len(contents), "crc32": zlib.crc32(contents)}
    (directory / "manifest.json").unlink()
    manifest.write(directory)
    with pytest.raises(pickle.UnpicklingError, match=r"\.metadata.*os\.makedirs"):
        Training(tmp_path, 0).restore()
    assert not (tmp_path / "ran").exists()
