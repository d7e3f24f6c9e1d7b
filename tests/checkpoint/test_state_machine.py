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

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from torch import nn

from pyutils import Checkpointer, DamagedCheckpointError, export_weights
from pyutils.checkpoint import _store
from tests.checkpoint.states import Box
from tests.faults import Disk, Killed, flip_bit, mounted, names

OPTIONS = st.fixed_dictionaries(
    {"background": st.booleans(), "frozen": st.booleans()},
    optional={
        "keep": st.sampled_from([1, 2, 3, None]),
        "keep_every": st.sampled_from([None, 3]),
        "best": st.sampled_from(["min", "max"]),
    },
)
DEFAULTS = {"keep": 3, "keep_every": None, "best": "min"}
PRETRAINED = {"a": -1.0, "b": -2.0}
METRICS = st.sampled_from([None, 0.0, 1.0, 2.0])
# Draws must not depend on the folder: a fault may hit another call when a history is replayed.
INDICES = st.integers(0, 11)
MARKER = torch.tensor([7.0] * 4)


@dataclass(eq=False)
class Record:
    step: int
    metric: float | None
    loadable: bool
    run: object
    retention: dict
    prefix: str
    weights: dict
    path: Path | None = None
    damage: str | None = None  # The name of the damaged file.
    failed_verification: bool = False


def ranked(records, best):
    sign = 1 if best == "min" else -1
    return sorted((r for r in records if r.metric is not None), key=lambda r: sign * r.metric)


