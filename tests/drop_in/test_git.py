import os
import runpy
import shutil
import subprocess

import pytest

from pyutils import get_sha

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

UNKNOWN = "sha: N/A, status: N/A, branch: N/A"
SCRIPT = "import pyutils\nresult = pyutils.get_sha()\n"


@pytest.fixture(autouse=True)
def isolated_git(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)


def git(directory, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *args], cwd=directory, text=True).strip()


def make_repository(directory, branch):
    directory.mkdir()
    (directory / "train.py").write_text(SCRIPT)
    git(directory, "init", "-q", "-b", branch)
    git(directory, "add", ".")
    git(directory, "commit", "-qm", branch)
    return git(directory, "rev-parse", "HEAD")


def sha_from(directory):
    return runpy.run_path(str(directory / "train.py"))["result"]


def test_the_scripts_repository_comes_before_the_working_directory(tmp_path, monkeypatch):
    script = make_repository(tmp_path / "script", "feature/x")
    working = make_repository(tmp_path / "working", "main")
    monkeypatch.chdir(tmp_path / "working")
    assert sha_from(tmp_path / "script") == f"sha: {script}, status: clean, branch: feature/x"
    expected = f"sha: {working}, status: clean, branch: main"
    assert sha_from(tmp_path) == expected
    assert eval("get_sha()", {"get_sha": get_sha}) == expected  # As in a notebook: no file.


def test_only_changes_to_tracked_files_count(tmp_path):
    directory = tmp_path / "repository"
    sha = make_repository(directory, "main")
    (directory / "untracked.log").touch()
    os.utime(directory / "train.py", (0, 0))
    assert sha_from(directory) == f"sha: {sha}, status: clean, branch: main"
    git(directory, "checkout", "-q", "--detach")
    (directory / "train.py").write_text(SCRIPT + "# edited\n")
    assert sha_from(directory) == f"sha: {sha}, status: has uncommitted changes, branch: HEAD"


def test_before_the_first_commit(tmp_path):
    git(tmp_path, "init", "-q", "-b", "main")
    assert sha_from(tmp_path) == "sha: N/A, status: clean, branch: main"


def test_outside_a_repository(tmp_path, capfd):
    assert sha_from(tmp_path) == UNKNOWN
    assert capfd.readouterr() == ("", "")


def test_without_git(tmp_path, monkeypatch):
    make_repository(tmp_path / "repository", "main")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sha_from(tmp_path / "repository") == UNKNOWN
