"""Loading the CUDA library, and the reasons given when it cannot serve."""

import re

import pytest
import torch

from pyutils.ops import native
from support.processes import output_of

NO_KERNEL_IMAGE, UNSUPPORTED_PTX, UNKNOWN = 209, 222, 999
OPS = ["ema_update_", "cross_entropy", "cross_entropy_backward_", "pad"]
OPS += ["token_stats", "token_stats_backward_"]


def test_the_library_loads_if_it_was_built_for_this_torch():
    built_for = None if native.build_record["cuda_problem"] else native.build_record["torch_cuda"]
    majors = [version and version.split(".")[0] for version in (built_for, torch.version.cuda)]
    loads = native.cpu_problem is None and built_for is not None and majors[0] == majors[1]
    assert (native.cuda_problem is None) == loads, native.cuda_problem
    for op in OPS:
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"pyutils::{op}", "CUDA") == loads
    problem = native.device_problem(torch.device("cuda", 0))
    assert (problem is None) == (loads and torch.cuda.is_available()), problem


@pytest.mark.parametrize(
    ("running", "reason"),
    [(None, "has no CUDA support"), ("12.8", "built for CUDA 13.0, and torch for CUDA 12.8")],
)
def test_another_torch_gets_a_reason_and_no_library(monkeypatch, running, reason):
    monkeypatch.setattr(native, "cpu_problem", None)
    monkeypatch.setattr(native, "build_record", {"cuda_problem": None, "torch_cuda": "13.0"})
    monkeypatch.setattr(torch.version, "cuda", running)
    assert reason in native._load_cuda()


@pytest.mark.xdist_group("address")
@pytest.mark.parametrize(
    ("driver", "devices", "load_status", "reason"),
    [
        (99000, 2, 0, "^$"),
        (0, 0, 0, "no NVIDIA driver is installed"),
        (
            12000,
            2,
            0,
            r"driver supports CUDA 12\.0, and the library needs .* CUDA \d+\.\d or newer",
        ),
        (99000, 0, 0, "CUDA cannot start"),
        (99000, 1, 0, "there is no CUDA device 1"),
        (99000, 2, NO_KERNEL_IMAGE, r"built for 8\.0 9\.0 .* needs 7\.5 in TORCH_CUDA_ARCH_LIST$"),
        (99000, 2, UNSUPPORTED_PTX, r"needs 7\.5 .* CUDA 99\.0 cannot compile its PTX"),
        (99000, 2, UNKNOWN, "CUDA cannot load the kernels"),
    ],
)
def test_a_device_that_cannot_serve_is_explained(
    build_emulator, driver, devices, load_status, reason
):
    assert re.search(
        reason, build_emulator("address").call("diagnosis", driver, devices, 75, load_status, 1)
    )


def test_one_setting_turns_off_the_cuda_kernels_alone():
    script = """
import torch
from pyutils.ops import native
print(*(native.choose_path(torch.device(kind), op="ema") for kind in ("cpu", "cuda")))
"""
    settings = {"PYUTILS_CUDA": "off", "PYUTILS_BACKEND": "native"}
    assert output_of("-Werror", "-c", script, **settings) == "direct fallback\n"


@pytest.mark.parametrize(
    ("kind", "cuda", "hip", "advice"),
    [
        ("cuda", "13.0", None, "Reinstall pyutils with PYUTILS_CUDA=on, which fetches"),
        ("cuda", "12.8", None, "NVIDIA's CUDA Toolkit 12.8"),
        ("cuda", None, "7.1", "no kernels for ROCm. There is nothing to install"),
        ("mps", None, None, "no kernels for MPS. There is nothing to install"),
    ],
)
def test_a_device_with_no_kernels_is_told_once_what_to_install(
    monkeypatch, kind, cuda, hip, advice
):
    state = {"backend": "auto", "cuda_problem": "not built", "_verdicts": {}, "_reported": set()}
    for name, value in state.items():
        monkeypatch.setattr(native, name, value)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.warns(RuntimeWarning, match=advice) as caught:
        paths = {native.choose_path(torch.device(kind, 0), op=op) for op in ("ema", "pad")}
    assert paths == {native.FALLBACK} and len(caught) == 1
