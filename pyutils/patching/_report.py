"""Counts what became of each patched call, in this process and its workers."""

import json
import os
import tempfile
from collections import Counter
from multiprocessing import util

ACCELERATED = ""
TOO_SMALL = "too small to gain"
# By a call's name and the reason that it was left alone, or ACCELERATED.
counts: Counter[tuple[str, str]] = Counter()
notes: set[str] = set()


class WorkerLog:
    """A file with no name, to which each worker adds its counts as it exits."""

    def __init__(self, shared: int | None = None) -> None:
        self.file = tempfile.TemporaryFile("a+b", 0) if shared is None else open(shared, "a+b", 0)  # noqa: SIM115
        util.register_after_fork(self, WorkerLog._start_worker)
        if shared is not None:
            self._start_worker()

    def _start_worker(self) -> None:
        counts.clear()
        util.Finalize(None, self._write, exitpriority=0)

    def _write(self) -> None:
        if not self.file.closed:
            self.file.write(json.dumps([list(counts.items()), list(notes)]).encode() + b"\n")
            counts.clear()

    def close(self) -> None:
        self.file.close()
        counts.clear()
        notes.clear()

    def describe(self) -> str:
        """The counts and notes of this process and of the workers that have finished."""
        total, all_notes, file = counts.copy(), notes.copy(), self.file.fileno()
        for line in os.pread(file, os.fstat(file).st_size, 0).split(b"\n")[:-1]:
            their_counts, their_notes = json.loads(line)
            total.update({tuple(key): count for key, count in their_counts})
            all_notes.update(their_notes)
        lines = [] if total else ["There was no call that pyutils can accelerate."]
        for name in sorted({name for name, _ in total}):
            reasons = Counter({reason: n for (call, reason), n in total.items() if call == name})
            lines.append(
                f"{name}: {reasons[ACCELERATED]:,} of {reasons.total():,} calls accelerated"
            )
            lines += [f"  {n:,} left alone: {why}" for why, n in reasons.most_common() if why]
        return "\n  ".join(["pyutils report", *lines, *sorted(all_notes)])
