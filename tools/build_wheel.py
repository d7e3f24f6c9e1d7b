"""Builds a manylinux wheel with the CPU and CUDA kernels, into dist/.

micromamba fetches a compiler and old system libraries from conda-forge, so that the wheel does not
depend on this machine's. It bundles no library: torch has loaded all that it needs.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / "build" / "manylinux"
TRIPLE = "x86_64-conda-linux-gnu"
BINARIES = {"_C" + sysconfig.get_config_var("EXT_SUFFIX"), "libpyutils_cuda.so"}


def run(*command: str | Path, **variables: str) -> None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": path} | variables, check=True)


def fetch(name: str, *packages: str) -> Path:
    if not (TOOLS / name / "conda-meta").exists():
        channel = ["--override-channels", "-c", "conda-forge"]
        run("micromamba", "create", "--quiet", "--yes", *channel, "-p", TOOLS / name, *packages)
    return TOOLS / name


def linker_flags(compiler: Path, old_runtime: Path) -> str:
    """Link to an old libstdc++, and copy in only the few functions that it lacks.

    A whole private copy would keep its own count of exceptions, and ours cross into torch.
    """
    (archive,) = compiler.glob(f"lib/gcc/{TRIPLE}/*/libstdc++.a")
    folder = TOOLS / "linker"
    folder.mkdir(exist_ok=True)
    script = f'INPUT("{old_runtime}/lib/libstdc++.so.6" "{archive}")\n'
    (folder / "libstdc++.so").write_text(script, encoding="utf-8")
    return f'-L"{folder}" -Wl,--exclude-libs,ALL -s'


def drop_search_path(compiler: Path) -> None:
    """conda's compiler would tell every binary to look for libraries in the compiler's folder."""
    (specs,) = compiler.glob(f"lib/gcc/{TRIPLE}/*/specs")
    text = specs.read_text(encoding="utf-8")
    specs.write_text(text.replace(f"-rpath {compiler}/lib", ""), encoding="utf-8")


def main() -> None:
    if shutil.which("micromamba") is None:
        raise SystemExit("building the wheel needs micromamba on PATH, to fetch its compiler")
    compiler = fetch("compiler", "gxx_linux-64=12", "sysroot_linux-64=2.17")
    drop_search_path(compiler)
    old_runtime = fetch("runtime", "--no-deps", "libstdcxx-ng=7")
    with tempfile.TemporaryDirectory() as scratch:
        run(
            *(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"),
            *("-o", scratch),
            CXX=str(compiler / "bin" / f"{TRIPLE}-g++"),
            LDFLAGS=linker_flags(compiler, old_runtime),
            PYUTILS_CUDA="on",
        )
        (built,), (sdist,) = (Path(scratch).glob(kind) for kind in ("*.whl", "*.tar.gz"))
        loaded_by_torch = ["--exclude=libtorch*", "--exclude=libc10*", "--exclude=libcudart*"]
        run("auditwheel", "repair", *loaded_by_torch, "-w", f"{scratch}/tagged", built)
        (wheel,) = Path(scratch, "tagged").iterdir()
        with zipfile.ZipFile(wheel) as archive:
            binaries = {Path(name).name for name in archive.namelist() if ".so" in name}
        if binaries != BINARIES:
            raise SystemExit(f"the wheel should hold {sorted(BINARIES)}, not {sorted(binaries)}")
        (ROOT / "dist").mkdir(exist_ok=True)
        for path in (sdist, wheel):
            print("Wrote", shutil.copy(path, ROOT / "dist"))


if __name__ == "__main__":
    main()
