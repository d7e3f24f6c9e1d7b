import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyutils import PadCollator, collate_fn, pad_sequence
from tests.collate.reference import assert_same, padded
from tests.collate.strategies import columns

examples = settings(max_examples=60)


@examples
@given(data=st.data(), batch_first=st.booleans(), left=st.booleans(), value=st.integers(0, 1))
def test_pad_sequence(device, backend, data, batch_first, left, value):
    rows = data.draw(columns(device, ragged=False))
    expected = padded(rows, value, left)
    out = pad_sequence(rows, batch_first, value, "left" if left else "right")
    assert_same(out, expected if batch_first else expected.transpose(0, 1))
    assert_same(collate_fn(rows, cat_tensors=True), torch.cat(rows))


layouts = {
    "left": st.booleans(),
    "multiple_of": st.integers(1, 9),
    "max_length": st.none() | st.integers(1, 30),
}


def check_collator(samples, tensors, value, left, multiple_of, max_length):
    collator = PadCollator(
        value,
        padding_side="left" if left else "right",
        multiple_of=multiple_of,
        max_length=max_length,
        lengths={"x": "n"},
        masks={"x": "mask"},
    )
    ones = [torch.ones(len(row), dtype=torch.bool, device=row.device) for row in tensors]
    mask = padded(ones, False, left, multiple_of, max_length)
    expected = padded(tensors, value, left, multiple_of, max_length)
    out = collator([{"x": sample} for sample in samples])
    assert_same(out, {"x": expected, "n": mask.sum(1).cpu(), "mask": mask})


@examples
@given(data=st.data(), **layouts)
def test_collator_on_ragged_tensors(device, backend, data, left, multiple_of, max_length):
    rows = data.draw(columns(device, ragged=True))
    check_collator(rows, rows, 1, left, multiple_of, max_length)


INTS = st.lists(st.integers(-(2**63), 2**63 - 1), max_size=8)


@examples
@given(st.lists(st.lists(INTS, min_size=1, max_size=4), min_size=1, max_size=4), st.data())
def test_collator_on_ragged_lists(backend, samples, data):
    layout = data.draw(st.fixed_dictionaries(layouts))
    rows = [[torch.tensor(row, dtype=torch.int64) for row in sample] for sample in samples]
    check_collator(samples, [padded(sample, -7) for sample in rows], -7, **layout)
    check_collator(samples[0], rows[0], -7, **layout)
