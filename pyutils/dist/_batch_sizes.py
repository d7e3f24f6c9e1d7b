"""Dividing a global batch among devices and steps."""

from collections.abc import Sized
from fractions import Fraction

from pyutils._core.checks import check_int, check_number
from pyutils._core.ranks import get_world_size


def get_effective_num_gpus(local_rank: int, n_gpu: int) -> int:
    """Return ``n_gpu`` in a single process (``local_rank`` -1), and else the world size."""
    return n_gpu if local_rank == -1 else get_world_size()


def get_effective_batch_size(
    batch_size: int, local_rank: int, n_gpu: int, gradient_accumulation_steps: int = 1
) -> int:
    """Return how many samples one device takes in one forward pass, rounded down."""
    steps = check_int("gradient_accumulation_steps", gradient_accumulation_steps, minimum=1)
    devices = max(1, get_effective_num_gpus(local_rank, n_gpu))
    if batch_size < steps * devices:
        raise ValueError(
            f"batch_size {batch_size} is too small to share among {devices} device(s) "
            f"and gradient_accumulation_steps={steps}"
        )
    return int(batch_size // (steps * devices))


def get_num_train_optimization_steps(
    dataset: Sized, batch_size: int, num_train_epochs: float
) -> int:
    """Return ``len(dataset) * num_train_epochs / batch_size``, rounded down once."""
    batch_size = check_int("batch_size", batch_size, minimum=1)
    check_number("num_train_epochs", num_train_epochs, 0)
    # By way of text, 0.29 epochs are 29/100 and not the float just below.
    return len(dataset) * Fraction(str(num_train_epochs)) // batch_size
