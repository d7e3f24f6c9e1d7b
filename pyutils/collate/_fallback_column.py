"""A field's samples, checked and made uniform in Python. This path takes every valid input."""

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils.collate._convert import Converted, bounding_shape, grow
from pyutils.collate._layout import Join, Layout, round_up
from pyutils.collate._padding import Number, fill_tensor
from pyutils.collate._structure import Path, Samples, name_field, name_sample
from pyutils.ops.pad import concatenate, pad, pad_fallback, stack


class FallbackColumn:
    """The counterpart of the compiled Column. ``tensors`` differ at most in dimension ``dim``."""

    def __init__(self, samples: Samples, layout: Layout, value: Number, path: Path) -> None:
        converted = Converted(samples, layout, path)
        self.layout = layout
        self.device, self.dim = converted.device, converted.dim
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
        join, tensors, dim = self.layout.join, self.tensors, self.dim
        if self.layout.is_general:
            if converted.rank > 1:
                box = bounding_shape(tensors)
                self.tensors = [
                    grow(t, (*box[:dim], t.shape[dim], *box[dim + 1 :]), self.fill) for t in tensors
                ]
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
        sizes, layout = list(self.tensors[0].shape), self.layout
        length = sum(self.lengths()) if layout.is_end_to_end else max(self.lengths())
        sizes[self.dim] = round_up(length, layout.multiple_of)
        if layout.is_end_to_end:
            return (1, *sizes) if layout.join == Join.PACK else tuple(sizes)
        return (len(self.tensors), *sizes)

    @property
    def is_ordinary(self) -> bool:
        return all(type(tensor) in torch_compat.ORDINARY_TYPES for tensor in self.tensors)

    @property
    def records_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    def lengths(self) -> list[int]:
        return [tensor.shape[self.dim] for tensor in self.tensors]

    def join(self, out: Tensor | None = None) -> Tensor:
        layout = self.layout
        if self.holds_scalars:
            return stack(self.tensors, out)
        if layout.join == Join.PACK:
            row = grow(concatenate(self.tensors), self.shape[1:], self.fill)
            return stack([row], out)
        if layout.is_end_to_end:
            return concatenate(self.tensors, out)
        options = (layout.batch_first, layout.pad_left, layout.multiple_of)
        if self.dim > 0:
            shape, left_dim = self.shape[1:], self.dim if layout.pad_left else None
            rows = [grow(tensor, shape, self.fill, left_dim) for tensor in self.tensors]
            return stack(rows, out).contiguous()
        if out is None:
            return pad(self.tensors, self.fill, *options)
        return pad_fallback(self.tensors, self.fill, *options, out)
