"""Makes each field of one batch into a tensor, by the fastest path that supports it."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from pyutils._core import torch_compat
from pyutils._core.nested import Kind
from pyutils.collate._convert import common_dtype
from pyutils.collate._fallback_column import FallbackColumn
from pyutils.collate._layout import Layout
from pyutils.collate._padding import Padding
from pyutils.collate._shared_memory import SharedBatch, Writer
from pyutils.collate._structure import MAX_DEPTH, Path, Samples, check_size, name_field, split
from pyutils.ops import columns

if TYPE_CHECKING:
    from pyutils.ops.columns import Column

# Counting a sample's values takes time, so it waits until it shows this many nested fields.
_SUSPICIOUS_FIELDS = 256


class Joiner:
    """A context for one batch. In a worker, with ``share``, its tensors are filled on leaving."""

    __slots__ = ("_fields", "_root", "_shared", "direct")

    def __init__(self, share: bool, direct: bool | None = None) -> None:
        in_worker = not torch.compiler.is_compiling() and get_worker_info() is not None
        self.direct = columns.is_direct(in_worker) if direct is None else direct
        self._shared = SharedBatch() if share and in_worker and torch_compat.is_eager() else None
        self._fields = 0

    def __enter__(self) -> "Joiner":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, StopIteration):  # a loop would take it for the end of the epoch
            raise RuntimeError("a sample raised StopIteration while it was collated") from error
        if error is None and self._shared is not None:
            self._shared.finish(self.direct)

    def try_join(self, samples: object, layout: Layout, padding: Padding) -> Tensor | None:
        """The usual case in one compiled call; None for any other, containers included."""
        if self.direct and self._shared is None:
            return columns.try_join(samples, layout, padding)
        return None

    def join(self, samples: Samples, layout: Layout, padding: Padding, path: Path) -> Tensor:
        return self.write(self.read(samples, layout, padding, path), padding, path)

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

    def read(
        self, samples: Samples, layout: Layout, padding: Padding, path: Path
    ) -> "Column | FallbackColumn":
        if not self.direct:
            return FallbackColumn(samples, layout, padding.value, path)
        column = _read_directly(samples, layout, padding)
        if column is None and layout.dtype is None and (dtype := common_dtype(samples)):
            column = _read_directly(samples, layout._replace(dtype=dtype), padding)
        if column is not None and not column.records_gradient:
            return column
        converted = FallbackColumn(samples, layout, padding.value, path)
        column = None if column else _read_directly(converted.tensors, layout, padding)
        return converted if column is None or column.records_gradient else column

    def write(self, column: "Column | FallbackColumn", padding: Padding, path: Path) -> Tensor:
        shared = self._shared if column.device == columns.CPU else None
        if not isinstance(column, FallbackColumn):
            fill = padding[column.dtype] or b""
            if shared is not None:
                return shared.add(column.shape, column.dtype, lambda out: column.write(out, fill))
            out = column.allocate()
            column.write(out, fill)
            return out
        if self._shared is not None and column.records_gradient:
            raise ValueError(
                f"{name_field(path)} requires a gradient, which cannot leave a DataLoader worker: "
                "detach the samples"
            )
        if shared is not None and column.is_ordinary:
            return shared.add(column.shape, column.dtype, column.join)
        return column.join()

    def mask(self, column: "Column | FallbackColumn", layout: Layout, dtype: torch.dtype) -> Tensor:
        """1 on the values of a batch-first column, and 0 on its padding."""
        lengths, (count, *sizes) = column.lengths(), column.shape
        return self.empty(
            (count, sizes[layout.dim]),
            dtype,
            column.device,
            lambda out: columns.write_mask(out, lengths, layout.pad_left, self.direct),
        )

    def empty(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        write: Writer = lambda out: None,
    ) -> Tensor:
        """A tensor that ``write`` fills, now or on leaving the context."""
        if self._shared is not None and device == columns.CPU:
            return self._shared.add(shape, dtype, write)
        out = torch.empty(shape, dtype=dtype, device=device)
        write(out)
        return out


def _read_directly(samples: Samples, layout: Layout, padding: Padding) -> "Column | None":
    column = columns.read(samples, layout)
    fits = column is not None and (column.holds_scalars or padding[column.dtype] is not None)
    return column if fits else None
