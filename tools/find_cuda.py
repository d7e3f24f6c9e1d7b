"""Decides whether to build the CUDA library, and with which nvcc."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from find_torch import Torch

MODES = ("auto", "on", "off")
# The first release whose kernels take 32 KB of arguments.
OLDEST_TOOLKIT = (12, 1)
# Code for x.0 also runs on x.y, and the newest one's PTX on whatever comes later.
DEFAULT_ARCHITECTURES = ("7.0", "7.5", "8.0", "8.6", "9.0", "10.0", "12.0")
NAMED_ARCHITECTURES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}
ARCHITECTURE = re.compile(r"(?P<major>\d+)\.(?P<minor>\d)(?P<variant>[af]?)(?P<ptx>\+PTX)?")
USUAL_TOOLKIT = Path("/usr/local/cuda")
# NVIDIA's wheels have a whole nvcc from this release on.
WHEEL_RELEASE = "13"
WHEELS = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"


class CudaUnavailable(Exception):
    """Why the library cannot be built, in words that the user may read long afterwards."""


def _mode() -> str:
    mode = os.environ.get("PYUTILS_CUDA", "").strip().lower() or "auto"
    if mode not in MODES:
        raise SystemExit(f"PYUTILS_CUDA must be one of {', '.join(MODES)}, got {mode!r}")
    return mode


def _has_gpu() -> bool:
    try:
        return _run("nvidia-smi", "--list-gpus").startswith("GPU")
    except CudaUnavailable:
        return False


def nvcc_requirements(torch: Torch | None) -> list[str]:
    """NVIDIA's nvcc wheels, if the build is for a GPU and the system has no nvcc that suits."""
    if _mode() == "off" or not (_mode() == "on" or _has_gpu()):
        return []
    # A torch that is yet to be fetched pins the toolkit's release itself.
    release = WHEEL_RELEASE if torch is None else torch.cuda
    if release is None or release.partition(".")[0] != WHEEL_RELEASE:
        return []
    try:
        _check_release(find_nvcc(), release)
    except CudaUnavailable:
        return [WHEELS if torch is None else f"{WHEELS}=={release}.*"]
    return []


def configure_cuda(torch: Torch) -> tuple[dict[str, str], str | None]:
    """Return CMake's settings for the CUDA library, and the reason if it cannot be built."""
    mode = _mode()
    if mode == "off":
        return {"PYUTILS_CUDA": "OFF"}, "it was installed with PYUTILS_CUDA=off"
    try:
        return _settings(torch), None
    except CudaUnavailable as problem:
        if mode == "on":
            raise SystemExit(f"PYUTILS_CUDA=on, but {problem}") from None
        return {"PYUTILS_CUDA": "OFF"}, f"when it was installed, {problem}"


def find_nvcc() -> str:
    """The compiler that the user named, or else the first one to be found."""
    for variable, suffix in (("CUDACXX", ""), ("CUDA_HOME", "bin/nvcc"), ("CUDA_PATH", "bin/nvcc")):
        if value := os.environ.get(variable):
            if nvcc := shutil.which(str(Path(value, suffix))):
                return nvcc
            raise CudaUnavailable(f"{variable} was {value}, where there was no nvcc")
    if nvcc := shutil.which("nvcc") or shutil.which(f"{USUAL_TOOLKIT}/bin/nvcc"):
        return nvcc
    raise CudaUnavailable(f"there was no nvcc on PATH or in {USUAL_TOOLKIT}, and no CUDA_HOME")


def _choose_nvcc(torch_cuda: str) -> str:
    """The system's compiler if it suits torch, or else the one from NVIDIA's wheels."""
    try:
        _check_release(nvcc := find_nvcc(), torch_cuda)
        return nvcc
    except CudaUnavailable as problem:
        if torch_cuda.partition(".")[0] != WHEEL_RELEASE:
            raise CudaUnavailable(f"{problem}; install the CUDA Toolkit {torch_cuda}") from None
        folders = (str(Path(entry, f"nvidia/cu{WHEEL_RELEASE}/bin")) for entry in sys.path)
        if from_wheel := shutil.which("nvcc", path=os.pathsep.join(folders)):
            return from_wheel
        advice = f"`pip install '{WHEELS}=={torch_cuda}.*'` gives a build without isolation one"
        raise CudaUnavailable(f"{problem}; {advice}") from None


