"""``save_model``, ``load_model`` and ``auto_load_model``."""

import copy
import errno
import functools
import hashlib
import http.server
import itertools
import pickle
import threading
from argparse import Namespace
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import pyutils
from pyutils import auto_load_model, load_model, safe_torch_load, save_model
from support.ranks import rank_outcomes
from tests.faults import Disk, names
from tests.versions import needs_old_format


class Run:
    def __init__(self, output_dir, average=lambda model: None, **settings):
        self.args = Namespace(output_dir=str(output_dir), resume="", start_epoch=0)
        vars(self.args).update(settings)
        self.model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.scaler, self.ema = pyutils.NativeScalerWithGradNormCount(), average(self.model)

    def save(self, epoch):
        self.model(torch.randn(4, 2)).pow(3).sum().backward()
        self.optimizer.step()
        save_model(self.args, epoch, self.model, self.model, self.optimizer, self.scaler, self.ema)
        return self

    def load(self):
        auto_load_model(self.args, self.model, self.model, self.optimizer, self.scaler, self.ema)
        return self


def assert_equal(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def test_the_file_has_the_keys_that_the_scripts_read(tmp_path):
    run = Run(tmp_path / "new", pyutils.EMA).save(3)
    saved = torch.load(tmp_path / "new" / "checkpoint-3.pth", weights_only=False)
    assert saved.keys() >= {"model", "optimizer", "epoch", "scaler", "args", "model_ema"}
    assert (saved["epoch"], saved["args"]) == (3, run.args)
    Run(tmp_path).model.load_state_dict(saved["model_ema"])


def test_a_file_that_the_scripts_wrote_opens(tmp_path):
    old, path = Run(tmp_path).save(0), tmp_path / "theirs.pth"
    old.optimizer.param_groups[0]["lr"] = np.float64(0.25)
    states = {"model": old.model.state_dict(), "optimizer": old.optimizer.state_dict()}
    torch.save({**states, "epoch": 7, "scaler": {}, "args": old.args}, path)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path)
    new = Run(tmp_path, resume=path)
    load_model(new.args, nn.DataParallel(new.model), new.optimizer, new.scaler)
    assert_equal(new.model.cpu().state_dict(), old.model.state_dict())
    assert (new.args.start_epoch, new.optimizer.param_groups[0]["lr"]) == (8, 0.25)


def test_the_best_checkpoint_serves_only_to_evaluate(tmp_path):
    best, path = Run(tmp_path).save("best"), str(tmp_path / "checkpoint-best.pth")
    run = Run(tmp_path, resume=path)
    with pytest.raises(ValueError, match="epoch is 'best'"):
        run.load()
    assert not torch.equal(run.model[0].weight, best.model[0].weight)
    run.args.eval = True
    assert_equal(run.load().model.state_dict(), best.model.state_dict())
    assert (run.args.start_epoch, run.optimizer.state) == (0, {})


def test_saving_while_the_average_is_applied_keeps_both(tmp_path):
    run = Run(tmp_path, pyutils.EMA).save(0)
    with run.ema:
        save_model(run.args, 1, run.model, run.model, run.optimizer, run.scaler, run.ema)
    saved = safe_torch_load(tmp_path / "checkpoint-1.pth")
    assert_equal(saved["model"], run.model.state_dict())
    assert not torch.equal(saved["model"]["0.weight"], saved["model_ema"]["0.weight"])


def test_an_ema_resumes_with_its_count_or_starts_from_the_weights(tmp_path):
    run = Run(tmp_path, pyutils.EMA).save(0)
    run.ema.update()
    resumed = Run(run.save(1).args.output_dir, pyutils.EMA, auto_resume=True).load()
    assert_equal(resumed.ema.shadow, run.ema.shadow)
    assert resumed.ema.num_updates == 1
    plain = Run(tmp_path).save(2)
    resumed = Run(tmp_path, pyutils.EMA, auto_resume=True).load()
    assert_equal(resumed.ema.model_state_dict(), plain.model.state_dict())


def test_an_averaged_model_keeps_its_count(tmp_path):
    run = Run(tmp_path, AveragedModel)
    for _ in range(2):
        run.ema.update_parameters(run.model)
    run.save(0)
    resumed = Run(tmp_path, AveragedModel, auto_resume=True).load()
    assert_equal(resumed.ema.state_dict(), run.ema.state_dict())


