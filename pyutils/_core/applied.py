"""Reaching a model's trained weights while an average stands in for them."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class Applicable:
    """Something that can put other values into a model's weights for a while."""

    def _unapplied(self) -> AbstractContextManager[object]:
        """A block in which the model has its own weights, whether or not this is applied."""
        raise NotImplementedError


@contextmanager
def trained_weights(objects: Iterable[object]) -> Iterator[None]:
    """Take every applied average among ``objects`` out of its model for the length of a block."""
    with ExitStack() as stack:
        for candidate in objects:
            if isinstance(candidate, Applicable):
                stack.enter_context(candidate._unapplied())
        yield
