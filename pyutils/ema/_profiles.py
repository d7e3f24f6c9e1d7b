"""The maths of post-hoc EMA (Karras et al., 2024).

The average at time ``t`` with exponent ``g`` gives the weights of time ``s`` a share that goes as
``s ** g``. That profile's width, ``sigma_rel``, is its standard deviation over ``t``.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyutils._core.checks import check_number

# That of the equal-weight mean, 12 ** -0.5, rounded up so that any way to compute it passes.
WIDEST = 0.288675134594813


class Profile(NamedTuple):
    time: float
    exponent: float


def check_width(name: str, sigma_rel: float) -> float:
    return check_number(name, sigma_rel, 0, WIDEST, exclude=0)


def exponent_of(sigma_rel: float) -> float:
    """Solve ``sigma_rel ** 2 = (g + 1) / ((g + 2) ** 2 * (g + 3))`` for the largest ``g``."""
    # As a cubic in g * sigma_rel, whose coefficients stay near 1 for any width.
    s = sigma_rel
    roots = np.roots([1, 7 * s, 16 * s**2 - 1, 12 * s**3 - s])
    return max(0.0, float(roots.real.max()) / s)


def fit(
    stored: Sequence[Profile], wanted: Profile, noise: float = 0.0
) -> tuple[list[float], float]:
    """The mix of ``stored`` that comes closest to ``wanted``, and its relative error.

    ``noise`` is the rounding in each stored average, on the scale of that error. The exact fit of
    similar profiles has shares in the thousands, which would multiply it.
    """
    profiles = np.array([*stored, wanted], dtype=np.float64)
    products = _inner_products(profiles[:, 0], profiles[:, 1])
    between, against, own = products[:-1, :-1], products[:-1, -1], products[-1, -1]
    # A unit diagonal keeps early times and narrow widths from swamping the rest.
    scale = between.diagonal() ** -0.5
    system = between * np.outer(scale, scale)
    system[np.diag_indices_from(system)] += own * (noise * scale) ** 2
    shares = scale * np.linalg.solve(system, against * scale)
    if not shares.sum() > 0:
        raise ValueError(f"no snapshot is near enough to time {wanted.time:g} to tell anything")
    shares /= shares.sum()
    residual = shares @ between @ shares - 2 * shares @ against + own
    return shares.tolist(), float(np.sqrt(max(residual, 0) / own))


def _inner_products(times: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    overlap = np.minimum.outer(times, times)
    power = exponents[:, None] + 1
    heights = power * (overlap / times[:, None]) ** power
    return heights * heights.T / (power + power.T - 1) / overlap