def to_keep(records, new):
    """The rule of docs/checkpoints.md, for records in the order of saving."""
    keep, keep_every, best = (new.retention[key] for key in DEFAULTS)
    sound = [
        r
        for r in [*records, new]
        if r.run is new.run and not r.failed_verification and r.damage != "manifest.json"
    ]
    passed = [r for r in sound if r.step <= new.step]
    latest = [r for i, r in enumerate(passed) if all(r.step != s.step for s in passed[i + 1 :])]
    newest = latest[-keep:] if keep else latest
    milestones = [r for r in latest if keep_every and r.step % keep_every == 0]
    loadable = [r for r in sound if r.loadable]
    unjudged = set(records) - set(passed)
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
        self.identity, self.known_runs = {}, set()
        self.layers = nn.ParameterDict({k: torch.tensor(v) for k, v in PRETRAINED.items()})
        self.layers["a"].requires_grad_(False)
        self.model = nn.ModuleDict({"first": self.layers})

    def teardown(self):
        self.stack.close()

    @initialize(options=OPTIONS, mount=st.sampled_from(["disk", "gcsfuse", "mountpoint"]))
    def start(self, options, mount):
        self.stack.enter_context(mounted(mount))
        self.reopen(options, new_process=True)

    @rule(options=OPTIONS, new_process=st.booleans())
    def reopen(self, options, new_process):
        if new_process:
            _store._known_runs.clear()
            self.known_runs.clear()
        self.options, self.run = options, None
        objects = {"box": self.box, "model": self.model}
        self.checkpointer = Checkpointer(self.directory, objects, **options)

    @rule(options=OPTIONS)
    def start_over_without_restoring(self, options):
        self.reopen(options, new_process=True)
        self.step = 0

    @rule(name=st.sampled_from(list(PRETRAINED)), then_freeze=st.booleans())
    def train(self, name, then_freeze):
        if self.records:  # What an empty folder starts with counts as pretrained.
            self.layers[name].requires_grad_(not then_freeze).data.fill_(len(self.identity))

    @rule(prefix=st.sampled_from(["first", "second"]))
    def rename(self, prefix):
        self.model.clear()
        self.model[prefix] = self.layers

    @rule(advance=st.integers(0, 2), metric=METRICS, loadable=st.sampled_from([True, True, False]))
    def save(self, advance, metric, loadable):
        new = self.next_record(advance, metric, loadable)
        self.write(new)
        self.join(new.run)
        assert self.survivors(new) == to_keep(self.records, new)
        self.records = [r for r in [*self.records, new] if r in self.survivors(new)]
        assert names(self.directory) == [record.path.name for record in self.records]
        if loadable:
            stored = {k.split(".")[1]: v.item() for k, v in export_weights(new.path).items()}
            assert PRETRAINED | stored == new.weights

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
        if how == "kill" or self.run is None:
            self.reopen(self.options, new_process=True)
        survivors = self.survivors(new)
        if returned or new in survivors:
            assert survivors >= to_keep(self.records, new)
        else:
            assert survivors == set(self.records)
        self.records = [r for r in [*self.records, new] if r in survivors]

    @rule(index=INDICES, name=st.sampled_from(["rank-0.pt", "manifest.json"]))
    def damage(self, index, name):
        if self.records and (record := self.records[index % len(self.records)]).damage is None:
            path = record.path / name
            flip_bit(path, max(path.read_bytes().find(MARKER.numpy().tobytes()), 5))
            record.damage = name

    @rule(
        index=INDICES,
        read_error_at=st.none() | st.integers(0, 25),
        error=st.sampled_from([errno.EIO, errno.ENOENT]),
    )
    def restore_or_go_back(self, index, read_error_at, error):
        choices = [None, "best", *(r.step for r in self.records)]
        which = choices[index % len(choices)]
        if which == "best":
            unknown = [r for r in self.records if r.damage == "manifest.json"]
            known = [r for r in self.records if r not in unknown]
            line = unknown + ranked(known, self.retention()["best"] or "min")
        else:
            line = [r for r in reversed(self.records) if which in (None, r.step)]
        first = next((record for record in line if record.damage is None), None)
        if first is not None:
            expected = first.step if first.loadable else pickle.UnpicklingError
        else:
            expected = DamagedCheckpointError if line else which and FileNotFoundError

        is_undirected = which == "best" and self.retention()["best"] is None
        if is_undirected and ranked(known, "min")[:1] != ranked(known, "max")[:1]:
            expected, line, first = ValueError, [], None

        if read_error_at is not None:
            with Disk(self.directory, read_error_at, error=error, reads=True).watching():
                outcome = self.outcome_of_restore(which, first)
            assert outcome in (expected, OSError, FileNotFoundError)
        assert self.outcome_of_restore(which, first) == expected
        for record in line[: line.index(first)] if first else line:
            record.failed_verification = True
        if isinstance(expected, int):
            self.step = expected
            self.join(first.run)

    def outcome_of_restore(self, which, record):
        self.box.state = "untouched"
        if record is not None:  # A script first builds its model, with the pretrained weights.
            self.rename(record.prefix)
            self.layers.load_state_dict({k: torch.tensor(v) for k, v in PRETRAINED.items()})
        before = self.weights()
        try:
            step = self.checkpointer.restore(which)
        except (OSError, ValueError, DamagedCheckpointError, pickle.UnpicklingError) as error:
            assert (self.box.state, self.weights()) == ("untouched", before)
            return type(error)
        if step is not None:
            assert (self.box.state[0], self.weights()) == (self.identity[record], record.weights)
        return step

    def weights(self):
        return {name: value.item() for name, value in self.layers.items()}

    def newest_readable(self):
        return next((r for r in reversed(self.records) if r.damage != "manifest.json"), None)

    def retention(self):
        newest, unknown = self.newest_readable(), dict.fromkeys(DEFAULTS)
        recorded = newest.retention if newest else unknown if self.records else DEFAULTS
        return {key: self.options.get(key, value) for key, value in recorded.items()}

    def join(self, run):
        self.run = run
        self.known_runs.add(run)

    def next_record(self, advance, metric, loadable):
        self.step += advance
        newest = self.newest_readable()
        goes_on = newest and newest.run in self.known_runs and newest.step < self.step
        run = self.run or (newest.run if goes_on else object())
        [prefix] = self.model
        record = Record(self.step, metric, loadable, run, self.retention(), prefix, self.weights())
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


TestHistory = pytest.mark.slow(History.TestCase)
TestHistory.settings = settings(
    max_examples=int(os.environ.get("CHECKPOINT_HISTORIES", 25)), stateful_step_count=30
)
