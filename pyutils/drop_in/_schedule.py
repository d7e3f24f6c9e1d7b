"""A learning rate or weight decay for each step of a run."""

import numpy as np

from pyutils._core.checks import check_int, check_number


def cosine_scheduler(
    base_value: float,
    final_value: float,
    epochs: int,
    niter_per_ep: int,
    warmup_epochs: float = 0,
    start_warmup_value: float = 0,
    warmup_steps: int = -1,
) -> np.ndarray:
    """Return ``epochs * niter_per_ep`` float64 values: a linear warm-up, then half a cosine.

    The warm-up includes both of its ends. It lasts ``warmup_steps`` if that is positive, and else
    ``warmup_epochs``. The cosine would reach ``final_value`` one step after the last.
    """
    steps = check_int("epochs", epochs, 0) * check_int("niter_per_ep", niter_per_ep, 0)
    if warmup_steps > 0:
        warmup = check_int("warmup_steps", warmup_steps, 1)
    else:
        warmup = round(check_number("warmup_epochs", warmup_epochs, 0) * niter_per_ep)
    if warmup > steps:
        raise ValueError(
            f"the warm-up of {warmup} steps is longer than the run of {steps}: "
            "lower warmup_epochs or warmup_steps"
        )
    base, final = float(base_value), float(final_value)
    angles = np.pi * np.arange(steps - warmup) / max(steps - warmup, 1)
    decay = final + 0.5 * (base - final) * (1 + np.cos(angles))
    return np.concatenate([np.linspace(float(start_warmup_value), base, warmup), decay])
