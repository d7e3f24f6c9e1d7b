"""Installs the package as a stranger would, and tests that copy.

Builds the sdist and a wheel. Then, for each version of torch, it installs the wheel outside
the checkout, with no compiler on the path, and runs the self-check and the kernel tests.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from find_torch import OLDEST

ROOT = Path(__file__).resolve().parent.parent
TEST_TOOLS = ["pytest", "pytest-benchmark", "pytest-xdist", "hypothesis", "pybind11"]
KERNEL_TESTS = ["tests/ema", "tests/loss", "tests/collate", "tests/release"]
# Those do not test how the binary meets another torch.
MARKERS = "not (fallback or compiles or lower_isa or slow)"
UV = [sys.executable, "-m", "uv", "--quiet"]


def run(*command: str | Path, cwd: Path, **environment: str) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, cwd=cwd, env={**os.environ, **environment}, check=True)


def build(folder: Path, wheel: Path | None) -> tuple[Path, Path]:
    # The wheel comes from the checkout, whose build folder has compiled everything already.
    flags = ["--no-isolation", "--skip-dependency-check", "--quiet", "--sdist"]
    run(
        sys.executable,
        "-m",
        "build",
        *flags,
        *([] if wheel else ["--wheel"]),
        "-o",
        folder,
        cwd=ROOT,
    )
    (sdist,) = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as sources:
        packed = {Path(*Path(name).parts[1:]) for name in sources.getnames()}
    needed = [ROOT / "CMakeLists.txt", *ROOT.glob("csrc/**/*"), *ROOT.glob("tools/*.py")]
    if lacking := {path.relative_to(ROOT) for path in needed} - packed:
        raise SystemExit(f"the sdist lacks {sorted(map(str, lacking))}")
    wheel = wheel.resolve() if wheel else next(folder.glob("*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        if missing := {"pyutils/py.typed", "pyutils/_C.pyi"} - set(archive.namelist()):
            raise SystemExit(f"the wheel lacks {sorted(missing)}")
    return sdist, wheel


def unpack_tests(sdist: Path, folder: Path) -> Path:
    """Everything but the package, which would shadow the installed one."""
    with tarfile.open(sdist) as archive:
        members = [m for m in archive.getmembers() if Path(m.name).parts[1:2] != ("pyutils",)]
        archive.extractall(folder, members, filter="data")
    return folder / sdist.name.removesuffix(".tar.gz")


def check_beside(torch: str, wheel: Path, tests: Path, folder: Path) -> None:
    venv = folder / "venv"
    python = venv / "bin" / "python"
    run(*UV, "venv", "--python", sys.executable, venv, cwd=folder)
    run(*UV, "pip", "install", "--python", python, torch, wheel, *TEST_TOOLS, cwd=folder)
    bare = {"PATH": str(python.parent), "PYUTILS_BACKEND": "native", "OMP_WAIT_POLICY": "passive"}
    # uv compiles no bytecode, so without this every process would compile torch again.
    bare["PYTHONDONTWRITEBYTECODE"] = ""
    run(python, "-m", "pyutils", cwd=folder, **bare)
    selection = ["--device", "cpu", "--without-optional-packages", "-m", MARKERS, *KERNEL_TESTS]
    run(python, "-m", "pytest", "-q", "-n", "2", *selection, cwd=tests, **bare)
    shutil.rmtree(venv)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path, help="test this one, and build none")
    parser.add_argument(
        "--torch",
        nargs="+",
        default=["torch=={}.{}.*".format(*OLDEST), "torch"],
        metavar="REQUIREMENT",
        help="default: the oldest that is supported, and the newest",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sdist, wheel = build(folder, options.wheel)
        tests = unpack_tests(sdist, folder)
        for torch in options.torch:
            check_beside(torch, wheel, tests, folder)


if __name__ == "__main__":
    main()
