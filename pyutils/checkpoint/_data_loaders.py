"""Resuming a stateful ``DataLoader`` without disturbing the random state."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from pyutils._core.random_state import get_random_state, set_random_state
from pyutils._core.torch_compat import ITERATOR_FINISHED, MAKE_ITERATOR


def has_no_state(loader: DataLoader) -> bool:
    # accelerate's loader has the two methods whether or not the one inside it does.
    return not hasattr(_inner(loader), "state_dict")


def generator_state(loader: DataLoader) -> torch.Tensor | None:
    return None if loader.generator is None else loader.generator.get_state()


def resume_loader(loader: Any, state: Any, generator: torch.Tensor | None) -> None:
    """Load a loader's position, and hide the draws that its next iterator makes.

    Making an iterator draws a seed for the workers. The interrupted run had made this one before
    it saved, so drawing again would shift every later dropout mask. The iterator cannot simply be
    made here, because the caller has yet to call ``sampler.set_epoch``.
    """
    loader.load_state_dict(state)
    if (method := MAKE_ITERATOR) is None or _inner(loader) is not loader:
        return

    def make_iterator_once() -> Any:
        delattr(loader, method)
        random_state = get_random_state()
        try:
            iterator = getattr(loader, method)()
            if getattr(iterator, ITERATOR_FINISHED, False):
                # Else StatefulDistributedSampler applies this position to the next epoch, which
                # is then empty.
                next(iterator, None)
            return iterator
        finally:
            set_random_state(random_state)
            if generator is not None and loader.generator is not None:
                loader.generator.set_state(generator)

    setattr(loader, method, make_iterator_once)


def loads_lazily(loader: DataLoader) -> bool:
    """Return whether it is torchdata's, which only keeps a state for its next iterator.

    Asking such a loader for its state would start its workers.
    """
    return hasattr(loader, "next_iter_state")


def undo_attributes(loader: DataLoader) -> Callable[[], None]:
    attributes = vars(_inner(loader))
    before = dict(attributes)

    def undo() -> None:
        attributes.clear()
        attributes.update(before)

    return undo


def why_inexact(loader: DataLoader) -> str | None:
    """Return why a run with this loader may not repeat exactly, where that can be seen."""
    if _inner(loader) is not loader:
        return "accelerate prepared it, so its shuffling and the random state can differ"
    if loader.persistent_workers and not hasattr(loader.dataset, "state_dict"):
        return (
            "its persistent workers start with a new random state, so any random transforms will "
            "differ. Seed them from the sample's index, or give the dataset a state_dict"
        )
    if MAKE_ITERATOR is None:
        return "in this version of torch, starting it again shifts the random state"
    return None


def _inner(loader: DataLoader) -> Any:
    """Return the loader inside accelerate's, or else the loader itself."""
    return vars(loader)["base_dataloader"] if "use_stateful_dataloader" in vars(loader) else loader
