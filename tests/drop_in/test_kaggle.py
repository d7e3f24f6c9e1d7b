import io
import json
import os
import pty
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyutils import kaggle_setup
from support.ranks import run_ranks

CREDENTIALS = {"username": "user", "key": "not-a-real-key"}
ANSWERS = "y\nuser\nnot-a-real-key\n"
CLASSIC = ".kaggle/kaggle.json"
DEFAULT = ".config/kaggle/kaggle.json" if sys.platform == "linux" else CLASSIC


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("KAGGLE_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def answer(monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.StringIO(text))
    kaggle_setup()


def assert_saved(path):
    assert json.loads(path.read_text()) == CREDENTIALS
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def type_at_a_terminal():
    """Answer each prompt on a pseudo-terminal, and return all that it showed."""
    os.setsid()  # Leave the terminal, if any, that the tests were started from.
    keyboard, terminal = pty.openpty()
    sys.stdin, sys.stdout = open(terminal), open(terminal, "w")  # noqa: SIM115
    sys.stderr, shown = sys.stdout, b""
    with ThreadPoolExecutor() as pool:
        done = pool.submit(kaggle_setup)
        for prompt, line in zip((b"[y/n] ", b"name: ", b"key: "), ANSWERS.split(), strict=True):
            while not shown.endswith(prompt):
                shown += os.read(keyboard, 1024)
            os.write(keyboard, f"{line}\n".encode())
        done.result()
    print("end", flush=True)
    while b"end" not in shown[-6:]:
        shown += os.read(keyboard, 1024)
    return shown.decode()


@pytest.mark.parametrize("text", [ANSWERS, "what\n Yes \r\n\nuser\r\n not-a-real-key"])
def test_piped_answers(text, tmp_path, monkeypatch, capsys):
    answer(monkeypatch, text)
    assert_saved(tmp_path / DEFAULT)
    assert CREDENTIALS["key"] not in capsys.readouterr().out
    assert "kaggle" not in sys.modules
    kaggle_setup()
    assert capsys.readouterr().out == ""


def test_a_terminal_does_not_echo_the_key(tmp_path):
    [shown] = run_ranks(type_at_a_terminal, world_size=1, start_group=False)
    assert_saved(tmp_path / DEFAULT)
    assert "name: user" in shown
    assert CREDENTIALS["key"] not in shown


def test_a_notebook_supplies_its_own_hidden_field(tmp_path, monkeypatch):
    monkeypatch.setattr("getpass.getpass", lambda prompt: CREDENTIALS["key"])
    answer(monkeypatch, "y\nuser\n")
    assert_saved(tmp_path / DEFAULT)


def test_declining_writes_nothing(tmp_path, monkeypatch):
    answer(monkeypatch, "n\n")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("text", ["", "y\n", "y\nuser\n"])
def test_end_of_input(text, tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLE_USERNAME", "a name alone is not enough")
    with pytest.raises(RuntimeError, match="KAGGLE_API_TOKEN"):
        answer(monkeypatch, text)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("variables", "file"),
    [
        ({"KAGGLE_API_TOKEN": "x"}, "unrelated"),
        ({"KAGGLE_USERNAME": "x", "KAGGLE_KEY": "x"}, "unrelated"),
        ({}, CLASSIC),
        ({}, DEFAULT),
        ({}, ".kaggle/access_token"),
        ({"KAGGLE_CONFIG_DIR": "custom"}, "custom/kaggle.json"),
    ],
)
def test_existing_credentials(variables, file, tmp_path, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("x")
    answer(monkeypatch, "")
    assert capsys.readouterr().out == ""


@pytest.mark.skipif(sys.platform != "linux", reason="XDG directories are used on Linux only")
def test_the_file_goes_where_the_client_looks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", "xdg")
    answer(monkeypatch, ANSWERS)
    assert_saved(tmp_path / "xdg/kaggle/kaggle.json")
    monkeypatch.setenv("KAGGLE_CONFIG_DIR", "custom")
    answer(monkeypatch, ANSWERS)
    assert_saved(tmp_path / "custom/kaggle.json")
    monkeypatch.delenv("KAGGLE_CONFIG_DIR")
    (tmp_path / ".kaggle").mkdir()
    (tmp_path / CLASSIC).touch(mode=0o644)
    answer(monkeypatch, ANSWERS)
    assert_saved(tmp_path / CLASSIC)
