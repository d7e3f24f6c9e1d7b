"""Makes each field of one batch into a tensor, by the fastest path that supports it."""

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from pyutils._core import torch_compat
from pyutils._core.nested import Kind
from pyutils.collate._convert import python_numbers_to_tensor
from pyutils.collate._layout import Join, Layout
from pyutils.collate._padding import Padding
from pyutils.collate._plain_column import PlainColumn
from pyutils.collate._shared_memory import SharedBatch, Writer
from pyutils.collate._structure import MAX_DEPTH, Path, Samples, check_size, name_field, split
from pyutils.ops import columns, native
from pyutils.ops.pad import record_pad
from pyutils.ops.sequences import write_mask

if TYPE_CHECKING:
    from pyutils.ops.columns import Column

CPU = torch.device("cpu")
# Counting a sample's values takes time, so it waits until it shows this many nested fields.
_SUSPICIOUS_FIELDS = 256


def takes_direct_path() -> bool:
    return native.choose_path(CPU) == native.DIRECT


class Joiner:
    """In a worker, if ``share`` is set, the tensors are filled only by ``finish``."""

    __slots__ = ("_fields", "_root", "_shared", "direct")

    def __init__(self, share: bool) -> None:
        in_worker = not torch.compiler.is_compiling() and get_worker_info() is not None
        # Workers are many and short-lived, so they leave the warning to the main process.
        silent = in_worker and native.cpu_problem is not None and native.backend == "auto"
        self.direct = not silent and native.choose_path(CPU) == native.DIRECT
        self._shared = SharedBatch() if share and in_worker and torch_compat.is_eager() else None
        self._fields = 0

    def finish(self) -> None:
        if self._shared is not None:
            self._shared.finish(self.direct)

    def try_join(self, samples: object, layout: Layout, padding: Padding) -> Tensor | None:
        """The usual case in one compiled call; None for any other, containers included."""
        if self.direct and self._shared is None:
            return columns.try_join(samples, layout, padding)
        return None

    def split(self, kind: Kind, samples: Samples, path: Path) -> dict[Hashable, Samples]:
        """One column of samples for each field of the containers."""
        if not path:
            self._root = samples[0]
        fields = columns.split_dicts(samples) if self.direct and len(path) < MAX_DEPTH else None
        if fields is None:
            fields = split(kind, samples, path)
        if path and self._fields <= _SUSPICIOUS_FIELDS:
            self._fields += len(fields)
            if self._fields > _SUSPICIOUS_FIELDS:
                check_size([self._root], ())
        return fields

    def join(self, samples: Samples, layout: Layout, padding: Padding, path: Path) -> Tensor:
        if not self.direct:
            if layout.takes_scalars and layout.dtype is None:
                numbers = python_numbers_to_tensor(samples, layout)
                if numbers is not None:
                    return self._adopt(numbers)
        elif column := self._read_directly(samples, layout, padding):
            if not column.records_gradient:
                return self.write(column, padding, path)
            if layout.join == Join.PAD and not column.holds_scalars and self._shared is None:
                run = functools.partial(self.write, column, padding, path)
                return record_pad(
                    run, samples, column.lengths(), layout.batch_first, layout.pad_left
                )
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
        column = columns.read(samples, layout) if self.direct else None
        if column is None or (not column.holds_scalars and padding[column.dtype] is None):
            return None
        return column

    def write(self, column: "Column | PlainColumn", padding: Padding, path: Path) -> Tensor:
        if not isinstance(column, PlainColumn):
            fill = padding[column.dtype] or b""
            if self._shared is not None and column.device == CPU:
                return self._shared.add(column.shape, column.dtype, lambda t: column.write(t, fill))
            out = column.allocate()
            column.write(out, fill)
            return out
        if self._shared is not None and column.records_gradient:
            raise ValueError(
                f"{name_field(path)} requires a gradient, which cannot leave a DataLoader worker: "
                "detach the samples"
            )
        if self._shared is not None and column.device == CPU and column.is_ordinary:
            return self._shared.add(column.shape, column.dtype, column.join)
        return column.join()

    def mask(self, column: "Column | PlainColumn", layout: Layout, dtype: torch.dtype) -> Tensor:
        """1 on the real steps of a batch-first column."""
        lengths, (count, *sizes) = column.lengths(), column.shape
        return self.empty(
            (count, sizes[layout.dim]),
            dtype,
            column.device,
            lambda out: write_mask(out, lengths, layout.pad_left, self.direct),
        )

    def _adopt(self, tensor: Tensor) -> Tensor:
        if self._shared is None:
            return tensor
        return self._shared.add(tensor.shape, tensor.dtype, lambda out: out.copy_(tensor))

    def empty(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        write: Writer = lambda out: None,
    ) -> Tensor:
        """A tensor that ``write`` fills, now or in ``finish``."""
        if self._shared is not None and device == CPU:
            return self._shared.add(shape, dtype, write)
        out = torch.empty(shape, dtype=dtype, device=device)
        write(out)
        return out
