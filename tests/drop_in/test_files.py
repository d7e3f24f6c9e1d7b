import argparse
import copy
import errno
import fractions
import io
import itertools
import json
import random
import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import pyutils
from pyutils import (
    load_checkpoint,
    restart_from_checkpoint,
    safe_torch_load,
    save_checkpoint,
    save_on_master,
)
from support.ranks import run_ranks
from tests.faults import Disk, Killed, file_size_limit, flip_bit, kill_when_ready, mounted, names

pytestmark = pytest.mark.filterwarnings("error::pyutils.PyutilsWarning")


def make_model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def trained(optimizer=torch.optim.Adam, **options):
    model = make_model()
    optim = optimizer(model.parameters(), lr=0.1, **options)
    model(torch.randn(5, 3)).square().sum().backward()
    optim.step()
    return model, optim


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def compiled_layer(model):
    return nn.Sequential(torch.compile(model[0]), *model[1:])


WRAPPERS = {
    "plain": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": torch.compile,
    "both": lambda model: torch.compile(nn.DataParallel(model)),
    "layer": compiled_layer,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pth"


class TestSaveOnMaster:
    def test_takes_torch_saves_arguments(self, path):
        save_on_master(1, str(path))
        assert torch.load(path) == 1
        save_on_master(obj=2, f=path, _use_new_zipfile_serialization=False)
        assert torch.load(path, weights_only=False) == 2
        assert not path.read_bytes().startswith(b"PK")
        buffer = io.BytesIO()
        save_on_master(3, buffer)
        assert torch.load(io.BytesIO(buffer.getvalue())) == 3
        with pytest.raises(TypeError, match="f must be a path or a binary file, got None"):
            save_on_master(4, None)

    def test_an_unpicklable_value_keeps_the_old_file(self, path):
        save_on_master(1, path)
        with pytest.raises(TypeError, match="pickle"):
            save_on_master([torch.ones(3), threading.Lock()], path)
        assert torch.load(path) == 1 and names(path.parent) == [path.name]

    @pytest.mark.parametrize("limit", [10, 100_000, 400_500])
    def test_a_full_disk_is_an_os_error_with_errno_and_path(self, path, limit):
        save_on_master(1, path)
        with file_size_limit(limit), pytest.raises(OSError) as caught:
            save_on_master(torch.ones(100_000), path)
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
        assert torch.load(path) == 1 and names(path.parent) == [path.name]

    def test_ctrl_c_stays_a_keyboard_interrupt(self):
        class Interrupted(io.BytesIO):
            def write(self, data):
                if len(data) > 1000:
                    raise KeyboardInterrupt
                return super().write(data)

        with pytest.raises(KeyboardInterrupt):
            save_on_master(torch.ones(1000), Interrupted())

    def test_an_error_that_the_caller_is_handling_is_not_mistaken_for_the_cause(self, path):
        values = torch.ones(4)
        try:
            raise OSError(errno.EIO, "unrelated")
        except OSError:
            with pytest.raises(RuntimeError, match="different types"):
                save_on_master([values, values.view(torch.int32)], path)

    def test_a_kill_leaves_a_whole_file(self, path):
        delays = random.Random(0)
        for _ in range(4):
            kill_when_ready(save_forever, path, delay=delays.uniform(0, 0.05))
            assert len(torch.load(path).unique()) == 1
            assert len(names(path.parent)) <= 2

    def test_only_rank_zero_writes_and_nobody_waits(self, tmp_path):
        run_ranks(save_unevenly, tmp_path)
        assert names(tmp_path) == ["0-0.pth"]


def save_forever(ready, path):
    values = torch.zeros(1_000_000)
    save_on_master(values, path)
    ready()
    while True:
        save_on_master(values.add_(1), path)


def save_unevenly(directory):
    rank = torch.distributed.get_rank()
    for index in range(1 + rank):
        save_on_master(rank, directory / f"{rank}-{index}.pth")


class TestRestartFromCheckpoint:
    def test_is_silent_with_no_file(self, path, capsys):
        variables = {"epoch": 0}
        assert restart_from_checkpoint(path, variables, model=make_model()) is None
        assert variables == {"epoch": 0} and capsys.readouterr().out == ""

    def test_loads_objects_and_known_variables(self, path, capsys):
        model, optim = trained()
        schedule = torch.optim.lr_scheduler.StepLR(optim, 7)
        saved = {"model": model, "optim": optim, "schedule": schedule}
        extras = {"epoch": 3, "best": np.float64(0.5), "args": argparse.Namespace(), "amp": None}
        torch.save({key: item.state_dict() for key, item in saved.items()} | extras, path)

        new_model, new_optim = trained()
        new_schedule = torch.optim.lr_scheduler.StepLR(new_optim, 1)
        variables = {"epoch": 0, "best": 0, "other": 9}
        objects = {"model": new_model, "optim": new_optim, "schedule": new_schedule}
        skipped = {"amp": torch.amp.GradScaler("cpu"), "absent": make_model(), "args": None}
        restart_from_checkpoint(str(path), variables, **objects, **skipped)

        assert_same_weights(new_model, model)
        torch.testing.assert_close(new_optim.state_dict()["state"], optim.state_dict()["state"])
        assert new_schedule.step_size == 7
        assert variables == {"epoch": 3, "best": 0.5, "other": 9}
        lines = capsys.readouterr().out
        assert all(f"{key}: loaded" in lines for key in objects)
        assert all(f"{key}: skipped" in lines for key in skipped)

    @pytest.mark.parametrize("saved_as", WRAPPERS)
    @pytest.mark.parametrize("loaded_as", WRAPPERS)
    def test_matches_wrapper_prefixes_either_way(self, path, saved_as, loaded_as):
        (model, _), fresh = trained(), make_model()
        torch.save({"model": WRAPPERS[saved_as](model).state_dict()}, path)
        restart_from_checkpoint(path, model=WRAPPERS[loaded_as](fresh))
        assert_same_weights(fresh, model)

    def test_layers_still_see_the_version_of_their_state(self, path):
        class Versioned(nn.Linear):
            _version = 7

            def _load_from_state_dict(self, state, prefix, metadata, *args):
                self.saved_version = metadata.get("version")
                super()._load_from_state_dict(state, prefix, metadata, *args)

        torch.save({"model": nn.DataParallel(Versioned(1, 1)).state_dict()}, path)
        fresh = Versioned(1, 1)
        restart_from_checkpoint(path, model=fresh)
        assert fresh.saved_version == 7

    def test_some_matching_weights_are_enough_but_none_is_an_error(self, path, capsys):
        model = make_model()
        torch.save({"model": {"0.bias": torch.ones(4), "extra": torch.ones(1)}}, path)
        restart_from_checkpoint(path, model=model)
        assert model[0].bias.tolist() == [1] * 4 and "extra" in capsys.readouterr().out
        torch.save({"model": nn.ModuleDict({"net": model}).state_dict()}, path)
        with pytest.raises(
            RuntimeError, match=r"None of the weights.*checkpoint.pth.*net.0.weight"
        ):
            restart_from_checkpoint(path, model=model)

    @pytest.mark.parametrize("saved", ["fewer parameters", "SGD", "Adam"])
    def test_an_optimizer_that_does_not_fit_raises_and_still_works(self, path, saved):
        sgd, adam = trained(torch.optim.SGD, momentum=0.9)[1], trained()[1]
        other, optim = {
            "fewer parameters": (torch.optim.Adam(nn.Linear(1, 1).parameters()), adam),
            "SGD": (sgd, adam),
            "Adam": (adam, sgd),
        }[saved]
        before = optim.state_dict()
        torch.save({"optim": other.state_dict()}, path)
        with pytest.raises(ValueError, match="pass None"):
            restart_from_checkpoint(path, optim=optim)
        assert optim.state_dict()["param_groups"] == before["param_groups"]
        torch.testing.assert_close(optim.state_dict()["state"], before["state"])
        optim.step()

    @pytest.mark.parametrize("saved", [{"state_dict": {}}, {"model": {}}, {"model": None}])
    def test_no_progress_is_resumed_without_the_model(self, path, saved):
        loss, progress = nn.BatchNorm1d(1, affine=False), {"epoch": 0}
        torch.save(saved | {"epoch": 90, "loss": loss.state_dict()}, path)
        with pytest.raises(ValueError, match=r"nothing under 'model'.*'epoch'"):
            restart_from_checkpoint(path, progress, model=make_model(), loss=loss)
        assert progress == {"epoch": 0}

    def test_no_progress_is_resumed_with_a_renamed_layer(self, path):
        (old, _), model, progress = trained(), make_model(), {"epoch": 0}
        before = copy.deepcopy(model)
        weights = {k.replace("2.", "head."): v for k, v in old.state_dict().items()}
        torch.save({"model": weights, "epoch": 90}, path)
        with pytest.raises(RuntimeError, match=r"lacks '2\.weight'.*'head\.weight'"):
            restart_from_checkpoint(path, progress, model=model)
        assert progress == {"epoch": 0}
        assert_same_weights(model, before)
        restart_from_checkpoint(path, model=model)
        assert_same_weights(model[0], old[0])

    def test_a_grown_parameter_needs_its_moments_resized(self, path):
        small, large = (nn.Embedding(rows, 2) for rows in (8, 50_000))
        old, new = (torch.optim.AdamW(m.parameters(), fused=True) for m in (small, large))
        for model in (small, large):
            model.weight.sum().backward()
        old.step()
        torch.save({"optim": old.state_dict()}, path)
        restart_from_checkpoint(path, optim=new)
        with pytest.raises(RuntimeError, match="interpolate_optimizer"):
            new.step()
        pyutils.interpolate_optimizer(new)
        new.step()
        assert new.state[large.weight]["step"] == 2

    def test_wrappers_that_pass_calls_on(self, path):
        class Forwarding:
            def __init__(self, inner):
                self.inner = inner

            def __getattr__(self, name):
                return getattr(self.inner, name)

            def load_state_dict(self, *args, **kwargs):
                return self.inner.load_state_dict(*args, **kwargs)

        model, optim = trained()
        schedule = torch.optim.lr_scheduler.StepLR(optim, 1)
        saved = {"model": {"0.bias": torch.ones(4)}, "schedule": {"step_size": 7}}
        torch.save(saved | {"optim": {"state": {}, "param_groups": []}}, path)
        objects = {"model": model, "schedule": schedule, "optim": optim}
        objects = {key: Forwarding(value) for key, value in objects.items()}
        with pytest.raises(ValueError, match="pass None"):
            restart_from_checkpoint(path, **objects)
        assert model[0].bias.tolist() != [1] * 4 and schedule.step_size == 1
        restart_from_checkpoint(path, **objects | {"optim": None})
        assert model[0].bias.tolist() == [1] * 4 and schedule.step_size == 7

    def test_a_type_error_inside_an_object_is_not_swallowed(self, path):
        class Picky:
            def load_state_dict(self, state, strict=True):
                if not strict:
                    raise TypeError("mine")

        torch.save({"picky": {}}, path)
        with pytest.raises(TypeError, match="mine"):
            restart_from_checkpoint(path, picky=Picky())

    def test_bad_input(self, path):
        torch.save({"epoch": 1}, path)
        with pytest.raises(TypeError, match=r"epoch must have.*run_variables"):
            restart_from_checkpoint(path, epoch=0)
        with pytest.raises(TypeError, match=r"ckp_path.*None"):
            restart_from_checkpoint(None)
        torch.save([1], path)
        with pytest.raises(ValueError, match=r"checkpoint\.pth must hold a dict"):
            restart_from_checkpoint(path)


class Config:
    def __init__(self, fail=False):
        self.fail = fail

    def to_json_file(self, path):
        Path(path).write_text("{" if self.fail else json.dumps({"width": 4}))
        if self.fail:
            raise ValueError("half written")


class TestSaveAndLoadCheckpoint:
    @pytest.mark.parametrize("wrapper", ["plain", "parallel", "both"])
    def test_writes_the_usual_files(self, tmp_path, wrapper):
        model, optim = trained()
        model.config = Config()
        args = argparse.Namespace(lr=0.1, out=Path("a"), writer=threading.Lock())
        out = tmp_path / "new" / "run"
        tokenizer = fractions.Fraction(1, 3)
        save_checkpoint(WRAPPERS[wrapper](model), optim, tokenizer, True, 2, out, args=args)

        assert names(out) == [
            "checkpoint.pth",
            "checkpoint_best.pth",
            "config.json",
            "tokenizer.pth",
        ]
        saved = torch.load(out / "checkpoint.pth", weights_only=False)
        assert list(saved.pop("model")) == list(model.state_dict())
        assert saved.pop("optim")["param_groups"][0]["lr"] == 0.1
        settings = {"lr": 0.1, "out": Path("a")}
        assert saved == {"epoch": 2, "amp": None, "global_step": -1, "args": settings}
        assert hasattr(args, "writer")
        assert (out / "checkpoint_best.pth").read_bytes() == (out / "checkpoint.pth").read_bytes()
        assert json.loads((out / "config.json").read_text()) == {"width": 4}
        assert torch.load(out / "tokenizer.pth", weights_only=False) == tokenizer

    @pytest.mark.parametrize("wrapper", WRAPPERS)
    def test_round_trip_of_the_latest_and_the_best(self, tmp_path, wrapper):
        (best, optim), (latest, _), (fresh, fresh_optim) = trained(), trained(), trained()
        amp, fresh_amp = torch.amp.GradScaler("cpu", init_scale=8), torch.amp.GradScaler("cpu")
        save_checkpoint(best, optim, None, True, 1, tmp_path, amp, 10, args={"writer": print})
        save_checkpoint(latest, optim, None, False, 2, str(tmp_path), global_step=20)
        wrapped = WRAPPERS[wrapper](fresh)

        assert load_checkpoint(wrapped, fresh_optim, tmp_path, fresh_amp) == (2, 20)
        assert_same_weights(fresh, latest)
        assert fresh_amp.get_scale() == 65536
        assert load_checkpoint(wrapped, fresh_optim, tmp_path, fresh_amp, load_best=True) == (1, 10)
        assert_same_weights(fresh, best)
        assert fresh_amp.get_scale() == 8
        torch.testing.assert_close(fresh_optim.state_dict()["state"], optim.state_dict()["state"])

    def test_a_layer_named_module_is_not_a_wrapper(self, tmp_path, path):
        model = nn.ModuleDict({"module": nn.Linear(1, 1), "head": nn.Linear(1, 1)})
        save_checkpoint(model, None, None, False, 0, tmp_path)
        assert list(torch.load(path)["model"]) == list(model.state_dict())

    @pytest.mark.parametrize("has_state", [False, True])
    def test_an_optimizer_is_loaded_or_left_out_on_purpose(self, tmp_path, path, has_state):
        (model, optim), fresh = trained(), make_model()
        state, before = optim.state_dict() if has_state else None, copy.deepcopy(fresh)
        torch.save({"model": model.state_dict(), "optim": state, "epoch": 4}, path)
        with pytest.raises(ValueError, match="pass None"):
            load_checkpoint(fresh, torch.optim.Adam(fresh[0].parameters()), tmp_path)
        assert_same_weights(fresh, before)
        assert load_checkpoint(fresh, None, tmp_path) == (4, -1)

    def test_strict(self, tmp_path):
        model, optim = trained()
        save_checkpoint(model, optim, None, False, 0, tmp_path)
        larger = make_model().append(nn.Linear(2, 2))
        with pytest.raises(RuntimeError, match=r"3\.weight"):
            load_checkpoint(larger, optim, tmp_path)
        load_checkpoint(larger, optim, tmp_path, strict=False)
        assert_same_weights(larger[:3], model)

    def test_a_failing_config_keeps_the_old_one(self, tmp_path):
        model, optim = trained()
        model.config = Config()
        save_checkpoint(model, optim, None, False, 0, tmp_path)
        model.config = Config(fail=True)
        with pytest.raises(ValueError, match="half written"):
            save_checkpoint(model, optim, None, False, 1, tmp_path)
        assert json.loads((tmp_path / "config.json").read_text()) == {"width": 4}

    @pytest.mark.parametrize(
        ("value", "reason"),
        [(fractions.Fraction(), r"fractions\.Fraction"), (2**3000, "operand")],
        ids=["class", "huge int"],
    )
    def test_saving_what_cannot_be_loaded_warns_at_once(self, tmp_path, value, reason):
        with pytest.warns(UserWarning, match=reason) as caught:
            save_checkpoint(*trained(), None, False, 0, tmp_path, args={"a": value})
        assert caught[0].filename == __file__

    def test_damage_and_bad_input(self, tmp_path, path):
        model, optim = trained()
        with pytest.raises(FileNotFoundError, match=r"checkpoint\.pth"):
            load_checkpoint(model, optim, tmp_path)
        with pytest.raises(TypeError, match=r"args must be.*got 3"):
            save_checkpoint(model, optim, None, False, 0, tmp_path, args=3)
        save_checkpoint(model, optim, None, False, 0, tmp_path)
        flip_bit(path, 200)
        with pytest.raises(RuntimeError, match=r"checkpoint\.pth.*damaged"):
            load_checkpoint(model, optim, tmp_path)
        torch.save(model.state_dict(), path)
        with pytest.raises(ValueError, match="no 'model' entry"):
            load_checkpoint(model, optim, tmp_path)


class Settings:
    def __init__(self, **settings):
        vars(self).update(settings)


@pytest.mark.parametrize("kind", [argparse.Namespace, Settings])
def test_no_saver_writes_a_credential(tmp_path, kind):
    secrets = {"hf_token": "SECRET", "wandb_api_key": "SECRET", "data": "https://a/b?sig=SECRET"}
    args, model = kind(output_dir=str(tmp_path), pad_token="<pad>", **secrets), make_model()
    save_checkpoint(model, None, None, False, 0, tmp_path, args=args)
    with pytest.warns(UserWarning, match="Settings") if kind is Settings else nullcontext():
        pyutils.save_model(args, 0, model, model, None, None)
    save_on_master({"config": vars(args), "vocabulary": {"token": "kept"}}, tmp_path / "own.pth")
    for name in ("checkpoint.pth", "checkpoint-0.pth", "own.pth"):
        contents = (tmp_path / name).read_bytes()
        assert b"SECRET" not in contents and b"<pad>" in contents
    assert b"kept" in contents and args.hf_token == "SECRET"


def save_and_load_shards(directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, rank = init_device_mesh("cpu", (2,)), pyutils.get_rank()
    model, fresh = (fully_shard(nn.Linear(2, 4), mesh=mesh) for _ in range(2))
    for save in (
        lambda: save_on_master({"model": model.state_dict()}, directory / "last.pth"),
        lambda: save_on_master(model, directory / "last.pth"),
        lambda: save_checkpoint(model, None, None, True, 1, directory),
    ):
        with pytest.raises(ValueError, match="Checkpointer"):
            save()
    assert names(directory) == []
    torch.distributed.barrier()
    torch.save({"model": model.state_dict(), "epoch": 1}, directory / str(rank))
    torch.distributed.barrier()
    for load in (
        lambda: load_checkpoint(fresh, None, directory, fn=str(1 - rank)),
        lambda: restart_from_checkpoint(directory / str(1 - rank), model=fresh),
        lambda: safe_torch_load(directory / str(1 - rank)),
    ):
        with pytest.raises(ValueError, match=f"holds rank {1 - rank}'s shards"):
            load()
    assert load_checkpoint(fresh, None, directory, fn=str(rank)) == (1, -1)
    assert torch.equal(fresh.weight.full_tensor(), model.weight.full_tensor())


@pytest.mark.slow
def test_shards_are_refused_and_those_saved_rank_by_rank_still_load(tmp_path):
    run_ranks(save_and_load_shards, tmp_path)


@pytest.mark.parametrize("kill", [False, True])
def test_overwriting_where_nothing_can_be_renamed_loses_no_checkpoint(path, kill):
    def save(value, fail_at=None):
        disk = Disk(path.parent, fail_at, kill, reads=True)
        with mounted("mountpoint"), disk.watching(), suppress(OSError, Killed):
            save_on_master(value, path)
        return disk.failed

    was_cut = False
    for first in itertools.count():
        for second in (3, 6, 9, first):  # Also when the next writer fails too.
            assert not save("old") and names(path.parent) == [path.name]
            failed = save("new", first)
            was_cut |= not path.stat().st_size
            assert (found := safe_torch_load(path)) in ("old", "new")
            save("newer", second)
            assert safe_torch_load(path) in (found, "newer")
        if not failed:
            break
    assert was_cut
