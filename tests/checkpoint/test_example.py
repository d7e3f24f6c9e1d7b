"""The torchrun example, in which a rank is killed and torchrun starts all of them again."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from pyutils import EMA, Checkpointer, find_free_port
from support.ranks import LOOPBACK, run_ranks

pytest.importorskip("torchdata")
from examples import train_distributed

EPOCHS, STEPS_PER_EPOCH = 5, 16


def children(pid):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                yield int(stat.parent.name)


@contextmanager
def torchrun(arguments):
    """Start the example. On leaving, kill its ranks and then the launcher, if they still run."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}", "--max-restarts=1"]
    variables = {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] = str(Path(sys.modules["pyutils"].__file__).parents[1])
    with subprocess.Popen(
        [*command, train_distributed.__file__, *arguments],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            yield launcher
        finally:
            if launcher.poll() is None:
                for pid in list(children(launcher.pid)):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                launcher.kill()


def final_weights(directory):
    model = train_distributed.make_model()
    ema = EMA(model)
    with pytest.warns(UserWarning, match="saved by 2 ranks"):
        step = Checkpointer(directory, {"model": model, "ema": ema}).restore()
    return step, model.state_dict(), ema.shadow


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
@pytest.mark.slow
def test_a_killed_run_ends_like_an_undisturbed_one(tmp_path, monkeypatch):
    def arguments(name):
        options = {"parallel": "fsdp", "output": tmp_path / name, "epochs": EPOCHS}
        return [f"--{key}={value}" for key, value in options.items()] + ["--save-every=7"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with torchrun(arguments("killed")) as launcher:
        assert any(line.startswith("step 21 ") for line in launcher.stdout)
        os.kill(max(children(launcher.pid)), signal.SIGKILL)
        output, _ = launcher.communicate(timeout=300)
    [survived] = re.findall(r"Starting after step (\d+)", output)
    assert launcher.returncode == 0 and 14 <= int(survived) < EPOCHS * STEPS_PER_EPOCH
    run_ranks(train_distributed.main, arguments("undisturbed"), timeout=180)

    resumed, undisturbed = (final_weights(tmp_path / name) for name in ("killed", "undisturbed"))
    assert resumed[0] == EPOCHS * STEPS_PER_EPOCH
    torch.testing.assert_close(resumed, undisturbed, rtol=0, atol=0)
