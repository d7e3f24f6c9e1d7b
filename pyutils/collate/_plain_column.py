"""A field's samples, checked and made uniform in Python. This road takes every valid input."""

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils.collate._convert import Converted, bounding_shape, grow
from pyutils.collate._layout import NO_LIMIT, Join, Layout
from pyutils.collate._padding import Number, fill_tensor
from pyutils.collate._structure import Path, Samples, name_field, name_sample
from pyutils.ops.pad import concatenate, pad, pad_plain, padded_length, stack


class PlainColumn:
    """The counterpart of ``_C.Column``. ``tensors`` differ at most in their first dimension."""

    def __init__(self, samples: Samples, layout: Layout, value: Number, path: Path) -> None:
        converted = Converted(samples, layout, path)
        self.layout = layout
        self.device = converted.device
        self.holds_scalars = converted.rank == 0
        if self.holds_scalars and not layout.takes_scalars:
            raise ValueError(f"{name_sample(0, path)} is 0-d, so it has no dimension to pad")
        # With only empty lists to go by, the padding value decides.
        guess = torch.get_default_dtype() if isinstance(value, float) else torch.int64
        self.dtype = guess if converted.dtype is None else converted.dtype
        fill = fill_tensor(0 if self.holds_scalars else value, self.dtype)
        if fill is None:
            where = name_field(path)
            raise ValueError(f"padding_value {value!r} does not fit {where}, which is {self.dtype}")
        self.fill = fill
        self.tensors = converted.tensors(fill)
        if not self.holds_scalars:
            self._match_shapes(converted, path)

    def _match_shapes(self, converted: Converted, path: Path) -> None:
        join, max_length, tensors = self.layout.join, self.layout.max_length, self.tensors
        if join == Join.PAD_ALL:
            step = bounding_shape(tensors)[1:] if converted.rank > 1 else ()
            if max_length != NO_LIMIT:
                tensors = [t[:max_length] if t.shape[0] > max_length else t for t in tensors]
            self.tensors = (
                [grow(t, (t.shape[0], *step), self.fill) for t in tensors] if step else tensors
            )
            return
        shapes = [value.shape for value in converted.values if isinstance(value, Tensor)]
        # A sample of a lower rank is `torch.tensor([])`, which fits any shape.
        model = next(i for i, shape in enumerate(shapes) if len(shape) == converted.rank)
        start = 0 if join == Join.STACK else 1
        if converted.rank == start:
            return
        expected = tuple(shapes[model])[start:]
        for index, sizes in enumerate(shapes):
            shape = tuple(sizes)
            if len(shape) < converted.rank:
                shape = (0, *shapes[model][1:])
                tensors[index] = tensors[index].reshape(shape)
            if shape[start:] != expected:
                rule = "only the first dimension may differ" if start else "padding is off"
                raise ValueError(
                    f"{name_sample(index, path)} has shape {tuple(sizes)}, "
                    f"but sample {model} has {tuple(shapes[model])}, and {rule}"
                )

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a batch-first result."""
        if self.holds_scalars:
            return (len(self.tensors),)
        step = self.tensors[0].shape[1:]
        if self.layout.join == Join.CONCATENATE:
            return (sum(self.lengths()), *step)
        return (len(self.tensors), padded_length(self.tensors, self.layout.multiple_of), *step)

    @property
    def is_ordinary(self) -> bool:
        return all(type(tensor) in torch_compat.ORDINARY_TYPES for tensor in self.tensors)

    @property
    def records_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    def lengths(self) -> list[int]:
        return [tensor.shape[0] for tensor in self.tensors]

    def join(self, out: Tensor | None = None, compiled: bool = False) -> Tensor:
        if self.holds_scalars:
            return stack(self.tensors, out)
        layout = self.layout
        if layout.join == Join.CONCATENATE:
            return concatenate(self.tensors, out)
        options = (layout.batch_first, layout.pad_left, layout.multiple_of)
        if compiled and out is None:
            return pad(self.tensors, self.fill, *options)
        return pad_plain(self.tensors, self.fill, *options, out)
