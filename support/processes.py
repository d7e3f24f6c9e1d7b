"""Fresh interpreters, for what happens at import or on a command line."""

import os
import subprocess
import sys
from pathlib import Path

import pyutils

ROOT = Path(__file__).parent.parent


def environment_with(*paths, **variables):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **variables}


def run_python(*arguments, cwd=ROOT, path=Path(pyutils.__path__[0]).parent, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment_with(path, **environment),
        capture_output=True,
        text=True,
        timeout=600,
    )


def output_of(*arguments, **options):
    result = run_python(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
