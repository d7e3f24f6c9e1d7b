"""The CUDA toolkit that a build would use, found by the build's own code."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]


def import_tool(name):
    with mock.patch.object(sys, "path", [str(ROOT / "tools"), *sys.path]):
        return importlib.import_module(name)


find_cuda = import_tool("find_cuda")


def give_up(reason):
    """CI must run every check."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def run_compiler(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


class Toolkit:
    def __init__(self, nvcc):
        self.nvcc = nvcc
        # The nvcc on PATH can be a wrapper that lies far from its headers.
        plan = run_compiler(nvcc, "--dryrun", "-c", "nothing.cu")
        self.include_folders = re.findall(r'"-I([^"]+)"', plan)