@pytest.mark.parametrize(("keep", "left"), [(2, [4, 6]), (0, [0, 2, 4, 6])])
def test_old_files_go(tmp_path, keep, left):
    run = Run(tmp_path, save_ckpt_num=keep, save_ckpt_freq=2)
    for epoch in (0, 2, "best", np.int64(4), 6):
        run.save(epoch)
    assert names(tmp_path) == [f"checkpoint-{epoch}.pth" for epoch in (*left, "best")]


def test_a_file_that_will_not_load_warns_and_replaces_no_other(tmp_path):
    run = Run(tmp_path, save_ckpt_num=1, save_ckpt_freq=1).save(0)
    run.args.ratio = Fraction(1, 3)
    with pytest.warns(UserWarning, match="Fraction"):
        run.save(1)
    assert names(tmp_path) == ["checkpoint-0.pth", "checkpoint-1.pth"]
    with pytest.raises(pickle.UnpicklingError, match="Fraction"):
        Run(tmp_path, auto_resume=True).load()


def test_no_read_error_makes_a_refused_file_pass_for_damaged(tmp_path):
    run = Run(tmp_path).save(0)
    run.args.ratio = Fraction(1, 3)
    with pytest.warns(UserWarning, match="Fraction"):
        run.save(1)
    for call in itertools.count():
        disk = Disk(tmp_path, fail_at=call, error=errno.EIO, reads=True)
        with disk.watching(), pytest.raises((OSError, pickle.UnpicklingError)) as raised:
            Run(tmp_path, auto_resume=True).load()
        assert isinstance(raised.value, OSError) == disk.failed
        if not disk.failed:
            break


@pytest.mark.parametrize("damage", [lambda data: data[:-99], lambda _: b"", lambda _: b"\0" * 999])
def test_auto_resume_takes_the_highest_whole_epoch(tmp_path, damage):
    folder = tmp_path / "lr[0.1]"
    assert Run(folder, auto_resume=True).load().args.start_epoch == 0
    Run(folder).save(9).save(10).save(11).save("best")
    newest = folder / "checkpoint-11.pth"
    newest.write_bytes(damage(newest.read_bytes()))
    assert Run(folder).load().args.start_epoch == 0
    with pytest.warns(UserWarning, match=r"damaged.*checkpoint-11"):
        args = Run(folder, auto_resume=True).load().args
    assert (args.start_epoch, args.resume) == (11, str(folder / "checkpoint-10.pth"))


def test_auto_resume_starts_afresh_only_if_nothing_was_saved(tmp_path):
    Run(tmp_path).save(0)
    (tmp_path / "checkpoint-0.pth").write_bytes(b"")
    with pytest.raises(pyutils.DamagedCheckpointError, match=r"No checkpoint in .* is whole"):
        Run(tmp_path, auto_resume=True).load()
    (tmp_path / "link").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError, match="unmounted"):
        Run(tmp_path / "link" / "run", auto_resume=True).load()


