"""Resuming a stateful ``DataLoader`` without disturbing the random state."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from pyutils._core.random_state import get_random_state, set_random_state


def generator_state(loader: DataLoader) -> torch.Tensor | None:
    return None if loader.generator is None else loader.generator.get_state()


def resume_loader(loader: Any, state: Any, generator: torch.Tensor | None) -> None:
    """Load a loader's position, and hide the draws that its next iterator makes.

    Making an iterator draws a seed for the workers. The interrupted run had made this one before
    it saved, so drawing again would shift every later dropout mask. The iterator cannot simply be
    made here, because the caller has yet to call ``sampler.set_epoch``.
    """

    def get_iterator_once() -> Any:
        del loader._get_iterator
        random_state = get_random_state()
        try:
            iterator = loader._get_iterator()
            if getattr(iterator, "_finished", False):
                # Else StatefulDistributedSampler applies this position to the next epoch, which
                # is then empty.
                next(iterator, None)
            return iterator
        finally:
            set_random_state(random_state)
            if generator is not None and loader.generator is not None:
                loader.generator.set_state(generator)

    loader.load_state_dict(state)
    loader._get_iterator = get_iterator_once
