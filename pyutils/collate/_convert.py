"""Turns any field's samples into tensors of one dtype, device and rank, or names the fault."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.layout import outruns_its_storage
from pyutils.collate._layout import NO_LIMIT, Layout
from pyutils.collate._padding import find_unrepresentable
from pyutils.collate._structure import (
    MAX_DEPTH,
    MAX_VALUES,
    Path,
    Samples,
    check_depth,
    check_size,
    name_field,
    name_sample,
)
from pyutils.ops.pad import concatenate

# A tensor, or a list whose rows may differ in shape. An empty list has no dtype and fits any shape.
Ragged = Tensor | list["Ragged"]

_PYTHON_NUMBERS: tuple[Any, ...] = (bool, int, float, complex)
# torch does not promote these, so they take part as the signed type that holds them.
_SIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64}


def _numbers_to_tensor(values: Sequence[Any], layout: Layout) -> Tensor | None:
    """None unless there are some values, all Python's own numbers, that one dtype holds."""
    types = set(map(type, values))
    if not types or not types.issubset(_PYTHON_NUMBERS):
        return None
    limit = 2**63 if layout.dtype is None else 2**53
    if len(types) > 1 and any(type(v) is int and not -limit <= v < limit for v in values):
        return None  # beside a float, torch would round it without a word
    is_final = layout.is_general and layout.dtype is None
    real = torch.get_default_dtype() if is_final else torch.float64
    if complex in types:
        dtype = torch.complex128 if real == torch.float64 else torch.complex64
    else:
        dtype = real if float in types else torch.int64 if int in types else torch.bool
    try:
        return torch.tensor(values, dtype=dtype, device="cpu")
    except (OverflowError, RuntimeError, ValueError):  # which one depends on torch's version
        return None


def _read_array(array: Any, where: str) -> Tensor:
    array = np.asarray(array)
    if array.dtype.kind in "biufc":
        # torch takes no array that is reversed, read-only, byte-swapped or of C's long long.
        dtype = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
        usable = array.flags.carray and array.dtype == dtype
        usable = usable and all(step >= 0 and step % dtype.itemsize == 0 for step in array.strides)
        try:
            return torch.from_numpy((array if usable else array.astype(dtype, "C")).view(dtype))
        except TypeError:
            pass
    raise TypeError(f"{where} has the NumPy dtype {array.dtype}, which a tensor cannot hold")


def _check_tensor(tensor: Tensor, where: str) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{where} is a sparse, nested or quantized tensor, which cannot be padded")
    return tensor


def _read(value: Any, layout: Layout, where: str, depth: int = 0) -> Ragged:
    if isinstance(value, Tensor):
        return _check_tensor(value, where)
    if isinstance(value, (np.ndarray, np.generic)):
        return _read_array(value, where)
    for kind in _PYTHON_NUMBERS:
        if isinstance(value, kind):
            if (number := _numbers_to_tensor([kind(value)], layout)) is None:
                raise ValueError(f"{where} has an integer that int64 cannot hold")
            return number[0]
    if not layout.is_general or not isinstance(value, (list, tuple) if depth else list):
        raise TypeError(f"{where} has a value of type {type(value).__name__}, not a numeric one")
    check_depth(depth, where)
    items = list(value)
    if (numbers := _numbers_to_tensor(items, layout)) is not None:
        return numbers
    if len(set(map(type, items))) == 1 and isinstance(items[0], np.generic):
        return _read_array(items, where)
    return [_read(item, layout, where, depth + 1) for item in items]


def _leaves(value: Ragged, depth: int = 0) -> Iterator[tuple[Tensor | None, int]]:
    """Each tensor, or None for an empty list, with the rank that it gives the whole value."""
    if isinstance(value, Tensor):
        yield value, depth + value.dim()
    elif not value:
        yield None, depth + 1
    else:
        for row in value:
            yield from _leaves(row, depth + 1)


def _is_empty_vector(tensor: Tensor | None) -> bool:
    return tensor is None or (tensor.dim() == 1 and tensor.shape[0] == 0)


