"""Runs every CPU benchmark, prints the results, and saves them with the hardware and versions."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.table import RESULTS_FILE, describe_machine, results_table, targets_table

FOLDER = Path(__file__).parent


def measure(selection: str, **environment: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "results.json")
        command = [sys.executable, "-m", "pytest", "-q", selection, f"--benchmark-json={output}"]
        subprocess.run(command, cwd=FOLDER.parent, env={**os.environ, **environment}, check=True)
        return json.loads(output.read_text())


def main() -> None:
    # A process for each subject, so that none inherits the state in which another left malloc.
    runs = [measure(str(path)) for path in sorted(FOLDER.glob("test_*.py"))]
    one_large_loss = f"{FOLDER}/test_cross_entropy.py::test_large[(2048, 32000)]"
    runs.append(measure(one_large_loss, THP_MEM_ALLOC_ENABLE="1"))
    info = runs[0]["machine_info"]
    machine = {
        "cpu": info["cpu"].get("brand_raw", info["machine"]),
        "system": info["system"],
        "python": info["python_version"],
        **{key: info["pyutils"][key] for key in ("torch", "peers", "isa", "threads")},
    }
    results = [entry["extra_info"] for run in runs for entry in run["benchmarks"]]
    results.sort(key=lambda result: ("units" not in result, result["subject"]))
    RESULTS_FILE.parent.mkdir(exist_ok=True)
    RESULTS_FILE.write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")
    report = [describe_machine(machine), results_table(results), targets_table(results)]
    print("", *report, f"Saved to {RESULTS_FILE}", sep="\n\n")


if __name__ == "__main__":
    main()
