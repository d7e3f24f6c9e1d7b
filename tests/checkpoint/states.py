"""Small objects to checkpoint, whose state shows which step it is from."""

from unittest import mock

import torch

from pyutils import Checkpointer
from pyutils.checkpoint import _tensors


class Box:
    """Holds any state."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Run:
    """Two objects that are filled with the step, so that a mixture of two steps would show."""

    def __init__(self, directory, size=1000, **options):
        self.model = torch.nn.Linear(size, 1, bias=False)
        self.box = Box()
        self.fill(-1)
        objects = {"model": self.model, "box": self.box}
        self.checkpointer = Checkpointer(directory, objects, **options)

    def fill(self, step):
        torch.nn.init.constant_(self.model.weight, step)
        self.box.state = {"step": step}

    def save(self, *steps, metric=None):
        for step in steps:
            self.fill(step)
            self.checkpointer.save(step, metric=metric)
        return self

    def restore(self, *which):
        step = self.checkpointer.restore(*which)
        assert self.holds(-1 if step is None else step)
        return step

    def holds(self, step):
        return self.box.state == {"step": step} and bool((self.model.weight == step).all())


def saved(directory):
    """Return the finished checkpoints, oldest first."""
    return sorted(path for path in directory.glob("save-*") if not path.suffix)


def listed(directory):
    """Return the steps that `Checkpointer` takes for finished, oldest first."""
    return [checkpoint.step for checkpoint in Checkpointer(directory, {}).checkpoints()]


def steps(directory):
    return [int(path.name.split("-")[-1]) for path in saved(directory)]


def cpu_as_gpu(allocate=lambda size: torch.empty(size, dtype=torch.uint8)):
    """Send CPU tensors down the paths of those on a GPU, with ordinary memory for pinned."""
    return mock.patch.multiple(_tensors, is_on_gpu=_tensors.is_dense, _pinned_bytes=allocate)
