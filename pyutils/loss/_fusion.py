"""Running a model with its head deferred, and its cross-entropy replaced."""

import collections
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyutils._core import torch_compat
from pyutils._core.checks import check_number
from pyutils._core.nested import leaves, map_nested
from pyutils._core.warnings import warn
from pyutils.loss._deferred import Logits, real
from pyutils.loss._functions import cross_entropy
from pyutils.loss._head import Interceptor, find_head_name, find_owner
from pyutils.loss._linear import linear_cross_entropy
from pyutils.loss._projection import Projection
from pyutils.loss._wrapping import unwrap_forward, wrap_forward

FEWEST_LOGITS = 2**22
_NO_LOSS = (
    "it computes no cross-entropy of its head's output. The loss must be computed inside its "
    "forward, so give it the labels, which Trainer's label_smoothing_factor and compute_loss_func "
    "take away"
)
HEAD_UNUSED = "its head is not called through its forward, as under TRL, which has its own"


class Fusion:
    """The options of a fused model, and what its calls have done.

    With ``quiet`` it never warns, nor raises because the options did not apply.
    """

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        quiet: bool = False,
    ) -> None:
        self.label_smoothing = check_number("label_smoothing", label_smoothing, 0, 1)
        self.z_loss = check_number("z_loss", z_loss, 0)
        self.quiet = quiet
        self.is_transformers = head is None
        # By name, since resizing, adapters and copying replace the layer.
        self.head_name = find_head_name(find_owner(model, self.is_transformers), head)
        # Runs on the model's output inside the call, where the logits are still deferred.
        self.epilogue: Callable[[Any], Any] | None = None
        # Whether nothing will read the logits of a call without gradients.
        self.loss_only = False
        # Calls with gradients, by the reason why they were not fused. None counts the others.
        self.outcomes: collections.Counter[str | None] = collections.Counter()
        self.has_reached_loss = False
        self.last_step: tuple[Any, ...] | None = None
        self._needs_logits = False
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"last_step": None, "has_reached_loss": False}

    def install(self, model: nn.Module) -> None:
        wrap_forward(find_owner(model, self.is_transformers), self)

    def remove(self, model: nn.Module) -> None:
        self.last_step = None
        unwrap_forward(find_owner(model, self.is_transformers))

    def run(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        training = torch.is_grad_enabled()
        if not (training or self.loss_only or self.label_smoothing or self.epilogue):
            return forward(*args, **kwargs)
        head = Interceptor(model, self.head_name, self._cross_entropy, training or self.loss_only)
        head.intercept()
        try:
            output = forward(*args, **kwargs)
            output = output if self.epilogue is None else self.epilogue(output)
            output = _for_the_caller(output) if head.calls else output
            for call in head.calls:
                call.close()
        finally:
            head.restore()
        if training:
            self._record(type(model).__name__, head, output)
        return output

    def _cross_entropy(
        self,
        input: Logits,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        if label_smoothing and self.label_smoothing:
            raise ValueError(
                f"label_smoothing is given twice: {label_smoothing} in the model's own loss, and "
                f"{self.label_smoothing} to fuse_loss"
            )
        if size_average is not None or reduce is not None:
            reduction = nn.CrossEntropyLoss(size_average=size_average, reduce=reduce).reduction
        options: dict[str, Any] = {
            "weight": weight,
            "ignore_index": ignore_index,
            "reduction": reduction,
            "label_smoothing": label_smoothing or self.label_smoothing,
            # A regulariser, which would spoil the perplexity of an evaluation.
            "z_loss": self.z_loss if torch.is_grad_enabled() else 0.0,
        }
        call, logits, target = input.call, input.projection, real(target)
        self.last_step = None
        if logits is not None and not _is_index_loss(logits, target):
            call.other_use = call.other_use or "has a loss that is not over class indices"
        if logits is None or call.other_use or call.is_computed or self._needs_logits:
            return cross_entropy(real(input), target, **options)

        widens = torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64
        # c tanh(s x) is the softcap, at |c|, of c s x.
        softcap = None if logits.cap is None else abs(logits.cap)
        logits = logits.times(logits.cap or 1.0)
        hidden = logits.hidden.movedim(logits.class_dim, -1)
        layer = hidden, logits.weight, logits.bias
        options |= {"softcap": softcap, "dtype": torch.float32 if widens else logits.dtype}
        with call.autocast():
            if _is_small(logits):
                loss = cross_entropy(F.linear(*layer), target, class_dim=-1, **options)
            else:
                options |= {"linear_bias": logits.bias, "drop_ignored": _may_wait_for(hidden)}
                loss = linear_cross_entropy(hidden, logits.weight, target, **options)
        self.last_step = (
            [None if tensor is None else tensor.detach() for tensor in (*layer, target)],
            {"softcap": softcap, "ignore_index": ignore_index},
            call.autocast_dtype,
            logits.unflattened or target.shape,
            witness(logits.weight, target),
        )
        return loss

    def _record(self, name: str, head: Interceptor, output: Any) -> None:
        scored = [call for call in head.calls if call.has_loss]
        uses = [f"it {call.other_use}" for call in scored or head.calls if call.other_use]
        # Both at once cost more than the logits alone, so expect the next call to be like this one.
        self._needs_logits = bool(scored and uses)
        if scored:
            self.has_reached_loss = True
            is_computed = any(call.is_computed for call in scored)
            reasons = [head.obstacle, *uses, "its last call read them"] if is_computed else []
        else:
            reasons = [*uses, _NO_LOSS] if head.calls else [head.obstacle, HEAD_UNUSED]
        reason = next((reason for reason in reasons if reason), None)
        _report(self, name, reason, bool(scored))
        if scored or self.quiet:
            return
        # Looking at a model's logits is harmless. Training on them without the fused loss is not.
        tensors = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor)]
        has_logits = bool(head.calls) or any(head.classes in tensor.shape for tensor in tensors)
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self.check(name, reason, has_logits))

    def check(self, name: str, reason: str | None, has_logits: bool = False) -> None:
        """Called where a model is being trained, and may not have reached the fused loss."""
        if self.has_reached_loss or self.quiet:
            return
        if self.label_smoothing or self.z_loss:
            raise ValueError(
                f"fuse_loss's label_smoothing and z_loss cannot apply to {name}: {reason}"
            )
        if has_logits:
            self._warn(name, reason)

    def _warn(self, name: str, reason: str | None) -> None:
        if not (self._has_warned or self.quiet):
            self._has_warned = True
            warn(f"fuse_loss: {name} still computes its full logits: {reason}")


