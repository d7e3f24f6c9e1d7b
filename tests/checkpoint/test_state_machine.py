"""Random histories of one directory, checked against a model of what must be in it.

For a long run, set CHECKPOINT_HISTORIES to the number of histories.
"""

import errno
import os
import pickle
import shutil
import tempfile
import warnings
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from pyutils import Checkpointer, DamagedCheckpointError
from tests.checkpoint.states import Box
from tests.faults import Disk, Killed, flip_bit, mounted, names

POLICIES = st.fixed_dictionaries(
    {
        "keep": st.sampled_from([1, 2, 3, None]),
        "keep_every": st.sampled_from([None, 3]),
        "best": st.sampled_from(["min", "max"]),
        "background": st.booleans(),
    }
)
METRICS = st.sampled_from([None, 0.0, 1.0, 2.0])
MARKER = torch.tensor([7.0] * 4)


@dataclass(eq=False)
class Record:
    step: int
    metric: float | None
    loadable: bool
    path: Path | None = None
    damage: str | None = None  # The name of the damaged file.
    failed_verification: bool = False


def ranked(records, best):
    sign = 1 if best == "min" else -1
    return sorted((r for r in records if r.metric is not None), key=lambda r: sign * r.metric)


def to_keep(records, keep, keep_every, best, **_):
    """The rule of docs/checkpoints.md, for records in the order of saving."""
    unjudged = {r for r in records if r.failed_verification or r.damage == "manifest.json"}
    sound = [r for r in records if r not in unjudged]
    latest = [r for i, r in enumerate(sound) if all(r.step != s.step for s in sound[i + 1 :])]
    newest = latest[-keep:] if keep else latest
    milestones = [r for r in latest if keep_every and r.step % keep_every == 0]
    loadable = [r for r in sound if r.loadable]
    return unjudged.union(newest, milestones, ranked(sound, best)[:1], loadable[-1:])


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.directory = Path(tempfile.mkdtemp())
        self.stack.callback(shutil.rmtree, self.directory)
        self.stack.enter_context(mock.patch("os.fsync", lambda descriptor: None))
        self.stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        self.records, self.box, self.step = [], Box(), 0
        self.identity = {}

    def teardown(self):
        self.stack.close()

    @initialize(policy=POLICIES, mount=st.sampled_from(["disk", "gcsfuse", "mountpoint"]))
    def start(self, policy, mount):
        self.stack.enter_context(mounted(mount))
        self.reopen(policy)

    @rule(policy=POLICIES)
    def reopen(self, policy):
        self.policy = policy
        self.checkpointer = Checkpointer(self.directory, {"box": self.box}, **policy)

    @rule(advance=st.integers(0, 2), metric=METRICS, loadable=st.sampled_from([True, True, False]))
    def save(self, advance, metric, loadable):
        new = self.next_record(advance, metric, loadable)
        self.write(new)
        assert self.survivors(new) == to_keep([*self.records, new], **self.policy)
        self.records = [r for r in [*self.records, new] if r in self.survivors(new)]
        assert names(self.directory) == [record.path.name for record in self.records]

    @rule(metric=METRICS, n=st.integers(0, 60), how=st.sampled_from(["kill", "ctrl-c", "error"]))
    def interrupted_save(self, metric, n, how):
        new, returned = self.next_record(1, metric, True), False
        error = KeyboardInterrupt if how == "ctrl-c" else errno.EIO
        with (
            Disk(self.directory, n, how == "kill", error=error, reads=True).watching(),
            suppress(Killed, KeyboardInterrupt, OSError),
        ):
            self.write(new)
            returned = True
        if how == "kill":
            self.reopen(self.policy)
        survivors = self.survivors(new)
        if returned or new in survivors:
            assert survivors >= to_keep([*self.records, new], **self.policy)
        else:
            assert survivors == set(self.records)
        self.records = [r for r in [*self.records, new] if r in survivors]

    @precondition(lambda self: self.records)
    @rule(data=st.data(), name=st.sampled_from(["rank-0.pt", "manifest.json"]))
    def damage(self, data, name):
        record = data.draw(st.sampled_from(self.records))
        if record.damage is None:
            path = record.path / name
            flip_bit(path, max(path.read_bytes().find(MARKER.numpy().tobytes()), 5))
            record.damage = name

    @rule(data=st.data(), read_error_at=st.none() | st.integers(0, 25))
    def restore_or_go_back(self, data, read_error_at):
        which = data.draw(st.sampled_from([None, "best", *(r.step for r in self.records)]))
        if which == "best":
            unknown = [r for r in self.records if r.damage == "manifest.json"]
            known = [r for r in self.records if r not in unknown]
            line = unknown + ranked(known, self.policy["best"])
        else:
            line = [r for r in reversed(self.records) if which in (None, r.step)]
        first = next((record for record in line if record.damage is None), None)
        if first is not None:
            expected = first.step if first.loadable else pickle.UnpicklingError
        else:
            expected = DamagedCheckpointError if line else which and FileNotFoundError

        if read_error_at is not None:
            with Disk(self.directory, read_error_at, error=errno.EIO, reads=True).watching():
                assert self.outcome_of_restore(which, first) in (expected, OSError)
        assert self.outcome_of_restore(which, first) == expected
        for record in line[: line.index(first)] if first else line:
            record.failed_verification = True
        if isinstance(expected, int):
            self.step = expected

    def outcome_of_restore(self, which, record):
        self.box.state = "untouched"
        try:
            step = self.checkpointer.restore(which)
        except (OSError, DamagedCheckpointError, pickle.UnpicklingError) as error:
            assert self.box.state == "untouched"
            return type(error)
        assert step is None or self.box.state[0] == self.identity[record]
        return step

    def next_record(self, advance, metric, loadable):
        self.step += advance
        record = Record(self.step, metric, loadable)
        self.identity[record] = len(self.identity)
        self.box.state = [self.identity[record], MARKER, [] if loadable else deque()]
        return record

    def write(self, record):
        self.checkpointer.save(record.step, record.metric)
        self.checkpointer.wait()

    def survivors(self, new):
        paths = [checkpoint.path for checkpoint in self.checkpointer.checkpoints()]
        if paths and all(paths[-1] != record.path for record in self.records):
            new.path = paths[-1]
        found = {record for record in [*self.records, new] if record.path in paths}
        assert len(found) == len(paths)
        return found


TestHistory = History.TestCase
TestHistory.settings = settings(
    max_examples=int(os.environ.get("CHECKPOINT_HISTORIES", 25)), stateful_step_count=30
)
