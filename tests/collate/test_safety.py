"""No batch may crash the interpreter, and no call may keep anything."""

import array
import gc
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pyutils import PadCollator, collate_fn, pad_sequence
from pyutils.collate._layout import Join, Layout
from pyutils.ops import native
from tests.collate import bad_batches
from tests.versions import OP_ERROR


def test_backends_agree_on_generated_batches():
    tally = bad_batches.compare_backends(600)
    assert min(tally["collated"], tally["refused"]) > 1000


def test_batches_that_change_while_they_are_read():
    assert bad_batches.change_batches_while_they_are_read(1000) > 100


def test_objects_that_empty_their_batch():
    keyed, numbers = bad_batches.collate_objects_that_empty_their_batch()
    assert keyed["b"].tolist() == [[3]] * 20
    assert numbers.tolist() == [[1, 2, 3] * 9] + [[0] * 27] * 19


@pytest.mark.parametrize(("size", "offset"), [(0, 0), (0, 3), (31, 0), (16, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_freed_or_shrunk_storage(device, backend, dtype, size, offset):
    whole, view = (
        torch.ones(8, dtype=dtype, device=device),
        torch.ones(8, dtype=dtype, device=device)[offset:],
    )
    view.untyped_storage().resize_(size)
    for collate in (collate_fn, pad_sequence, PadCollator()):
        with pytest.raises(ValueError, match="storage of sample 1 has been freed or shrunk"):
            collate([whole, view])
    if backend != "python":
        with pytest.raises(OP_ERROR, match="freed or shrunk"):
            torch.ops.pyutils.pad([whole, view], torch.zeros((), dtype=dtype), True, False, 1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors(backend):
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=layout)
        with pytest.raises(TypeError, match="sample 0 is a sparse, nested or quantized"):
            collate_fn([nested, nested])


def test_sizes_that_overflow(backend):
    huge = torch.ones(1, dtype=torch.uint8).expand(2**62)
    with pytest.raises((RuntimeError, ValueError)):
        collate_fn([huge] * 8)
    with pytest.raises((RuntimeError, ValueError)):
        PadCollator(multiple_of=2**63 - 1)([[1, 2]] * 4)


def test_a_column_refuses_an_output_that_it_would_overrun():
    column = native._C.read_column([torch.ones(3), torch.ones(1)], Layout(Join.PAD))
    wrong = [torch.empty(2, 2), torch.empty(2, 3).half(), torch.empty(1).expand(2, 3), None]
    for out in wrong:
        with pytest.raises(ValueError, match="out must be"):
            column.write(out, b"")
    with pytest.raises(ValueError, match="out of range"):
        native._C.write_mask(torch.empty(1, 2, dtype=torch.bool), [3], False)


def parts_of(value, found):
    if id(value) not in found:
        found[id(value)] = value
        if isinstance(value, (dict, list, tuple)):
            for part in value.values() if isinstance(value, dict) else value:
                parts_of(part, found)
    return found


def test_no_references_are_kept_or_dropped():
    batches = [bad_batches.draw_batch(random.Random(seed)) for seed in range(150)]
    # Unlike small ints and None, these are not shared with the rest of the interpreter.
    kinds = (dict, list, float, torch.Tensor, np.ndarray, np.generic)
    watched = [part for part in parts_of(batches, {}).values() if isinstance(part, kinds)]
    watched += [torch.int64, torch.float32, np.dtype("int64"), np.dtype("float32")]

    def count_references_after_a_run():
        for batch in batches:
            for collate in bad_batches.COLLATORS:
                bad_batches.outcome(collate, batch, "native")
        gc.collect()
        return array.array("q", map(sys.getrefcount, watched)), sys.getallocatedblocks()

    count_references_after_a_run()
    counts, blocks = zip(*[count_references_after_a_run() for _ in range(6)], strict=True)
    assert all(count == counts[0] for count in counts)
    # A leak shows in every run. Python 3.10 also allocates once for each function that gets hot.
    assert np.diff(blocks).min() < 50  # of over 1000 calls


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("road", ["walker", "op"])
def test_memory_is_flat_over_100_000_calls(road):
    rows, fill = [torch.ones(3), torch.ones(1)], torch.zeros(())
    collator = PadCollator(1, masks={"ids": "mask"})
    batch = [{"ids": [1, 2], "row": row, "label": np.int32(1)} for row in rows]

    def call():
        if road == "op":
            return torch.ops.pyutils.pad.default(rows, fill, True, False, 1)
        return collator(batch), collate_fn(rows), pad_sequence(rows)

    def resident_after(calls):
        for _ in range(calls):
            call()
        return resident_bytes()

    before = resident_after(2000)
    assert resident_after(100_000) - before < 2**20  # one malloc kept per call would be 3 MB
