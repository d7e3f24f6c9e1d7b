"""Real allocation failures."""

import resource
import sys

import pytest
import torch

from support.ranks import run_ranks

MIB = 2**20

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")


def exhaust_memory(device="cpu"):
    torch.empty(2**60, dtype=torch.uint8, device=device)


def limit_address_space(spare_bytes):
    """Let this process map only ``spare_bytes`` more than it has now."""
    with open("/proc/self/statm") as file:
        mapped = int(file.read().split()[0]) * resource.getpagesize()
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare_bytes, hard))


def in_child(function, *args):
    return run_ranks(function, *args, world_size=1, start_group=False)[0]
