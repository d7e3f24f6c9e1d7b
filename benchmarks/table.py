"""Turns benchmark results into Markdown."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

# What harness.compare records for one workload.
Result = dict[str, Any]

RESULTS_FILE = Path(__file__).parent / "results" / "cpu.json"
COLUMNS = (
    "Workload",
    "pyutils",
    "Peer",
    "Speed-up",
    "Over hand-written",
    "Time / floor",
    "Extra memory (peer's)",
)


def name_of(result: Result) -> str:
    return f"{result['subject']}: {result['workload']}"


def fastest(result: Result, role: str) -> dict[str, Any] | None:
    entries = [entry for entry in result["contenders"] if entry["role"] == role]
    return min(entries, key=lambda entry: entry["seconds"], default=None)


def speed_up(result: Result, over: dict[str, Any]) -> float:
    ours = next(entry for entry in result["contenders"] if entry["role"] == "pyutils")
    return over["seconds"] / ours["seconds"]


def describe_machine(machine: dict[str, Any]) -> str:
    versions = {"Python": machine["python"], "torch": machine["torch"], **machine["peers"]}
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    hardware = "{cpu}, {threads} threads, {isa}, {system}".format(**machine)
    return f"Measured on {hardware}; {software}."


def results_table(results: Iterable[Result]) -> str:
    rows = []
    for result in results:
        plain, ours, floor = (fastest(result, role) for role in ("plain", "pyutils", "floor"))
        # A whole run shows every peer, since the steps between them say where its gain comes from.
        peers = [entry for entry in result["contenders"] if entry["role"] == "peer"]
        for peer in peers if "units" in result else [fastest(result, "peer")]:
            rows.append(
                [
                    name_of(result),
                    _speed(result, ours),
                    f"{_speed(result, peer)} ({peer['name']})" if peer else "",
                    f"{speed_up(result, peer):.2f}x" if peer else "",
                    f"{speed_up(result, plain):.1f}x" if plain else "",
                    f"{1 / speed_up(result, floor):.2f}" if floor else "",
                    _memory(ours, peer),
                ]
            )
    return _markdown(COLUMNS, rows)


def targets_table(results: Iterable[Result]) -> str:
    rows = []
    for result in results:
        for entry in result["contenders"]:
            if target := entry["target"]:
                reached = speed_up(result, entry)
                figures = [
                    f"{1 / ratio:.2f}x its time" if target < 1 else f"{ratio:.2f}x"
                    for ratio in (target, reached)
                ]
                verdict = "met" if reached >= target else "**missed**"
                rows.append([name_of(result), entry["name"], *figures, verdict])
    return _markdown(("Workload", "Against", "Target", "Measured", ""), rows)


def _speed(result: Result, entry: Any) -> str:
    seconds = entry["seconds"]
    if "units" in result:
        count, unit = result["units"]
        return f"{count / seconds:,.0f} {unit}/s ±{entry['spread']:.0%}"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return (
        f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit} ±{entry['spread']:.0%}"
    )


def _memory(*entries: dict[str, Any] | None) -> str:
    sizes = [entry["peak_bytes"] for entry in entries if entry and entry["peak_bytes"] is not None]
    texts = [f"{size / 2**20:.1f}" for size in sizes]
    return "".join(form.format(t) for form, t in zip(("{} MiB", " ({})"), texts, strict=False))


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
