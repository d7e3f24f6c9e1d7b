"""Random columns of samples, for property tests."""

from hypothesis import strategies as st

from tests.collate.reference import DTYPES, random_tensor

SIZES = st.integers(0, 4)


@st.composite
def views(draw, shape, dtype, device):
    """A tensor of ``shape``: contiguous, or with an offset, gaps, permuted or expanded."""
    if draw(st.booleans()):
        return random_tensor(shape, dtype, device)
    order = draw(st.permutations(range(len(shape))))
    start, step = draw(st.integers(0, 1)), draw(st.integers(1, 2))
    base = random_tensor([start + step * shape[d] for d in order], dtype, device)
    view = base[(slice(start, None, step),) * len(shape)]
    view = view.permute([order.index(d) for d in range(len(shape))])
    return view[:1].expand(shape) if draw(st.booleans()) else view


@st.composite
def columns(draw, device, ragged):
    dtype = draw(st.sampled_from(DTYPES))
    step = draw(st.lists(SIZES, max_size=3))
    rows = []
    for length in draw(st.lists(st.integers(0, 40), min_size=1, max_size=5)):
        step = [draw(SIZES) for _ in step] if ragged else step
        rows.append(draw(views((length, *step), dtype, device)))
    return rows
