"""Makes each field of one batch into a tensor, by the shortest road that can take it."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from pyutils._core import torch_compat
from pyutils.collate._convert import python_numbers_to_tensor
from pyutils.collate._layout import Join, Layout
from pyutils.collate._padding import Padding
from pyutils.collate._plain_column import PlainColumn
from pyutils.collate._shared_memory import SharedBatch, Writer
from pyutils.collate._structure import MAX_DEPTH, Path, Samples, name_field, split_mappings
from pyutils.ops import native
from pyutils.ops.pad import unpad

if TYPE_CHECKING:
    from pyutils._C import Column

CPU = torch.device("cpu")


class _RecordedPad(torch.autograd.Function):
    """Padding with a gradient. The op takes several times as long to record a list of tensors."""

    @staticmethod
    def forward(ctx: Any, job: "tuple[Column, Layout, bytes]", *samples: Tensor) -> Tensor:
        column, layout, fill = job
        ctx.options = column.lengths(), layout.batch_first, layout.pad_left
        out = column.allocate()
        column.write(out, fill)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = zip([None, *unpad(grad, *ctx.options)], ctx.needs_input_grad, strict=True)
        return tuple(grad if needed else None for grad, needed in grads)


class Joiner:
    """In a worker, if ``share`` is set, the tensors are filled only by ``finish``."""

    __slots__ = ("_compiled", "_direct", "_shared")

    def __init__(self, share: bool) -> None:
        eager = torch_compat.is_eager()
        in_worker = eager and get_worker_info() is not None
        # Workers are many and short-lived, so they leave the warning to the main process.
        silent = in_worker and native.cpu_problem is not None and native.backend == "auto"
        self._compiled = not silent and native.supports(CPU)
        self._direct = eager and self._compiled
        self._shared = SharedBatch() if share and in_worker else None

    def finish(self) -> None:
        if self._shared is not None:
            self._shared.finish(self._compiled)

    def try_join(self, samples: object, layout: Layout, padding: Padding) -> Tensor | None:
        """The usual case in one compiled call; None for any other, containers included."""
        if self._direct and self._shared is None:
            return native._C.try_join(samples, layout, padding)
        return None

    def split_mappings(self, samples: Samples, path: Path) -> dict[Hashable, Samples]:
        if self._direct and len(path) < MAX_DEPTH:
            columns = native._C.try_split_dicts(samples)
            if columns is not None:
                return columns
        return split_mappings(samples, path)

    def join(self, samples: Samples, layout: Layout, padding: Padding, path: Path) -> Tensor:
        if not self._direct:
            numbers = python_numbers_to_tensor(samples, layout) if layout.takes_scalars else None
            if numbers is not None:
                return self._adopt(numbers)
        elif column := self._read_directly(samples, layout, padding):
            if not column.records_gradient:
                return self.write(column, padding, path)
            if layout.join == Join.PAD and not column.holds_scalars and self._shared is None:
                return _RecordedPad.apply((column, layout, padding[column.dtype]), *samples)
        return self.write(self._convert(samples, layout, padding, path), padding, path)

    def read(
        self, samples: Samples, layout: Layout, padding: Padding, path: Path
    ) -> "Column | PlainColumn":
        column = self._read_directly(samples, layout, padding)
        if column is None or column.records_gradient:
            return self._convert(samples, layout, padding, path)
        return column

    def _convert(
        self, samples: Samples, layout: Layout, padding: Padding, path: Path
    ) -> "Column | PlainColumn":
        plain = PlainColumn(samples, layout, padding.value, path)
        column = self._read_directly(plain.tensors, layout, padding)
        return plain if column is None or column.records_gradient else column

    def _read_directly(self, samples: Samples, layout: Layout, padding: Padding) -> "Column | None":
        column = native._C.read_column(samples, layout) if self._direct else None
        if column is None or not native.supports(column.device):
            return None
        return column if column.holds_scalars or padding[column.dtype] is not None else None

    def write(self, column: "Column | PlainColumn", padding: Padding, path: Path) -> Tensor:
        if not isinstance(column, PlainColumn):
            fill = padding[column.dtype] or b""
            return self._make(
                column.shape, column.dtype, column.device, lambda out: column.write(out, fill)
            )
        if self._shared is not None and column.records_gradient:
            raise ValueError(
                f"{name_field(path)} requires a gradient, which cannot leave a DataLoader worker: "
                "detach the samples"
            )
        if self._shared is not None and column.device == CPU and column.is_ordinary:
            return self._shared.add(column.shape, column.dtype, column.join)
        return column.join(compiled=self._compiled)

    def mask(self, column: "Column | PlainColumn", pad_left: bool) -> Tensor:
        """True on the real steps of a batch-first column."""
        lengths = column.lengths()

        def write(out: Tensor) -> None:
            if self._direct and out.is_cpu:
                native._C.write_mask(out, lengths, pad_left)
                return
            width = out.shape[1]
            steps = torch.arange(width, device=out.device)
            ends = torch.tensor(lengths, device=CPU).to(out.device, non_blocking=True)
            torch.lt(width - 1 - steps if pad_left else steps, ends[:, None], out=out)

        return self._make(column.shape[:2], torch.bool, column.device, write)

    def _adopt(self, tensor: Tensor) -> Tensor:
        if self._shared is None:
            return tensor
        return self._shared.add(tensor.shape, tensor.dtype, lambda out: out.copy_(tensor))

    def _make(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, write: Writer
    ) -> Tensor:
        if self._shared is not None and device == CPU:
            return self._shared.add(shape, dtype, write)
        out = torch.empty(shape, dtype=dtype, device=device)
        write(out)
        return out
