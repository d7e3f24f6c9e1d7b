"""Dividing a global batch among devices and steps."""

from collections.abc import Sized
from fractions import Fraction

from pyutils._core.checks import check_int, check_number
from pyutils._core.ranks import get_world_size


def get_effective_num_gpus(local_rank: int, n_gpu: int) -> int:
    """Count the devices that share a batch.

    Args:
        local_rank: -1 in a single process.
        n_gpu: That process's GPUs.

    Returns:
        ``n_gpu`` in a single process, and else the world size.

    Example:
        >>> pyutils.get_effective_num_gpus(-1, 4)
        4
    """
    return n_gpu if local_rank == -1 else get_world_size()


def get_effective_batch_size(
    batch_size: int, local_rank: int, n_gpu: int, gradient_accumulation_steps: int = 1
) -> int:
    """Divide a batch among devices and micro-batches.

    Args:
        batch_size: The samples in one optimizer step.
        local_rank: As for `get_effective_num_gpus`.
        n_gpu: Likewise. No GPU counts as one device.
        gradient_accumulation_steps: The micro-batches in one optimizer step.

    Returns:
        The samples in one device's forward pass, rounded down. If that is 0, it raises.

    Example:
        >>> pyutils.get_effective_batch_size(64, -1, 4, gradient_accumulation_steps=2)
        8
    """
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
    """Count a run's optimizer steps.

    Args:
        dataset: Anything with a length.
        batch_size: The samples in one optimizer step.
        num_train_epochs: It need not be whole.

    Returns:
        ``len(dataset) * num_train_epochs / batch_size``, computed exactly and rounded down.

    Example:
        >>> pyutils.get_num_train_optimization_steps(range(100), 8, 2)
        25
    """
    batch_size = check_int("batch_size", batch_size, minimum=1)
    check_number("num_train_epochs", num_train_epochs, 0)
    # By way of text, 0.29 epochs are 29/100 and not the float just below.
    return len(dataset) * Fraction(str(num_train_epochs)) // batch_size