def _require_storage(value: Ragged, index: int, path: Path) -> None:
    if isinstance(value, list):
        for row in value:
            _require_storage(row, index, path)
    elif outruns_its_storage(value):
        raise ValueError(f"the storage of {name_sample(index, path)} has been freed or shrunk")


def _group_tensors(samples: Samples) -> list[list[int]] | None:
    """If all are tensors, the indices of those that Converted would find alike."""
    if not set(map(type, samples)).issubset(torch_compat.ORDINARY_TYPES):
        return None
    groups = collections.defaultdict(list)
    for index, t in enumerate(samples):
        groups[t.dtype, t.device, t.layout, t.is_nested, t.ndim, not t.numel()].append(index)
    return list(groups.values())


def _promote(dtypes: list[torch.dtype], path: Path) -> torch.dtype:
    if all(dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0]
    distinct = list(dict.fromkeys(dtypes))
    try:
        return functools.reduce(torch.promote_types, [_SIGNED.get(d, d) for d in distinct])
    except RuntimeError:
        where = name_field(path)
        raise TypeError(f"{where} mixes the dtypes {distinct}, and none holds them all") from None


def common_dtype(samples: Samples) -> torch.dtype | None:
    """The promoted dtype, if the samples are all tensors or all arrays, and their dtypes differ."""
    if set(map(type, samples)) not in ({Tensor}, {np.ndarray}):
        return None
    examples = {sample.dtype: sample for sample in samples}.values()
    if len(examples) == 1 or any(example.shape == (0,) for example in examples):
        return None  # an empty vector takes no part in the promotion
    try:
        dtypes = [x.dtype if type(x) is Tensor else _read_array(x, "").dtype for x in examples]
        return _promote(dtypes, ())
    except TypeError:
        return None  # `Converted` names the sample


