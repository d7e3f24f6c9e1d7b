"""Counts the memory that ops read, write and hold."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_ALLOCATIONS = (aten.new_empty, aten.empty, aten.empty_like)
_OVERWRITES = (aten.copy_, aten.zero_, aten.fill_)
_SHAPE_ONLY = (aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like)


def _tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class Traffic(TorchDispatchMode):
    """Takes each op to read its inputs once and to write its outputs once."""

    def __init__(self):
        super().__init__()
        self.ops = []  # each op with its arguments' shapes and its bytes
        self.peak = self._held = 0
        self._seen = weakref.WeakSet()

    @property
    def moved(self):
        return sum(size for *_, size in self.ops)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.name().startswith("pyutils::linear_"):  # a loop of other ops
            with self:
                return func._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args)
        self._seen.update(tensor.untyped_storage() for tensor in _tensors(args, kwargs))
        result = func(*args, **kwargs)
        for tensor in _tensors(result):
            self._hold(tensor.untyped_storage())

        op, read = func.overloadpacket, _tensors(args)
        if not func.is_view and op not in _ALLOCATIONS:
            written = _tensors(result) or read[:1]
            if op in _OVERWRITES + _SHAPE_ONLY or kwargs.get("beta") == 0:
                read = read[1:]
            if op is aten.index:
                read = written
            if op is aten.index_put_:
                read = written = read[-1:]
            size = sum(tensor.nbytes for tensor in read + written)
            self.ops.append((op, [tensor.shape for tensor in _tensors(args)], size))
        return result

    def _hold(self, storage):
        if storage not in self._seen:
            self._seen.add(storage)
            self._held += storage.nbytes()
            self.peak = max(self.peak, self._held)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self._held -= size
