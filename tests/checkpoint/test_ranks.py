"""`Checkpointer` in a process group: sharing, sharding, other world sizes and failures."""

import errno
import itertools
import os
import pickle
import threading
import time
import warnings
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from pyutils import Checkpointer, export_weights
from pyutils._core.nested import map_nested
from pyutils.checkpoint import _tensors
from pyutils.checkpoint._format import Manifest
from pyutils.dist import get_rank, get_world_size
from support.ranks import rank_outcomes, run_ranks
from tests.checkpoint.states import Box, cpu_as_gpu, saved, steps
from tests.checkpoint.training import Training, assert_identical, make_model, whole
from tests.faults import Disk, flip_bit, mounted, names

pytestmark = pytest.mark.slow


def on_ranks(count, function, *args):
    """Run on ``count`` ranks, or with 0 in this process and without a group."""
    return run_ranks(function, *args, world_size=count) if count else [function(*args)]


def train_and_save(directory, parallel):
    return Training(directory, 0, parallel, "sampler").train(3, [3]).weights()


def restore_and_train(directory, parallel, saved_ranks):
    if saved_ranks != get_world_size():
        with pytest.raises(RuntimeError, match="Cannot restore 'loader'"):
            Training(directory, 1, parallel, "sampler").restore()
    run = Training(directory, 1, parallel, "sampler", with_loader=saved_ranks == get_world_size())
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


def share_on_gpus(directory):
    def make():
        own = torch.zeros(3000)
        own[-1] = get_rank()
        boxes = {"alike": [torch.ones(40, 50).t(), own], "unlike": [own[get_rank() :].clone()]}
        return {"model": make_model("fsdp")} | {name: Box(state) for name, state in boxes.items()}

    objects, fresh = make(), make() | {"alike": Box(), "unlike": Box()}
    hashed, sha256 = [], _tensors._sha256

    def note_thread(tensor):
        hashed.append(threading.current_thread())
        return sha256(tensor)

    with cpu_as_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tensors, "_sha256", note_thread)
        patch.setattr("pyutils.checkpoint._saving._BROADCAST_SIZE", 4096)
        with Checkpointer(directory, objects, background=True) as checkpointer:
            checkpointer.save(1)
    assert len(hashed) == 1 and threading.current_thread() not in hashed
    Checkpointer(directory, fresh).restore()
    for name, item in objects.items():
        assert_identical(*(map_nested(whole, x.state_dict()) for x in (fresh[name], item)))


def test_gpu_tensors_are_compared_by_broadcast_and_shards_are_staged(tmp_path):
    run_ranks(share_on_gpus, tmp_path)
    assert torch.load(saved(tmp_path)[0] / "rank-1.pt")["shared"] == [("alike", 0)]


def partly_sharded(directory):
    def make(seed, whole_layers):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        ignored = set(model[:whole_layers].parameters())
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), ignored_params=ignored)
        params = list(model.parameters())[:: -1 if seed else 1]
        return {"model": model, "optim": torch.optim.Adam(params, foreach=False)}

    def values(model, optim):
        return [[whole(p), whole(optim.state[p]["exp_avg"])] for p in model.parameters()]

    first = make(0, whole_layers=1)
    first["model"](torch.ones(4)).sum().backward()
    first["optim"].step()
    losses = distribute_tensor(torch.tensor([1.0, 3.0]), init_device_mesh("cpu", (2,)), [Shard(0)])
    Checkpointer(directory, first).save(1, metric=losses.mean())
    for whole_layers in (0, 2):
        second = make(1, whole_layers)
        checkpointer = Checkpointer(directory, second)
        checkpointer.restore()
        assert_identical(values(**second), values(**first))
    assert checkpointer.checkpoints()[0].metric == 2


def test_other_layers_are_sharded_in_another_order_and_a_sharded_metric_is_reduced(tmp_path):
    run_ranks(partly_sharded, tmp_path)


def save_stages(directory):
    torch.manual_seed(get_rank())
    layer = nn.Linear(2, 2)
    replica = nn.BatchNorm1d(2)
    replica.running_mean += get_rank()
    objects = {"model": nn.ModuleDict({str(get_rank()): layer}), "same": layer, "replica": replica}
    Checkpointer(directory, objects).save(1)
    return objects["model"].state_dict()