class Converted:
    """A field's samples, with the dtype, device and rank that they have in common."""

    def __init__(self, samples: Samples, layout: Layout, path: Path) -> None:
        self.values: list[Ragged] = list(samples)
        self._layout, self._path = layout, path
        self._eager = eager = torch_compat.is_eager()
        if (numbers := _numbers_to_tensor(samples, layout)) is not None:
            self.values = list(numbers.unbind())
        elif layout.is_general:
            self._read_flat_lists()
        # The first of each group is examined for all, as most fields are just one group.
        self._groups = (eager and _group_tensors(self.values)) or [
            [i] for i in range(len(self.values))
        ]
        firsts = [group[0] for group in self._groups]
        for index in firsts:
            self.values[index] = _read(self.values[index], layout, name_sample(index, path))
        if eager:
            for index, value in enumerate(self.values):
                _require_storage(value, index, path)
        leaves = [(i, *leaf) for i in firsts for leaf in _leaves(self.values[i])]
        tensors = [(i, tensor) for i, tensor, _ in leaves if tensor is not None]

        # `torch.tensor([])` is a float tensor on the CPU only for want of anything in it.
        typed = [(i, t) for i, t in tensors if not (_is_empty_vector(t) and t.is_floating_point())]
        typed = typed or tensors
        self.dtype = layout.dtype
        if self.dtype is None and typed:
            self.dtype = _promote([tensor.dtype for _, tensor in typed], path)
        self.device = typed[0][1].device if typed else torch.device("cpu")
        for index, tensor in typed:
            if tensor.device != self.device:
                raise ValueError(
                    f"{name_sample(index, path)} is on {tensor.device}, "
                    f"but sample {typed[0][0]} is on {self.device}"
                )

        ranks = [(i, rank) for i, tensor, rank in leaves if not _is_empty_vector(tensor)]
        self.rank = ranks[0][1] if ranks else max([rank for _, _, rank in leaves])
        for index, leaf, rank in leaves:
            if rank > self.rank or (rank < self.rank and not _is_empty_vector(leaf)):
                raise ValueError(
                    f"{name_sample(index, path)} has {rank} dimensions, "
                    f"where sample {ranks[0][0]} has {self.rank}"
                )

        if not ranks and self.rank:  # with nothing in it, the field has whatever rank `dim` needs
            self.rank = max(self.rank, min(layout.dim + 1, MAX_DEPTH), min(-layout.dim, MAX_DEPTH))
        if self.rank and not -self.rank <= layout.dim < self.rank:
            raise ValueError(
                f"dim={layout.dim} is out of range for {name_field(path)}, "
                f"whose samples have {self.rank} dimensions"
            )
        self.dim = layout.dim % max(self.rank, 1)

    def _read_flat_lists(self) -> None:
        """Only nested lists can hide their size, so only they pay for a count."""
        samples: list[Any] = self.values.copy()
        lists = [index for index, sample in enumerate(samples) if isinstance(sample, list)]
        if sum(len(samples[index]) for index in lists) > MAX_VALUES:
            check_size(samples, self._path)
        for index in lists:
            if (numbers := _numbers_to_tensor(samples[index], self._layout)) is not None:
                self.values[index] = numbers
            elif samples[index]:
                return check_size(samples, self._path)

    def tensors(self, fill: Tensor) -> list[Tensor]:
        """The samples, cut and in the dtype of ``fill``, which pads the rows of a ragged one."""
        tensors: list[Any] = self.values.copy()
        cuts = self._layout.max_length != NO_LIMIT
        for group in self._groups:
            for index in group:
                tensors[index] = self._densify(self.values[index], 0, fill, index)
                if tensors[index] is self.values[index] and not cuts:
                    break  # then the rest of the group needs nothing either
        return tensors

    def _densify(self, value: Ragged, depth: int, fill: Tensor, index: int) -> Tensor:
        """``value`` lies at ``depth`` in sample ``index``."""
        rank, dim = self.rank - depth, self.dim - depth
        if isinstance(value, Tensor):
            value = self._cut(value if value.dim() == rank else value.reshape((0,) * rank), dim)
            if value.dtype != fill.dtype or value.device != self.device:
                self._require_fit(value, index)
                if value.is_complex() and not fill.is_complex() and self._eager and value.is_cpu:
                    value = value.real  # or torch warns of losing what was just found to be 0
                value = value.to(self.device, fill.dtype)
            return value
        if not value:
            return fill.new_empty((0,) * rank, device=self.device)
        rows = [self._densify(row, depth + 1, fill, index) for row in value]
        shape, left_dim = bounding_shape(rows), dim - 1 if self._layout.pad_left else None
        return self._cut(concatenate([grow(row, shape, fill, left_dim)[None] for row in rows]), dim)

    def _cut(self, tensor: Tensor, dim: int) -> Tensor:
        limit = self._layout.max_length
        if limit == NO_LIMIT or not 0 <= dim < tensor.dim() or tensor.shape[dim] <= limit:
            return tensor
        return tensor.narrow(dim, -limit if self._layout.cut_left else 0, limit)

    def _require_fit(self, tensor: Tensor, index: int) -> None:
        dtype = self._layout.dtype
        # On a GPU, looking at the values would make the host wait.
        if dtype is None or dtype == tensor.dtype or not (self._eager and tensor.is_cpu):
            return
        if (value := find_unrepresentable(tensor, dtype)) is not None:
            where = name_sample(index, self._path)
            raise ValueError(f"{where} has the value {value!r}, which {dtype} cannot hold")


def bounding_shape(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(map(max, zip(*(tensor.shape for tensor in tensors), strict=True)))


def grow(tensor: Tensor, shape: Sequence[int], fill: Tensor, left_dim: int | None = None) -> Tensor:
    """``tensor``, padded to ``shape``: at the start of ``left_dim`` and the end of the others."""
    if tensor.shape == tuple(shape):
        return tensor
    grown = tensor.new_empty(shape).fill_(fill)
    places = [
        slice(shape[dim] - size, None) if dim == left_dim else slice(size)
        for dim, size in enumerate(tensor.shape)
    ]
    grown[tuple(places)] = tensor
    return grown
