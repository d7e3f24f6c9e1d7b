"""Distillation from a teacher's logits."""

import torch
from torch import Tensor

from pyutils._core.checks import check_number
from pyutils.loss import _arguments as checks
from pyutils.ops.autograd import has_derivative
from pyutils.ops.distillation import distillation
from pyutils.ops.distillation_fallback import DistillationOptions
from pyutils.ops.logits import reduce


def distillation_loss(
    input: Tensor,
    teacher: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    teacher_temperature: float | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    token_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The divergence between the softmax ``p`` of a student's logits and ``t`` of a teacher's.

    Args:
        input: The student's logits, with the classes last.
        teacher: Logits of the same shape, in any floating dtype. They get no gradient.
        beta: 0 gives KL(t‖p), and 1 KL(p‖t). Between them it is the Jensen-Shannon divergence
            ``beta KL(t‖M) + (1 - beta) KL(p‖M)``, where ``M = beta t + (1 - beta) p``.
        temperature: Divides the student's logits. The loss is not multiplied by its square.
        teacher_temperature: Divides the teacher's. By default it is ``temperature``.
        softcap: First replaces the student's logits with ``softcap * tanh(logits / softcap)``.
        teacher_softcap: The same for the teacher's. By default there is none.
        token_weight: Scales each row's loss and its share of the mean. A row at 0 is skipped.
        normalizer: Replaces the mean's denominator.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``, over the rows.

    Returns:
        The loss in float32, or in float64 if the student's logits are.

    Example:
        >>> student, teacher = torch.tensor([2.0, 1, 0, -1]), torch.tensor([0.0, 2, 0, 1])
        >>> pyutils.distillation_loss(student, teacher, beta=0.5)
        tensor(0.2064)
    """
    options = check_options(beta, temperature, teacher_temperature, softcap, teacher_softcap)
    checks.check_floating("input", input)
    checks.check_floating("teacher", teacher)
    checks.check_on_device("teacher", teacher, input)
    rows, classes = input.shape[:-1], input.shape[-1]
    if teacher.shape[:-1] != rows:
        raise ValueError(f"teacher has shape {tuple(teacher.shape)}, input {tuple(input.shape)}")
    if teacher.shape[-1] != classes:
        fewer = min(classes, teacher.shape[-1])
        raise ValueError(
            f"input has {classes} classes, and teacher {teacher.shape[-1]}. If the rest is "
            f"padding, pass input[..., :{fewer}] and teacher[..., :{fewer}]: neither is copied."
        )
    how = checks.check_reduction(reduction)
    weights = checks.check_weights(None, token_weight, normalizer, input, rows, classes, how)
    weight = weights.tokens
    skips = None if weight is None or has_derivative(weight) else weight
    losses = distillation(input, teacher.detach(), skips, options)
    return reduce(losses, torch.ones_like(losses), weights, how)


def check_options(
    beta: float,
    temperature: float,
    teacher_temperature: float | None,
    softcap: float | None,
    teacher_softcap: float | None,
) -> DistillationOptions:
    def divisor(name: str, value: float | None, default: float) -> float:
        return default if value is None else checks.check_divisor(name, value)

    temperature = checks.check_divisor("temperature", temperature)
    return DistillationOptions(
        check_number("beta", beta, 0, 1),
        temperature,
        divisor("teacher_temperature", teacher_temperature, temperature),
        divisor("softcap", softcap, 0.0),
        divisor("teacher_softcap", teacher_softcap, 0.0),
    )
