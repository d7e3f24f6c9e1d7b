import argparse
import errno
import fractions
import io
import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pyutils import load_checkpoint, restart_from_checkpoint, save_checkpoint, save_on_master
from tests.faults import file_size_limit, flip_bit, kill_when_ready, names
from tests.ranks import run_ranks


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
    def test_an_optimizer_that_does_not_fit_warns_and_still_works(self, path, saved):
        sgd, adam = trained(torch.optim.SGD, momentum=0.9)[1], trained()[1]
        other, optim = {
            "fewer parameters": (torch.optim.Adam(nn.Linear(1, 1).parameters()), adam),
            "SGD": (sgd, adam),
            "Adam": (adam, sgd),
        }[saved]
        before = optim.state_dict()
        torch.save({"optim": other.state_dict()}, path)
        with pytest.warns(UserWarning, match="optimizer state was not loaded"):
            restart_from_checkpoint(path, optim=optim)
        assert optim.state_dict()["param_groups"] == before["param_groups"]
        torch.testing.assert_close(optim.state_dict()["state"], before["state"])
        optim.step()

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
        with pytest.warns(UserWarning, match="optimizer state was not loaded"):
            restart_from_checkpoint(path, **{k: Forwarding(v) for k, v in objects.items()})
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

    def test_a_missing_or_unfitting_optimizer_only_warns(self, tmp_path, path):
        model, optim = trained()
        torch.save({"model": model.state_dict(), "optim": optim.state_dict(), "epoch": 4}, path)
        for other in (None, torch.optim.Adam(model[0].parameters())):
            with pytest.warns(UserWarning, match="optimizer state was not loaded"):
                assert load_checkpoint(make_model(), other, tmp_path) == (4, -1)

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
