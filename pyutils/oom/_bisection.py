"""The search for the largest size that fits: double until one fails, then bisect."""


class Interval:
    """Two integer bounds, either of which may be unknown. ``len`` counts the known ones.

    Args:
        left: In a search, the largest size that passed.
        right: The smallest that failed.

    Example:
        >>> pyutils.Interval(2, 9).middle
        5
    """

    def __init__(self, left: int | None = None, right: int | None = None) -> None:
        self.left = left
        self.right = right

    @property
    def middle(self) -> int | None:
        """The midpoint, rounded down, or None unless both bounds are known."""
        if self.left is None or self.right is None:
            return None
        return (self.left + self.right) // 2

    def __len__(self) -> int:
        return 2 - [self.left, self.right].count(None)

    def __repr__(self) -> str:
        return f"Interval(left={self.left}, right={self.right})"


def narrow(bounds: Interval, size: int, passed: bool, limit: int) -> int | None:
    """Record a trial in ``bounds``, and return the next size to try or None when done.

    ``bounds.left`` is the largest size that passed, 0 at first, and ends as the answer.
    ``bounds.right`` is the smallest that failed.
    """
    if passed:
        bounds.left = size
    else:
        bounds.right = size
    following = min(2 * size, limit) if bounds.right is None else bounds.middle
    return None if following == bounds.left else following
