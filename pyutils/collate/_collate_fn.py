from collections.abc import Iterable
from typing import Any

from pyutils._core.nested import Kind, classify
from pyutils.collate._joiner import Joiner
from pyutils.collate._layout import Join, Layout
from pyutils.collate._padding import ZERO
from pyutils.collate._structure import Path, Samples, as_samples, is_sequence

_PAD, _STACK, _CONCATENATE = Layout(Join.PAD), Layout(Join.STACK), Layout(Join.CONCATENATE)


def collate_fn(
    batch: Iterable[Any],
    ignore_lists: bool = True,
    pad_before_stack: bool = True,
    cat_tensors: bool = False,
) -> Any:
    """Merge samples into a batch, padding tensors and arrays with zeros along dimension 0.

    Mappings and namedtuples are merged field by field, Python ints become int64 and floats
    float64, and strings are returned as they are.

    Args:
        batch: The samples.
        ignore_lists: Leave samples that are lists or plain tuples as they are. If false, they are
            merged position by position into a list, whose fields are never concatenated.
        pad_before_stack: If false, the samples must have one shape.
        cat_tensors: Concatenate along dimension 0 instead of adding a batch dimension.

    Returns:
        The batch, in the samples' structure.

    Example:
        >>> pyutils.collate_fn([{"ids": torch.tensor([5, 6])}, {"ids": torch.tensor([7])}])
        {'ids': tensor([[5, 6],
                [7, 0]])}
    """
    stacked = _PAD if pad_before_stack else _STACK
    # Concatenation is used inside __getitem__, where the result is not yet the batch.
    joiner = Joiner(not cat_tensors)
    layout = _CONCATENATE if cat_tensors else stacked
    if (out := joiner.try_join(batch, layout, ZERO)) is not None:
        return out
    with joiner:
        samples = as_samples(batch, "batch")
        return _collate(samples, (), joiner, layout, None if ignore_lists else stacked)


def _collate(
    samples: Samples, path: Path, joiner: Joiner, layout: Layout, list_layout: Layout | None
) -> Any:
    if path and (out := joiner.try_join(samples, layout, ZERO)) is not None:
        return out
    first = samples[0]
    kind = classify(first)
    if kind is not Kind.MAPPING and kind is not Kind.NAMEDTUPLE:
        if isinstance(first, (str, bytes)):
            return samples
        if not is_sequence(first):
            return joiner.join(samples, layout, ZERO, path)
        if list_layout is None:
            return samples
        kind, layout = Kind.LIST, list_layout
    fields = {
        key: _collate(column, (*path, key), joiner, layout, list_layout)
        for key, column in joiner.split(kind, samples, path).items()
    }
    if kind is Kind.MAPPING:
        return fields
    return first._make(fields.values()) if kind is Kind.NAMEDTUPLE else list(fields.values())
