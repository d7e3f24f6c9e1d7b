"""Paths and files as users really give them."""

from pathlib import Path

import pytest

import pyutils
from tests.checkpoint.states import Run
from tests.faults import names

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("home")]


@pytest.mark.parametrize("kind", [str, Path])
def test_a_tilde_is_the_home_folder(home, kind):
    Run(kind("~/run")).save(1)
    assert names(home) == ["run"] and names(".") == []


def test_reading_from_the_home_folder():
    Run("~/run").save(3)
    pyutils.export_weights("~/run", "~/weights.pt")
    assert pyutils.safe_torch_load("~/weights.pt")["weight"].eq(3).all() and names(".") == []


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run"), "odd+kind://a/b"])
@pytest.mark.parametrize("call", [Run, pyutils.export_weights])
def test_a_url_is_refused(call, url):
    with pytest.raises(ValueError, match="only local paths"):
        call(url)
    assert names(".") == []


@pytest.mark.parametrize("name", ["12:30/run", "lr:0.1/run", "note:/run", "~no-such-user", "a/~"])
def test_other_odd_names_are_folders(name):
    Run(name).save(1)
    assert Path(name).is_dir()