def test_pipeline_stages_are_exported_together_or_not_at_all(tmp_path):
    first, second = run_ranks(save_stages, tmp_path)
    assert_identical(dict(export_weights(tmp_path)), {**first, **second})
    with pytest.raises(ValueError, match="different weights called 'weight'"):
        export_weights(tmp_path, name="same")
    assert export_weights(tmp_path, name="replica")["running_mean"].eq(0).all()


class Stream(Box):
    def __iter__(self):
        return iter(range(self.state, 2000))


class ElasticStream(Stream):
    def load_rank_states(self, states):
        self.state = sum(states)


def save_stream(directory):
    Checkpointer(directory, {"stream": Stream(499 + 2 * get_rank())}).save(100)


def test_a_stream_resumes_on_other_ranks_only_if_it_knows_how(tmp_path):
    run_ranks(save_stream, tmp_path)
    with pytest.raises(RuntimeError, match="saved by 2 ranks, and does not carry over to 1"):
        Checkpointer(tmp_path, {"stream": Stream(0)}).restore()
    stream = ElasticStream(0)
    with pytest.warns(UserWarning, match="will not repeat exactly"):
        Checkpointer(tmp_path, {"stream": stream}).restore()
    assert next(iter(stream)) == 1000


def die_in_a_background_save(directory):
    class Fatal:
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            return os._exit(1) if get_rank() == 2 else (set, ())

    checkpointer = Checkpointer(directory / "run", {"box": Box(Fatal())}, background=True)
    checkpointer.save(1)
    with pytest.raises(RuntimeError, match="gloo"):
        checkpointer.wait()
    # Both stay alive, since a rank that exits would release the other.
    (directory / f"raised-{get_rank()}").touch()
    while len(list(directory.glob("raised-*"))) < get_world_size() - 1:
        time.sleep(0.05)


@pytest.mark.parametrize("world_size", [3, 5])
def test_all_ranks_raise_long_before_the_timeout_when_one_dies(tmp_path, world_size):
    outcomes = rank_outcomes(die_in_a_background_save, tmp_path, world_size=world_size)
    assert isinstance(outcomes.pop(2), ChildProcessError) and set(outcomes) == {None}


def start_again_on_the_same_store(directory):
    """As after torchrun's restart, the second group has the name of the first."""
    world = torch.distributed.distributed_c10d._world
    count, new_group = world.group_count, torch.distributed.new_group

    def late_on_one_rank(*args, **options):
        time.sleep(0.3 * (get_rank() == late))
        return new_group(*args, **options)

    torch.distributed.new_group = late_on_one_rank
    for step, late in enumerate([None, 0, 1]):  # noqa: B007
        world.group_count = count
        with Checkpointer(directory, {}, background=True) as checkpointer:
            checkpointer.save(step)


def test_the_background_group_ignores_the_addresses_of_dead_ranks(tmp_path):
    run_ranks(start_again_on_the_same_store, tmp_path)
    assert steps(tmp_path) == [0, 1, 2]


def save_where_empty_folders_are_invisible(directory):
    is_dir = Path.is_dir
    with mounted("mountpoint"), pytest.MonkeyPatch.context() as patch:
        if get_rank() > 0:
            patch.setattr(Path, "is_dir", lambda path: is_dir(path) and bool(os.listdir(path)))
        checkpointer = Checkpointer(directory, {"box": Box(1)}, keep=1)
        for step in (1, 2):
            checkpointer.save(step)
            torch.distributed.barrier()


def test_several_machines_on_mountpoint_for_s3(tmp_path):
    run_ranks(save_where_empty_folders_are_invisible, tmp_path)
    assert names(tmp_path) == ["save-000002-step-2"]
    assert names(saved(tmp_path)[0]) == ["manifest.json", "rank-0.pt", "rank-1.pt"]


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
    contents = f"cos\nmakedirs\n(V{tmp_path / 'ran'}\ntR.".encode()
    (directory / ".metadata").write_bytes(contents)
    manifest = Manifest.read(directory)
    manifest.files[".metadata"] = {"bytes": len(contents), "crc32": zlib.crc32(contents)}
    (directory / "manifest.json").unlink()
    manifest.write(directory)
    with pytest.raises(pickle.UnpicklingError, match=r"\.metadata.*os\.makedirs"):
        Training(tmp_path, 0, with_loader=False).restore()
    assert not (tmp_path / "ran").exists()