if torch.__version__ < "2.14":
    # Dynamo ignores a `forward` that was set while tracing, so the graph begins inside this call.
    Fusion.run = torch_compat.disable_dynamo(Fusion.run, recursive=False)  # type: ignore[method-assign]


@torch_compat.constant_when_compiled  # so it runs while tracing, and the graph stays whole
def _report(fusion: Fusion, name: str, reason: str | None, has_loss: bool) -> None:
    fusion.outcomes[reason] += 1
    if reason is not None and has_loss:
        fusion._warn(name, reason)


def _is_index_loss(logits: Projection, target: Tensor) -> bool:
    shape = list(logits.shape)
    is_second = logits.class_dim == 1 - len(shape)
    del shape[logits.class_dim]
    return is_second and target.dtype == torch.int64 and list(target.shape) == shape


def _is_small(logits: Projection) -> bool:
    """Whether the logits cost less than the chunked loss's copies and its time in Python."""
    classes, width = logits.weight.shape
    # A compiled graph would be guarded on the number of tokens.
    is_few = not torch.compiler.is_compiling() and math.prod(logits.shape) < FEWEST_LOGITS
    return classes <= width or is_few


def _may_wait_for(hidden: Tensor) -> bool:
    """Leaving out the rows with no label makes the host wait, which a CUDA graph cannot do."""
    if not hidden.is_cuda:
        return hidden.is_cpu
    return not (torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing())


def witness(weight: Tensor, target: Tensor) -> Tensor:
    """The row of one label, which any update of the head changes. Fused optimizers leave the
    version counter as it is."""
    label = F.pad(target.flatten(), (0, 1)).amax(0, keepdim=True).clamp(max=weight.shape[0] - 1)
    return weight.detach().index_select(0, label)


def _for_the_caller(output: Any) -> Any:
    def convert(value: Any) -> Any:
        is_unneeded = isinstance(value, Logits) and value.call.has_loss
        return None if is_unneeded and not value.call.is_computed else real(value)

    if not isinstance(output, dict):
        return map_nested(convert, output)
    # In place, since from torch 2.16 dynamo cannot copy a `ModelOutput`.
    for key, value in list(output.items()):
        output[key] = map_nested(convert, value)
    return output
