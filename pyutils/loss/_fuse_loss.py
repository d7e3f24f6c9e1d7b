"""`fuse_loss` and its handle."""

import functools
import weakref

import torch
from torch import nn

from pyutils.loss import _trainer
from pyutils.loss._arguments import TokenStats
from pyutils.loss._fusion import HEAD_UNUSED, Fusion, witness
from pyutils.loss._head import find_owner
from pyutils.loss._linear import linear_token_stats
from pyutils.loss._wrapping import find_fusion, unwrap_forward


class FusedLossHandle:
    """What `fuse_loss` returns. It does not keep the model alive."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def remove(self) -> None:
        """Give the model its own loss back."""
        if (model := self._model()) is not None:
            unwrap_forward(model)

    def token_stats(self) -> TokenStats:
        """Compute the last fused step's statistics. Call it before the optimizer's step.

        Returns:
            Detached ``(log_prob, entropy, prediction)``, with an entry for each position that the
            loss was given. One with no label has 0, 0 and -1.
        """
        model = self._model()
        fusion = None if model is None else find_fusion(model)
        if fusion is None or fusion.last_step is None:
            raise RuntimeError("token_stats needs a fused step, and the model's last was not one")
        (hidden, weight, bias, target), options, autocast_dtype, shape, row = fusion.last_step
        if not weight.untyped_storage().nbytes():
            raise RuntimeError("FSDP has freed the head's weight: call token_stats before backward")
        if not torch.allclose(witness(weight, target), row, 0, 0, equal_nan=True):
            raise RuntimeError("the head has changed: call token_stats before the optimizer's step")
        with torch.autocast(weight.device.type, autocast_dtype, enabled=autocast_dtype is not None):
            stats = linear_token_stats(hidden, weight, target, linear_bias=bias, **options)
        return TokenStats(*(each.view(shape) for each in stats))


def fuse_loss(
    model: nn.Module,
    *,
    head: nn.Module | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> FusedLossHandle:
    """Make a model compute its head and its cross-entropy together, by ``linear_cross_entropy``.

    A call with gradients on is fused if the head's output reaches a cross-entropy inside it. Any
    logits that it returns are then None. A model that cannot be fused gives the right loss, and
    warns once. If the options cannot apply, the first step raises. A second call replaces them.

    Args:
        model: Any module, alone or inside wrappers such as PEFT's or DDP.
        head: The ``nn.Linear`` that makes the logits. By default, transformers' own.
        label_smoothing: As in ``cross_entropy``. Use it in place of ``Trainer``'s.
        z_loss: Adds this times the square of each token's log-sum-exp, where gradients are on.

    Returns:
        A handle with ``remove()`` and ``token_stats()``.

    Example:
        >>> class Model(nn.Linear):
        ...     def forward(self, x, target):
        ...         return nn.functional.cross_entropy(self.head(super().forward(x)), target)
        >>> model = Model(4, 16)
        >>> model.head = nn.Linear(16, 1000)
        >>> handle = pyutils.fuse_loss(model, head=model.head, label_smoothing=0.1)
        >>> model(torch.randn(8, 4), torch.randint(1000, (8,))).backward()
        >>> handle.token_stats().entropy.shape
        torch.Size([8])
    """
    fusion = Fusion(model, head, label_smoothing, z_loss)
    owner = find_owner(model, fusion.is_transformers)
    fusion.install(owner)
    _trainer.extend()
    weight = getattr(owner.get_submodule(fusion.head_name), "weight", None)
    if (label_smoothing or z_loss) and getattr(weight, "requires_grad", False):
        weight.register_hook(functools.partial(_check_options, weakref.ref(owner)))  # type: ignore[union-attr]
    return FusedLossHandle(owner)


def _check_options(reference: weakref.ref[nn.Module], grad: torch.Tensor) -> None:
    """Catches a loop that trains the head without ever calling the model's ``forward``."""
    if (model := reference()) is not None and (fusion := find_fusion(model)) is not None:
        fusion.check(type(model).__name__, HEAD_UNUSED)
