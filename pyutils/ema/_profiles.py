"""The maths of post-hoc EMA (Karras et al., 2024).

The average at time ``t`` with exponent ``g`` gives the weights of time ``s`` a share that goes as
``s ** g``. That profile's width, ``sigma_rel``, is its standard deviation over ``t``.
"""

from collections.abc import Sequence

import numpy as np

from pyutils._core.checks import check_number

# That of the equal-weight mean, 12 ** -0.5, rounded up so that any way to compute it passes.
WIDEST = 0.288675134594813


def check_width(name: str, sigma_rel: float) -> float:
    return check_number(name, sigma_rel, 0, WIDEST, exclude=0)


def exponent_of(sigma_rel: float) -> float:
    """Solve ``sigma_rel ** 2 = (g + 1) / ((g + 2) ** 2 * (g + 3))`` for the largest ``g``."""
    # As a cubic in g * sigma_rel, whose coefficients stay near 1 for any width.
    s = sigma_rel
    roots = np.roots([1, 7 * s, 16 * s**2 - 1, 12 * s**3 - s])
    return max(0.0, float(roots.real.max()) / s)


def fit(
    times: Sequence[float], widths: Sequence[float], time: float, width: float, noise: float = 0.0
) -> tuple[list[list[float]], float]:
    """The shares, by time and width, whose mix is nearest to a profile, and its relative error.

    ``noise`` is the rounding in each stored average, on the scale of that error. The exact fit of
    similar profiles has shares in the thousands, which would multiply it.

    Between two snapshots, all later profiles of one width have the same shape. So the unknowns
    are each interval's ``totals`` of those shapes, which only the damping ties to the next
    interval's. That makes the system block tridiagonal.
    """
    a, b = np.array([exponent_of(each) + 1 for each in widths]), exponent_of(width) + 1
    ends = np.array(times, dtype=np.float64)[:, None]
    starts = np.vstack([0, ends[:-1]])
    carried = (starts / ends) ** a  # the part of a profile that lies before its last interval

    def overlap(until: np.ndarray) -> np.ndarray:
        until = np.minimum(until, time)
        return a * b / (a + b - 1) * (until / ends) ** a * (until / time) ** (b - 1) / time

    powers = a[:, None] + a - 1
    between = np.outer(a, a) / powers * (1 - (starts / ends)[..., None] ** powers) / ends[..., None]
    against = overlap(ends) - overlap(starts) * (starts > 0)
    own = b * b / (2 * b - 1) / time

    damping = own * noise**2
    blocks = between + damping * np.eye(len(a)) * (1 + carried**2)[:, None]
    links, totals = damping * carried, against.copy()
    for i in range(1, len(ends)):
        step = np.linalg.solve(blocks[i - 1], np.diag(links[i])).T
        blocks[i] -= step * links[i]
        totals[i] += step @ totals[i - 1]
    shares, later = np.zeros_like(totals), np.zeros_like(a)
    for i in reversed(range(len(ends))):
        totals[i] = np.linalg.solve(blocks[i], totals[i] + damping * later)
        shares[i], later = totals[i] - later, carried[i] * totals[i]

    if not (whole := shares.sum()) > 0:
        raise ValueError(f"no snapshot is near enough to time {time:g} to tell anything")
    totals /= whole
    residual = np.einsum("ik,ikl,il", totals, between, totals) - 2 * np.vdot(totals, against) + own
    return (shares / whole).tolist(), float(np.sqrt(max(residual, 0) / own))
