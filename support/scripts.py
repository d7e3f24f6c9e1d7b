"""The example scripts, each in a process of its own that advances one step at a time."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from support.processes import ROOT, environment_with

EXAMPLES = ROOT / "examples"
RUN = ("-m", "pyutils", "run")
_STEP = re.compile(r"step +\d+ +loss (\S+)(?: +tokens (\d+))?")


def losses_in(output: str) -> list[float]:
    return [float(loss) for loss, _ in _STEP.findall(output)]


def with_line(name: str, line: str, before: str, folder: Path) -> Path:
    """A copy of an example with one line added."""
    text, count = re.subn(
        rf"^( *)(?={re.escape(before)})",
        lambda match: f"{match[1]}{line}\n{match[1]}",
        (EXAMPLES / name).read_text(encoding="utf-8"),
        flags=re.M,
    )
    assert count == 1
    (copy := folder / name).write_text(text, encoding="utf-8")
    return copy


class Script:
    """Each call lets the script run until it prints a step, and then suspends it."""

    def __init__(self, *arguments: object) -> None:
        command = [sys.executable, *map(str, arguments), "--steps", "100000"]
        environment = environment_with(ROOT, EXAMPLES)
        self._process = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, text=True
        )
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.tokens_seen: list[int] = []
        self()

    def __call__(self) -> None:
        start = time.perf_counter()
        self._process.send_signal(signal.SIGCONT)
        match = next(filter(None, map(_STEP.match, self._process.stdout)), None)
        assert match, f"{self._process.args} ended early"
        self._process.send_signal(signal.SIGSTOP)
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(match[1]))
        self.tokens_seen.append(int(match[2] or 0))

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
