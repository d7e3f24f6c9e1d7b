"""Paths and files as users really give them."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import pyutils
from pyutils._core.atomic import Replacement
from pyutils._core.serialization import load, write_weights
from tests.faults import names

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("home")]

WRITERS = {
    "save_on_master": lambda path: pyutils.save_on_master(1, path),
    "save_checkpoint": lambda path: pyutils.save_checkpoint(nn.ReLU(), None, None, False, 0, path),
}
READERS = {
    "restart_from_checkpoint": pyutils.restart_from_checkpoint,
    "safe_torch_load": pyutils.safe_torch_load,
    "load_checkpoint": lambda path: pyutils.load_checkpoint(nn.ReLU(), None, path),
}


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_tilde_is_the_home_folder(home, write, kind):
    os.makedirs("~/other")
    write(kind("~/run"))
    assert names(home) == ["run"] and names("~") == ["other"]


def test_a_folder_named_tilde_needs_its_dot(home):
    os.mkdir("~")
    pyutils.save_on_master("here", "./~/last.pth")
    pyutils.save_on_master("home", "~/last.pth")
    assert (pyutils.safe_torch_load("./~/last.pth"), names(home)) == ("here", ["last.pth"])
    assert pyutils.safe_torch_load("~/last.pth") == "home"


@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
def test_a_folder_whose_name_is_not_utf_8(name):
    pytest.importorskip("safetensors")
    path = Path(os.fsdecode(b"caf\xe9"), name)
    write_weights({"w": torch.ones(2)}, path)
    assert load(path, mmap=True)["w"].tolist() == [1, 1]


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run"), "odd+kind://a/b"])
@pytest.mark.parametrize("call", (WRITERS | READERS).values(), ids=WRITERS | READERS)
def test_a_url_is_refused(call, url):
    with pytest.raises(ValueError, match="only local paths"):
        call(url)
    assert names(".") == []


@pytest.mark.parametrize("name", ["12:30/run", "lr:0.1/run", "note:/run", "~no-such-user", "a/~"])
def test_other_odd_names_are_folders(name):
    WRITERS["save_checkpoint"](name)
    assert Path(name).is_dir()


class TestRestarting:
    @pytest.mark.parametrize("path", ["", Path(""), "absent.pth", "absent/last.pth"])
    def test_nothing_there_is_silent(self, path, capsys):
        pyutils.restart_from_checkpoint(path, model=nn.ReLU())
        assert capsys.readouterr().out == ""

    @pytest.mark.parametrize("path", [".", "~"])
    def test_a_folder_is_an_error(self, path):
        with pytest.raises(IsADirectoryError, match="Checkpointer"):
            pyutils.restart_from_checkpoint(path)

    @pytest.mark.parametrize("path", ["link", "link/last.pth"])
    def test_a_dangling_link_is_an_error(self, path):
        os.symlink("scratch", "link")
        with pytest.raises(FileNotFoundError, match=r"link links to .* missing.*scratch"):
            pyutils.restart_from_checkpoint(path)

    def test_a_file_with_none_of_the_keys_is_an_error(self):
        torch.save({"state_dict": {}, "step": 1}, "last.pth")
        with pytest.raises(ValueError, match=r"'model', 'epoch'.* 'state_dict', 'step'"):
            pyutils.restart_from_checkpoint("last.pth", {"epoch": 0}, model=nn.ReLU())


@pytest.mark.parametrize(
    ("contents", "kind"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "not a checkpoint"),
    ],
)
def test_another_kind_of_file_is_refused(contents, kind):
    Path("model.pth").write_bytes(contents)
    with pytest.raises(pyutils.DamagedCheckpointError, match=rf"model\.pth.*{kind}"):
        pyutils.safe_torch_load("model.pth")


def test_the_contents_decide_the_format():
    pytest.importorskip("safetensors.torch").save_file({"w": torch.ones(2)}, "blob")
    torch.save({"w": torch.ones(2)}, "misnamed.safetensors")
    for name in ("blob", "misnamed.safetensors"):
        assert pyutils.safe_torch_load(name)["w"].tolist() == [1, 1]
    os.truncate("blob", os.path.getsize("blob") - 1)
    with pytest.raises(pyutils.DamagedCheckpointError, match="blob"):
        pyutils.safe_torch_load("blob")


def test_a_library_writes_to_a_file_that_nobody_has_locked():
    # On SMB mounts a lock makes writes through any other descriptor fail.
    fcntl = pytest.importorskip("fcntl")

    class Config:
        def to_json_file(self, path):
            with open(path, "w") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.write("{}")
            Replacement("run/config.json").discard()  # Another writer does not take it away.

    model = nn.ReLU()
    model.config = Config()
    pyutils.save_checkpoint(model, None, None, False, 0, "run")
    assert Path("run/config.json").read_text() == "{}"
    assert names("run") == ["checkpoint.pth", "config.json", "tokenizer.pth"]
