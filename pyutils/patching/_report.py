"""Counts what became of each patched call, in this process and its workers."""

import json
import os
import tempfile
from collections import Counter
from multiprocessing import util

ACCELERATED = ""

# By a call's name and the reason that it was left alone, or ACCELERATED.
counts: Counter[tuple[str, str]] = Counter()
notes: set[str] = set()


class WorkerLog:
    """A file with no name, to which each worker adds its counts as it exits."""

    def __init__(self, descriptor: int | None = None) -> None:
        is_new = descriptor is None
        self.file = tempfile.TemporaryFile("a+b", 0) if is_new else open(descriptor, "a+b", 0)  # type: ignore[arg-type]  # noqa: SIM115
        util.register_after_fork(self, WorkerLog.start_worker)

    def start_worker(self) -> None:
        counts.clear()
        util.Finalize(None, self._write, exitpriority=0)

    def _write(self) -> None:
        if not self.file.closed:
            self.file.write(json.dumps([list(counts.items()), list(notes)]).encode() + b"\n")
            counts.clear()

    def read(self) -> tuple[Counter[tuple[str, str]], set[str]]:
        """The counts and notes of this process and of the workers that have finished."""
        all_counts, all_notes = counts.copy(), notes.copy()
        descriptor = self.file.fileno()
        for line in os.pread(descriptor, os.fstat(descriptor).st_size, 0).split(b"\n")[:-1]:
            their_counts, their_notes = json.loads(line)
            all_counts.update({tuple(key): count for key, count in their_counts})
            all_notes.update(their_notes)
        return all_counts, all_notes


def describe(counts: Counter[tuple[str, str]], notes: set[str]) -> str:
    lines = ["pyutils report"]
    for name in sorted({name for name, _ in counts}):
        reasons = {reason: n for (call, reason), n in counts.most_common() if call == name}
        total = sum(reasons.values())
        lines.append(f"  {name}: {reasons.pop(ACCELERATED, 0):,} of {total:,} calls accelerated")
        lines += [f"    {n:,} left alone: {reason}" for reason, n in reasons.items()]
    if not counts:
        lines.append("  There was no call that pyutils can accelerate.")
    return "\n".join(lines + [f"  {note}" for note in sorted(notes)])
