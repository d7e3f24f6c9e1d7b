"""``python -m pyutils run``, beside ``python``."""

import re
import signal
from pathlib import Path

import pytest

from pyutils.patching import run
from support.processes import output_of, run_python
from tests.patching.compare import accelerated

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "scripts"
RUN = ("-m", "pyutils", "run")

SHOWS_ITS_WORLD = """\
import atexit, pickle, sys
class Point: pass
def show():
    main = sys.modules["__main__"]
    print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
    print(vars(main) is globals(), type(__builtins__), type(__loader__), pickle.dumps(Point()))
    print(sorted(globals().keys() - {"__annotations__"}), ascii("é"))
atexit.register(show)
sys.exit(3)
"""


@pytest.mark.parametrize(
    "target", [["my project/train.py"], ["link.py"], ["my project"], ["-m", "my project"]], ids=str
)
def test_a_script_sees_what_it_sees_under_python(tmp_path, target):
    (folder := tmp_path / "my project").mkdir()
    (folder / "train.py").write_text(SHOWS_ITS_WORLD, "utf-8-sig", newline="\r\n")
    (folder / "__main__.py").write_text(f"# coding: cp1252\n{SHOWS_ITS_WORLD}", "cp1252")
    (tmp_path / "link.py").symlink_to(folder / "train.py")
    arguments = [*target, "--help", "--", "-m", "a b"]
    plain, patched = (run_python(*how, *arguments, cwd=tmp_path) for how in ((), RUN))
    assert plain.returncode == patched.returncode == 3
    assert plain.stdout == patched.stdout != ""
    assert patched.stderr.startswith("pyutils report")


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("def f():\n    raise ValueError('mine')\nf()", 1),
        ("def f(:", 1),
        ("import os, time\nos.kill(os.getpid(), 2)\ntime.sleep(60)", -signal.SIGINT),
        ("import os, time\nos.kill(os.getpid(), 15)\ntime.sleep(60)", -signal.SIGTERM),
    ],
    ids=["error", "syntax", "interrupt", "terminate"],
)
def test_a_script_ends_as_under_python(tmp_path, source, code):
    restore = "import signal; signal.signal(2, signal.default_int_handler)\n"
    (script := tmp_path / "script.py").write_text(restore + source)
    plain, patched = run_python(script), run_python(*RUN, script)
    assert plain.returncode == patched.returncode == code
    if code == 1:
        assert patched.stderr.partition("pyutils report")[0] == plain.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "usage"), (["-m"], "usage"), (["-u", "a.py"], "usage"), (["absent.py"], "'absent.py'")],
)
def test_a_wrong_command_line(arguments, message, capsys):
    assert run(arguments) == 2
    assert message in capsys.readouterr().err


def test_importing_patches_nothing_and_patching_imports_nothing():
    script = """if True:
        import sys, torch
        before = torch._C._dispatch_dump("aten::cross_entropy_loss"), list(sys.meta_path)
        import pyutils
        assert before == (torch._C._dispatch_dump("aten::cross_entropy_loss"), sys.meta_path)
        pyutils.patch()
        print(sys.modules.keys() & {"timm", "transformers", "diffusers", "torch_ema"})
    """
    assert output_of("-c", script) == "set()\n"


def test_workers_are_patched_and_counted(known_torch):
    result = run_python(*RUN, SCRIPTS / "workers.py")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("pyutils report") == 1
    # One call in the parent, and two in a worker of each of three kinds.
    assert "torch pad_sequence: 7 of 7 calls accelerated" in result.stderr
    assert "torch cross_entropy: 1 of 1 calls accelerated" in result.stderr


def test_ddp_and_fsdp2_under_torchrun(known_torch):
    pytest.importorskip("torch_ema")
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    results = [run_python(*torchrun, *how, SCRIPTS / "parallel.py") for how in ((), RUN)]
    report = results[1].stderr
    plain, patched = ([*map(float, re.findall(r"loss (\S+)", each.stdout))] for each in results)
    assert len(plain) == 8 and patched == pytest.approx(plain, rel=1e-5), report
    assert report.count("pyutils report") == 1
    assert (accelerated(report, "cross_entropy"), accelerated(report, "update")) == (8, 6)


def test_accelerate_launch(known_torch, tmp_path):
    pytest.importorskip("accelerate")
    script = "import sys, torch\nprint(sys.argv[1:])\n"
    script += "torch.nn.functional.cross_entropy(torch.ones(64, 4096), torch.arange(64))"
    (tmp_path / "train.py").write_text(script)
    launcher = ("-m", "accelerate.commands.launch", "--cpu", "--num_processes", 1)
    result = run_python(*launcher, *RUN, "train.py", "--lr", 1, cwd=tmp_path)
    assert "['--lr', '1']" in result.stdout and accelerated(result.stderr) == 1, result.stderr


@pytest.mark.compiles
def test_a_compiled_loss_is_right_and_reported(known_torch, tmp_path):
    script = """if True:
        import torch
        logits, target = torch.randn(64, 4096, requires_grad=True), torch.arange(64)
        loss = torch.compile(torch.nn.CrossEntropyLoss(), backend="aot_eager", fullgraph=True)
        (gradient,) = torch.autograd.grad(loss(logits, target), logits)
        torch.testing.assert_close(64 * gradient, logits.softmax(1) - torch.eye(64, 4096))
    """
    (tmp_path / "train.py").write_text(script)
    result = run_python(*RUN, tmp_path / "train.py")
    assert result.returncode == 0 and "left alone: under torch.compile" in result.stderr