def _settings(torch: Torch) -> dict[str, str]:
    if torch.cuda is None:
        raise CudaUnavailable(f"torch {torch.version} had no CUDA support")
    nvcc = _choose_nvcc(torch.cuda)
    architectures = _choose_architectures(nvcc)
    flags = [flag for name in architectures for flag in _code_flags(name)]
    settings = {
        "PYUTILS_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": nvcc,
        "PYUTILS_GENCODE": ";".join(flags),
        "PYUTILS_CUDA_ARCHITECTURES": " ".join(architectures),
    }
    # nvcc looks for its libraries in lib64, and the wheels have them in lib.
    if (libraries := Path(nvcc).parent.with_name("lib")).joinpath("libcudadevrt.a").exists():
        settings["CMAKE_CUDA_FLAGS"] = shlex.quote(f"-L{libraries}")
        flags.append(f"-L{libraries}")
    # CXX may hold a launcher or flags too, which nvcc cannot take.
    if host := shutil.which(os.environ.get("CUDAHOSTCXX") or os.environ.get("CXX") or ""):
        settings["CMAKE_CUDA_HOST_COMPILER"] = host
        flags.append(f"-ccbin={host}")
    _check_compiles(nvcc, flags)
    return settings


def _run(program: str, *arguments: str) -> str:
    try:
        result = subprocess.run([program, *arguments], capture_output=True, text=True)
    except OSError as error:
        raise CudaUnavailable(f"{program} could not be run: {error}") from None
    if result.returncode != 0:
        lines = (result.stderr + result.stdout).splitlines()
        complaints = [line for line in lines if re.search("error|fatal", line)]
        raise CudaUnavailable(f"{program} failed: {[*complaints, *lines, 'no message'][0].strip()}")
    return result.stdout


def _check_release(nvcc: str, torch_cuda: str) -> None:
    release = re.search(r"release ((\d+)\.(\d+))", _run(nvcc, "--version"))
    if release is None:
        raise CudaUnavailable(f"{nvcc} did not name its release")
    name, major, minor = release.groups()
    # The library shares torch's CUDA runtime, whose interface holds within a major release.
    if major != torch_cuda.split(".")[0]:
        raise CudaUnavailable(
            f"{nvcc} was from CUDA {name} and torch was built for CUDA {torch_cuda};"
            " their major versions must match, and CUDA_HOME selects a toolkit"
        )
    if (int(major), int(minor)) < OLDEST_TOOLKIT:
        oldest = "{}.{}".format(*OLDEST_TOOLKIT)
        raise CudaUnavailable(f"{nvcc} was from CUDA {name}, and the kernels need {oldest}")


def _choose_architectures(nvcc: str) -> list[str]:
    codes = re.findall(r"sm_(\d+)(\d)\b", _run(nvcc, "--list-gpu-code"))
    supported = [f"{major}.{minor}" for major, minor in codes if int(major) >= 7]
    words = re.findall(r"[^\s;,]+", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if not words:
        *older, newest = (name for name in DEFAULT_ARCHITECTURES if name in supported)
        return [*older, f"{newest}+PTX"]

    names = [name for word in words for name in NAMED_ARCHITECTURES.get(word, word).split()]
    for name in names:
        parts = ARCHITECTURE.fullmatch(name)
        if parts is None or f"{parts['major']}.{parts['minor']}" not in supported:
            raise CudaUnavailable(
                f"TORCH_CUDA_ARCH_LIST named {name},"
                f" and {nvcc} could build the kernels only for {' '.join(supported)}"
            )
    return list(dict.fromkeys(names))


def _code_flags(architecture: str) -> list[str]:
    number = architecture.removesuffix("+PTX").replace(".", "")
    kinds = ("sm", "compute") if architecture.endswith("+PTX") else ("sm",)
    return [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]


def _check_compiles(nvcc: str, flags: list[str]) -> None:
    """Each nvcc refuses some host compilers. Once this passes, a failed build is an error."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "probe.cu")
        source.write_text("__global__ void probe() {}\nint main() {}\n")
        _run(nvcc, "-std=c++20", *flags, str(source), "-o", f"{scratch}/probe")
