"""Builds, tests, sanitizes and times the CUDA kernels, and writes one report.

It uses the Python that runs it and what is installed there, and fetches nothing. The most valuable
steps come first, and it stops when its time is up. Name steps to run only those: the report keeps
the results of the others until the next build.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from find_cuda import USUAL_TOOLKIT

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.table import results_table, targets_table  # noqa: E402

PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short"]
LOADS = "from pyutils.ops import native; raise SystemExit(native.cuda_problem)"
IN_SCRIPTS = ["tests/patching", "tests/integrations"]
SECONDS_TO_STOP = 10
# Nothing else means anything without the first two. Any other step may be cut short.
ESSENTIAL = ("build", "load", "self-check")
SHOWN = ("self-check", "demo", "run")
# Some containers turn TF32 on, which the float32 references would not survive.
VARIABLES = {"PYUTILS_BACKEND": "native", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}


class Step(NamedTuple):
    command: list[str]
    variables: dict[str, str] = {}  # noqa: RUF012
    # The most that it may take of the whole time, so that a slow step leaves some to the next.
    share: float = 0.15


def list_steps(records: Path, rehearsal: bool) -> dict[str, Step]:
    """The most informative come first."""
    device = "cpu" if rehearsal else "cuda"
    major, minor = (9, 0) if rehearsal else torch.cuda.get_device_capability()
    workers = min(8, (os.cpu_count() or 1) // 2) if importlib.util.find_spec("xdist") else 0
    parallel = ["-n", str(workers), "--dist", "loadgroup"] if workers > 1 else []
    bare = ["--without-optional-packages"] if rehearsal else []

    def tests(*arguments: str) -> Step:
        selection = ["--rehearse-cuda"] if rehearsal else ["--device", "cuda"]
        return Step([*PYTEST, "-v", "--no-skips", *selection, *bare, *arguments])

    def timing(subject: str) -> Step:
        record = f"--benchmark-json={records / f'time-{subject}.benchmarks'}"
        command = [*PYTEST, "-v", f"benchmarks/gpu/{subject}.py", record]
        return Step(command, {"PYUTILS_REHEARSAL": str(int(rehearsal))})

    def sanitizer(tool: str) -> Step:
        folders = os.pathsep.join([*os.get_exec_path(), str(USUAL_TOOLKIT / "bin")])
        program = shutil.which("compute-sanitizer", path=folders) or "compute-sanitizer"
        # torch makes some calls to CUDA just to see whether they fail.
        prefix = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        jobs = [sys.executable, "-m", "tests.cuda.jobs", device]
        # Within one of torch's cached blocks, an overrun would go unseen.
        return Step(jobs if rehearsal else prefix + jobs, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    tested = ["tests/cuda", "tests/loss", "tests/ema", "tests/collate", *IN_SCRIPTS]
    return {
        "build": Step(
            [sys.executable, "setup.py", "-q", "build_ext", "--inplace"],
            {"PYUTILS_CUDA": "on", "TORCH_CUDA_ARCH_LIST": f"{major}.{minor}"},
            share=1,
        ),
        "load": Step([sys.executable, "-c", LOADS]),
        "self-check": Step([sys.executable, "-m", "pyutils"]),
        "test-launches": tests(*parallel, "tests/cuda"),
        "demo": Step([sys.executable, "examples/demo.py"]),
        "run": Step([sys.executable, "-m", "pyutils", "run", "examples/demo.py"]),
        "test-fuse-and-patch": tests(*parallel, *IN_SCRIPTS),
        "time-loss": timing("loss"),
        "time-ema": timing("ema"),
        "time-distillation": timing("distillation"),
        "memcheck": sanitizer("memcheck"),
        "test-loss": tests(*parallel, "tests/loss"),
        "test-ema-and-padding": tests(*parallel, "tests/ema", "tests/collate"),
        "time-linear": timing("linear"),
        "time-token_stats": timing("token_stats"),
        "time-padding": timing("padding"),
        "test-the-rest": tests(*parallel, "tests", *(f"--ignore={path}" for path in tested)),
        "racecheck": sanitizer("racecheck"),
        "initcheck": sanitizer("initcheck"),
        "synccheck": sanitizer("synccheck"),
        "test-huge": tests(
            "tests", "-m", "huge", "--collect-only" if rehearsal else "-x", "--huge"
        ),
    }


def run(step: Step, log: Path, seconds: float) -> str:
    """Run a step for at most so long, and return its verdict."""
    with log.open("w") as output:
        try:
            child = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=os.environ | VARIABLES | step.variables,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            print(error, file=output)
            return "NOT STARTED"
    try:
        return "passed" if child.wait(seconds) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        # An interrupted pytest still writes what it has measured.
        os.killpg(child.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(SECONDS_TO_STOP)
        return "FAILED" if "FAILED" in log.read_text(errors="replace") else "cut short"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def last_lines(log: Path, count: int) -> str:
    """Indented, so that Markdown shows them as they are."""
    lines = log.read_text(errors="replace").splitlines()[-count:]
    return "\n".join(f"    {line}" for line in lines)


def write_report(records: Path, names: list[str], machine: str, output: Path) -> None:
    rows, endings, results = ["| Step | Outcome | Seconds |", "| --- | --- | --- |"], [], []
    for name in names:
        outcome, timings = records / f"{name}.json", records / f"{name}.benchmarks"
        verdict, seconds = json.loads(outcome.read_text()) if outcome.exists() else ("not run", "")
        rows.append(f"| {name} | {verdict} | {seconds} |")
        if outcome.exists():
            count = 400 if verdict == "FAILED" else 40 if name in SHOWN else 3
            endings += [f"## {name}", last_lines(records / f"{name}.log", count)]
        # A step that crashed leaves this file empty or cut short.
        with suppress(FileNotFoundError, json.JSONDecodeError):
            entries = json.loads(timings.read_text())["benchmarks"]
            results += [e["extra_info"] for e in entries if "contenders" in e["extra_info"]]
    tables = ["## Speed", results_table(results), targets_table(results)] if results else []
    versions = f"torch {torch.__version__}, Python {sys.version.split()[0]}"
    parts = ["# GPU check", machine, versions, "\n".join(rows), *tables, *endings]
    output.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def main() -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="default: all of them")
    parser.add_argument("--list", action="store_true", help="print the steps' names")
    parser.add_argument("--rehearse", action="store_true", help="build, then run on the CPU")
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for the whole run")
    options = parser.parse_args()
    rehearsal = options.rehearse or options.list
    if not (rehearsal or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no GPU; --rehearse needs none")
    records = ROOT / "build" / ("gpu-rehearsal-steps" if rehearsal else "gpu-check-steps")
    steps = list_steps(records, rehearsal)
    if options.list:
        print(*steps, sep="\n")
        return 0
    if unknown := [name for name in options.steps if name not in steps]:
        parser.error(f"there is no step {unknown[0]!r}; choose from {', '.join(steps)}")

    chosen = [name for name in steps if name in (options.steps or steps)]
    if not (ROOT / "pyutils/libpyutils_cuda.so").exists() and "build" not in chosen:
        chosen.insert(0, "build")
    if "build" in chosen:
        shutil.rmtree(records, ignore_errors=True)
    output = options.output.expanduser()
    for folder in (records, output.parent):
        folder.mkdir(parents=True, exist_ok=True)
    machine = (
        "Rehearsal on the CPU. No kernel ran on a GPU, and the figures mean nothing."
        if rehearsal
        else torch.cuda.get_device_name()
    )

    all_passed = True
    for name in chosen:
        start, log = time.monotonic(), records / f"{name}.log"
        seconds = began + 60 * options.minutes - 2 * SECONDS_TO_STOP - start
        if seconds <= 0:
            print(f"The time is up before {name}. Name the other steps, or raise --minutes.")
            break
        if not options.steps:
            seconds = min(seconds, 60 * options.minutes * steps[name].share)
        (records / f"{name}.benchmarks").unlink(missing_ok=True)
        verdict = run(steps[name], log, seconds)
        outcome = [verdict, round(time.monotonic() - start)]
        (records / f"{name}.json").write_text(json.dumps(outcome))
        write_report(records, list(steps), machine, output)
        print(f"{name}: {verdict}", flush=True)
        if verdict != "passed" and (verdict != "cut short" or name in ESSENTIAL):
            all_passed = False
            print(last_lines(log, 40), flush=True)
            if name in ESSENTIAL[:2]:
                break
    print(f"Wrote {output}")
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
