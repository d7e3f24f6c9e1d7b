"""``ema_update_`` against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pyutils import ema_update_
from tests.ema.models import (
    constant,
    level,
    second_device,
)
from tests.versions import OP_ERROR

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
SIZES = [0, 1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 33, 64, 1000, 0, 70001, 0]


def update_and_check(averages, tensors, decay, update=ema_update_):
    wide = torch.complex128 if any(a.is_complex() for a in averages) else torch.float64
    before = [average.to("cpu", wide, copy=True) for average in averages]
    sources = [tensor.to("cpu", wide, copy=True) for tensor in tensors]
    update(averages, tensors, decay)
    for average, old, tensor, new in zip(averages, before, tensors, sources, strict=True):
        assert torch.equal(tensor.to("cpu", wide), new)
        exact = old + (1 - float(decay)) * (new - old)
        # A few roundings in the arithmetic, and half a unit in the last place for storing it.
        both = torch.promote_types(average.dtype, tensor.dtype)
        working = torch.finfo(torch.promote_types(both, torch.float32))
        stored = torch.finfo(average.dtype)
        bound = 3 * working.eps * (old.abs() + new.abs())
        bound += stored.eps / 2 * (exact.abs() + stored.smallest_normal)
        assert ((average.to("cpu", wide) - exact).abs() <= bound).all()


def randn(shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64).to(
        device, dtype
    )


@pytest.mark.parametrize("source_dtype", DTYPES)
@pytest.mark.parametrize("average_dtype", DTYPES)
def test_every_dtype_pair_and_tail(device, backend, average_dtype, source_dtype):
    averages = [randn(size, average_dtype, device) for size in SIZES]
    update_and_check(averages, [randn(size, source_dtype, device) for size in SIZES], 0.9)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes_around_the_split_into_streams(device, backend, dtype):
    sizes = [start + extra for start in (2048, 4096) for extra in (-1, 0, 1, 63, 64, 127, 128, 129)]
    for size in sizes:
        whole = randn(size + 32, dtype, device)
        before = whole.clone()
        update_and_check([whole[16:-16]], [randn(size, dtype, device)], 0.5)
        assert torch.equal(whole[:16], before[:16]) and torch.equal(whole[-16:], before[-16:])


LAYOUTS = {
    "contiguous": lambda make, a, b: make((a, b)),
    "transposed": lambda make, a, b: make((b, a)).T,
    "offset": lambda make, a, b: make(a * b + 3)[3:].view(a, b),
    "gaps": lambda make, a, b: make((a, 2 * b))[:, ::2],
    "narrowed": lambda make, a, b: make((a, b + 1))[:, 1:],
}
operands = st.tuples(st.sampled_from(DTYPES), st.sampled_from(list(LAYOUTS)))


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40), operands, operands), max_size=6),
    st.floats(0, 0.99) | st.just(1.0),
    st.booleans(),
)
def test_any_mix_of_dtypes_and_layouts(device, backend, pairs, decay, decay_as_tensor):
    torch.manual_seed(0)

    def build(a, b, dtype, layout):
        return LAYOUTS[layout](lambda shape: randn(shape, dtype, device), a, b)

    if decay_as_tensor:
        decay = torch.tensor(decay, dtype=torch.float64, device=device)
    averages = [build(a, b, *average) for a, b, average, _ in pairs]
    update_and_check(averages, [build(a, b, *source) for a, b, _, source in pairs], decay)


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_at_odd_offsets_leave_their_neighbours_alone(device, backend, dtype):
    block = torch.zeros(400, dtype=dtype, device=device)
    spans = [(1, 1), (3, 4), (7, 40), (41, 41), (43, 301), (303, 399)]
    averages = [block[start:end] for start, end in spans]
    ema_update_(averages, [torch.ones_like(average) for average in averages], 0.5)
    expected = [0.5 * any(start <= i < end for start, end in spans) for i in range(400)]
    assert block.tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_conversions_match_torch_bit_for_bit(device, backend, dtype):
    every = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    widened = torch.full(every.shape, 7.0, device=device)
    ema_update_([widened], [every], 0.0)
    assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)

    midpoints = (widened[:-1] / 2 + widened[1:] / 2).view(torch.int32)
    extremes = torch.tensor([65519.9, 65520, 1e30, 3.4e38, 1e-30], device=device)
    floats = torch.cat([(midpoints + step).view(torch.float32) for step in (-1, 0, 1)] + [extremes])
    narrowed = torch.zeros_like(floats, dtype=dtype)
    ema_update_([narrowed], [floats], 0.0)
    assert_close(narrowed, floats.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_complex_and_lazily_changed_tensors(device, backend):
    def z(dtype=torch.complex64):
        return randn(5, dtype, device)

    update_and_check([z(), z(torch.complex128)], [z(), z()], 0.7)
    update_and_check([z(), z().conj()], [z().conj(), z()], 0.7)
    update_and_check([randn(1, device=device)], [z()[:1].conj().imag], 0.7)
    update_and_check([z()[:1].conj().imag], [randn(1, device=device)], 0.7)


def test_expanded_source_and_float8(device, backend):
    update_and_check([randn((3, 4), device=device)], [randn(4, device=device).expand(3, 4)], 0.5)
    average = torch.zeros(3, device=device)
    ema_update_([average], [torch.ones(3, device=device).to(torch.float8_e4m3fn)], 0.5)
    assert average.tolist() == [0.5] * 3


def test_pairs_on_different_devices(backend):
    other = second_device()
    averages = [randn(9), randn(9).to(other), randn(9)]
    update_and_check(averages, [randn(9).to(other), randn(9), randn(9)], 0.5)


def test_equal_elements_stay_and_decay_zero_copies(device, backend):
    values = torch.tensor([0.1, -math.inf, math.inf, 1e-40], device=device)
    average = values.clone()
    ema_update_([average], [values], 0.9999)
    assert torch.equal(average, values)
    average = torch.tensor([1e30, math.nan, -math.inf, 1], device=device)
    ema_update_([average], [values], 0)
    assert torch.equal(average, values)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.uint8, torch.bool])
@pytest.mark.parametrize("step", [1, 2])
def test_integers_are_copied(device, backend, dtype, step):
    source = torch.arange(-1, 74, device=device).to(dtype)[::step]
    average = torch.zeros(source.shape, dtype=dtype, device=device)
    ema_update_([average], [source], 0.9)
    assert torch.equal(average, source)


def test_a_pair_listed_twice_is_updated_once(device, backend):
    average, weight = torch.zeros(3, device=device), torch.ones(3, device=device)
    ema_update_([average, average.detach()], [weight, weight.detach()], 0.9)
    assert_close(average, torch.full_like(average, 0.1))
    with pytest.raises(ValueError, match="pair 1"):
        ema_update_([average, average], [weight, weight + 1], 0.9)


def test_overlapping_memory_is_refused(device, native_backend):
    block, ones = torch.zeros(10, device=device), torch.ones(6, device=device)
    for averages, tensors in [([block[:6], block[4:]], [ones, ones]), ([block[:6]], [block[4:]])]:
        with pytest.raises(OP_ERROR, match="shares memory"):
            ema_update_(averages, tensors, 0.5)
    assert not block.any()


@pytest.mark.parametrize(("offset", "bytes_left"), [(0, 0), (8, 0), (0, 4)])
def test_freed_storage_is_refused(device, backend, offset, bytes_left):
    freed = torch.zeros(100_000, device=device)[offset:]
    whole = torch.zeros_like(freed)
    freed.untyped_storage().resize_(bytes_left)
    for pair in [([freed], [whole]), ([whole], [freed])]:
        with pytest.raises(ValueError, match="freed"):
            ema_update_(*pair, 0.5)


@pytest.mark.parametrize(
    ("average", "tensor", "error", "message"),
    [
        (torch.zeros(2, 3), torch.zeros(3, 2), ValueError, r"pair 1.*\(2, 3\) and \(3, 2\)"),
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32), TypeError, "pair 1.*int32"),
        (torch.zeros(2).int(), torch.zeros(2).long(), TypeError, "pair 1.*int64"),
        (torch.zeros(2), torch.zeros(2, dtype=torch.complex64), TypeError, "pair 1.*complex64"),
        (torch.zeros(2), None, TypeError, "pair 1.*NoneType"),
        (torch.zeros(2), torch.zeros(2).to_sparse(), TypeError, "pair 1.*sparse"),
        (torch.zeros(2), torch.zeros(2, device="meta"), ValueError, "pair 1.*meta"),
        (torch.zeros(1).expand(2), torch.zeros(2), ValueError, "pair 1.*share memory"),
    ],
)
def test_a_bad_pair_is_named_and_nothing_changes(backend, average, tensor, error, message):
    first = torch.zeros(2)
    with pytest.raises(error, match=message):
        ema_update_([first, average], [torch.ones(2), tensor], 0.5)
    assert not first.any()


@pytest.mark.parametrize(
    "decay", [-0.1, 1.5, math.nan, torch.tensor(2.0), torch.ones(1), "1", None]
)
def test_bad_decay(decay):
    with pytest.raises((TypeError, ValueError), match="decay"):
        ema_update_([torch.zeros(1)], [torch.ones(1)], decay)


@pytest.mark.parametrize(("dtype", "decay"), [(torch.bfloat16, 0.996), (torch.float16, 0.9995)])
def test_an_average_that_could_not_move_is_refused(device, backend, dtype, decay):
    averages = [torch.ones(2, device=device), torch.ones(2, device=device, dtype=dtype)]
    tensors = [torch.full_like(average, 1.5) for average in averages]
    ema_update_(averages, tensors, 1.0)
    for value in (decay, torch.tensor(decay)):
        with pytest.raises(ValueError, match="from moving"):
            ema_update_(averages, tensors, value)
    assert set(map(level, averages)) == {1}
    # The usual schedule of a float32 teacher ends as near to 1 as this.
    ema_update_(averages[:1], tensors[:1], 1 - 1e-9)


@pytest.mark.parametrize("view", [lambda model: model, nn.Module.state_dict])
def test_modules_and_state_dicts_pair_by_name(backend, view):
    teacher = nn.ModuleDict({"a": constant(0), "b": constant(0), "c": constant(0)})
    student = nn.ModuleDict({"extra": constant(9), "b": constant(8), "a": constant(4)})
    student["c"], teacher["c"] = student["a"], teacher["a"]
    for expected in ([2, 4], [3, 6]):
        ema_update_(view(teacher), view(nn.DataParallel(student)), 0.5)
        assert list(map(level, teacher.parameters())) == expected
    with pytest.raises(ValueError, match=r"no 'extra\.weight'"):
        ema_update_(view(student), view(teacher), 0.5)
    with pytest.raises(TypeError, match="both have names"):
        ema_update_(view(teacher), student.parameters(), 0.5)


def test_spent_generators_are_refused():
    teacher, student = constant(0), constant(2)
    generators = teacher.parameters(), student.parameters()
    ema_update_(*generators, 0.5)
    with pytest.raises(ValueError, match="used up"):
        ema_update_(*generators, 0.5)
    ema_update_(nn.ReLU().parameters(), nn.ReLU().parameters(), 0.5)
    assert level(teacher.weight) == 1


def test_bad_lists(backend):
    with pytest.raises(ValueError, match="1 averages for 0 tensors"):
        ema_update_([torch.zeros(1)], [], 0.5)
    with pytest.raises(TypeError, match="lists of tensors"):
        ema_update_(torch.zeros(1), torch.zeros(1), 0.5)


@pytest.mark.parametrize("step", [1, 2])
def test_autograd_notices_the_change(device, backend, step):
    average = torch.ones(4, device=device)[::step]
    result = (average * torch.ones_like(average, requires_grad=True)).sum()
    ema_update_([average], [torch.zeros_like(average)], 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_a_dispatch_mode_sees_the_op(device, native_backend):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    def update(*arguments):
        with Recorder():
            ema_update_(*arguments)

    update_and_check([randn(5, device=device)], [randn(5, device=device)], 0.5, update)
    assert torch.ops.pyutils.ema_update_.default in seen


def test_thread_count_does_not_change_the_result(native_backend, set_threads):
    start, tensors = [randn(size) for size in SIZES], [randn(size) for size in SIZES]
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        averages = [average.clone() for average in start]
        ema_update_(averages, tensors, 0.3)
        results.append(torch.cat(averages))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_opcheck(device):
    averages = [randn((3, 4), device=device), randn((4, 3), device=device).T]
    tensors = [randn((3, 4), torch.bfloat16, device), randn((3, 4), device=device)]
    for device_decay in (None, torch.tensor(0.5, dtype=torch.float64, device=device)):
        arguments = (averages, tensors, 0.9, device_decay)
        results = torch.library.opcheck(torch.ops.pyutils.ema_update_.default, arguments)
        assert set(results.values()) == {"SUCCESS"}


def test_compiled_with_a_changing_decay(device, compiling_backend):
    compiled = torch.compile(ema_update_, fullgraph=True)
    averages = [randn(5, device=device), randn((3, 4), device=device).T]
    tensors = [randn(5, torch.bfloat16, device), randn((4, 3), device=device)]
    update_and_check(averages, tensors, 0.9, compiled)
    for decay in torch.linspace(0, 1, 12, dtype=torch.float64, device=device):
        update_and_check(averages, tensors, decay.clone(), compiled)