@needs_old_format
def test_a_refused_file_in_the_old_format_is_not_called_damaged(tmp_path):
    saved = {"model": Run(tmp_path).save(0).model.state_dict(), "ratio": Fraction(1, 3)}
    torch.save(saved, tmp_path / "checkpoint-1.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(pickle.UnpicklingError, match="Fraction") as caught:
        Run(tmp_path, auto_resume=True).load()
    assert "damaged" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("unfit", ["optimizer", "ema"])
def test_a_resume_that_fails_changes_nothing(tmp_path, unfit):
    Run(tmp_path, AveragedModel).save(0)
    run = Run(tmp_path, AveragedModel, auto_resume=True)
    other = nn.Sequential(nn.Linear(2, 3))
    setattr(
        run, unfit, AveragedModel(other) if unfit == "ema" else torch.optim.Adam(other.parameters())
    )
    before = copy.deepcopy([run.model.state_dict(), run.ema.state_dict()])
    with pytest.raises((ValueError, RuntimeError), match=r"pass None|Unexpected key|1\.weight"):
        run.load()
    torch.testing.assert_close([run.model.state_dict(), run.ema.state_dict()], before)
    assert (run.args.start_epoch, run.optimizer.state) == (0, {})


def resume_from_own_folder(root):
    Run(root / str(pyutils.get_rank()), auto_resume=True).load()


def test_ranks_that_see_different_files_raise(tmp_path):
    Run(tmp_path / "0").save(4)
    for error in rank_outcomes(resume_from_own_folder, tmp_path):
        assert "different files, ['checkpoint-4.pth', None]" in str(error)


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Run("~/run").save(1)
    assert names(tmp_path / "run") == ["checkpoint-1.pth"]
    assert Run("~/run", auto_resume=True).load().args.start_epoch == 2
    assert Run("", resume="~/run/checkpoint-1.pth").load().args.start_epoch == 2
    with pytest.raises(ValueError, match="only local paths"):
        Run("s3://bucket/run").save(0)
    with pytest.raises(FileNotFoundError):
        Run("", resume="~/absent.pth").load()
    torch.save({"teacher": {}}, tmp_path / "other.pth")
    with pytest.raises(ValueError, match="no 'model' entry, only 'teacher'"):
        Run("", resume="~/other.pth").load()


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder, and its address on a server of the test's own."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield tmp_path / "site", f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_urls_with_one_file_name_are_cached_apart(served, tmp_path):
    site, address = served
    runs = {name: Run(site / name).save(10) for name in "ab"}
    Run(tmp_path / "cache/hub/checkpoints").save(10)  # As torch.hub would have named a third.
    for name in "abab":
        loaded = Run("", resume=f"{address}/{name}/checkpoint-10.pth").load()
        assert_equal(loaded.model.state_dict(), runs[name].model.state_dict())
        (site / name / "checkpoint-10.pth").unlink(missing_ok=True)


def test_a_signed_url_is_neither_printed_nor_saved(served, tmp_path, capsys):
    site, address = served
    Run(site).save(0).save("best")
    Run(tmp_path / "next", resume=f"{address}/checkpoint-0.pth?sig=SECRET").load().save(1)
    assert b"SECRET" not in (tmp_path / "next/checkpoint-1.pth").read_bytes()
    assert f"{address}/checkpoint-0.pth at" in capsys.readouterr().out
    for url in (f"{address}/checkpoint-best.pth", f"{address}/a b.pth", "s3://bucket/a.pth"):
        with pytest.raises(ValueError) as caught:
            Run("", resume=f"{url}?sig=SECRET").load()
        assert "SECRET" not in str(caught.value)


def test_a_bad_download_is_not_kept(served):
    site, address = served
    Run(site).save(0)
    data = (site / "checkpoint-0.pth").read_bytes()
    digest = hashlib.sha256(data).hexdigest()[:32]
    for name, message in ("model.pth", "cut short"), (f"model-{digest}.pth", "invalid hash"):
        (site / name).write_bytes(data[:-99])
        with pytest.raises(RuntimeError, match=message):
            Run("", resume=f"{address}/{name}").load()
        (site / name).write_bytes(data)
        assert Run("", resume=f"{address}/{name}").load().args.start_epoch == 1


class Engine:
    """The two methods of DeepSpeed's engine that the scripts use."""

    def __init__(self, module):
        self.module = module

    def save_checkpoint(self, save_dir, tag, client_state):
        torch.save((self.module.state_dict(), client_state), f"{save_dir}/{tag}")

    def load_checkpoint(self, load_dir, tag):
        weights, client_state = torch.load(f"{load_dir}/{tag}")
        self.module.load_state_dict(weights)
        return f"{load_dir}/{tag}", client_state


def test_with_no_scaler_an_engine_saves_and_loads_itself(tmp_path):
    old, new = (Run(tmp_path, pyutils.EMA, auto_resume=True) for _ in range(2))
    save_model(old.args, 4, Engine(old.model), old.model, old.optimizer, None, old.ema)
    assert names(tmp_path) == ["checkpoint-4"]
    auto_load_model(new.args, Engine(new.model), new.model, new.optimizer, None, new.ema)
    assert new.args.start_epoch == 5
    assert_equal(new.model.state_dict(), old.model.state_dict())
    assert_equal(new.ema.shadow, old.ema.shadow)
