"""The losses as modules."""

import torch
from torch import Tensor, nn

from pyutils._core.checks import INT64_MAX, check_choice, check_int, check_number
from pyutils.loss import _arguments as checks
from pyutils.loss._functions import cross_entropy


def _check_settings(weight: Tensor | None, inplace_backward: bool) -> None:
    check_choice("inplace_backward", inplace_backward, (False, True))
    if weight is not None:
        checks.check_floating("weight", weight)
        if weight.dim() != 1:
            raise ValueError(f"weight must be 1-D, got shape {tuple(weight.shape)}")


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """``nn.CrossEntropyLoss`` on the fused kernels, with torch's attributes and state dict.

    Its ``forward`` also takes the ``token_weight`` and ``normalizer`` of ``cross_entropy``.

    Args:
        weight, size_average, ignore_index, reduce, reduction, label_smoothing: As in torch.
        class_dim, z_loss, softcap, skip_masked, dtype, inplace_backward: As in ``cross_entropy``.

    Example:
        >>> pyutils.CrossEntropyLoss(class_dim=-1)(torch.zeros(2, 3, 10), torch.ones(2, 3).long())
        tensor(2.3026)
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        class_dim: int = 1,
        z_loss: float = 0.0,
        softcap: float | None = None,
        skip_masked: bool = False,
        dtype: torch.dtype | None = None,
        inplace_backward: bool = False,
    ) -> None:
        _check_settings(weight, inplace_backward)
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        checks.check_options(
            ignore_index, self.reduction, label_smoothing, z_loss, softcap, dtype, skip_masked
        )
        self.class_dim = check_int("class_dim", class_dim, -INT64_MAX)
        self.z_loss = z_loss
        self.softcap = softcap
        self.skip_masked = skip_masked
        self.dtype = dtype
        self.inplace_backward = inplace_backward

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            class_dim=self.class_dim,
            token_weight=token_weight,
            normalizer=normalizer,
            z_loss=self.z_loss,
            softcap=self.softcap,
            skip_masked=self.skip_masked,
            dtype=self.dtype,
            inplace_backward=self.inplace_backward,
        )


class LabelSmoothingCrossEntropy(nn.Module):
    """``cross_entropy`` as a module, for logits whose last dimension holds the classes.

    Its state dict is empty, and its ``forward`` also takes ``token_weight`` and ``normalizer``.

    Args:
        smoothing: The label smoothing, in [0, 1). It can be assigned later.
        weight, ignore_index, reduction, z_loss, softcap: As in ``cross_entropy``.
        skip_masked, dtype, inplace_backward: Likewise.

    Example:
        >>> pyutils.LabelSmoothingCrossEntropy(0.1)(torch.tensor([[1.0, 2, 3]]), torch.tensor([2]))
        tensor(0.5076)
    """

    weight: Tensor | None
    skip_masked = False  # for modules that were saved before it existed

    def __init__(
        self,
        smoothing: float = 0.1,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        z_loss: float = 0.0,
        softcap: float | None = None,
        skip_masked: bool = False,
        dtype: torch.dtype | None = None,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__()
        self.smoothing = smoothing
        checks.check_options(
            ignore_index, reduction, smoothing, z_loss, softcap, dtype, skip_masked
        )
        _check_settings(weight, inplace_backward)
        # It follows the module between devices, but is configuration rather than state.
        self.register_buffer("weight", weight, persistent=False)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.z_loss = z_loss
        self.softcap = softcap
        self.skip_masked = skip_masked
        self.dtype = dtype
        self.inplace_backward = inplace_backward

    @property
    def smoothing(self) -> float:
        return self._smoothing

    @smoothing.setter
    def smoothing(self, value: float) -> None:
        self._smoothing = check_number("smoothing", value, 0, 1, exclude=1)

    @property
    def confidence(self) -> float:
        """``1 - smoothing``. Assigning to either changes both."""
        return 1.0 - self._smoothing

    @confidence.setter
    def confidence(self, value: float) -> None:
        if value != self.confidence:
            self.smoothing = 1.0 - check_number("confidence", value, 0, 1, exclude=0)

    def forward(
        self,
        x: Tensor,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Tensor:
        return cross_entropy(
            x,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self._smoothing,
            class_dim=-1,
            token_weight=token_weight,
            normalizer=normalizer,
            z_loss=self.z_loss,
            softcap=self.softcap,
            skip_masked=self.skip_masked,
            dtype=self.dtype,
            inplace_backward=self.inplace_backward,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(label smoothing: {self.smoothing})"
