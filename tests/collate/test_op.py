"""Padding under autograd, the compiler and torch's other machinery."""

import numpy as np
import pytest
import torch
from torch import tensor
from torch.autograd import forward_ad

from pyutils import PadCollator, collate_fn, pad_sequence
from pyutils.ops.pad import pad_fallback
from tests.collate.reference import DTYPES, assert_same, padded, random_tensor
from tests.versions import OP_ERROR

pad_op = torch.ops.pyutils.pad.default


def make_rows(device, lengths=(3, 0, 2), dtype=torch.float64):
    return [torch.randn(n, 2, dtype=dtype, device=device, requires_grad=True) for n in lengths]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernel_and_fallback_match_the_reference(device, native_backend, dtype):
    rows = [random_tensor((2, n), dtype, device).T for n in (9, 0, 3)]
    expected = padded(rows, 1, left=True, multiple_of=4).transpose(0, 1)
    for kernel in (pad_op, pad_fallback):
        assert_same(kernel(rows, torch.ones(()).to(dtype), False, True, 4), expected)


@pytest.mark.parametrize(("batch_first", "left"), [(True, False), (False, True)])
def test_opcheck(device, batch_first, left):
    fill = tensor(-1.0, dtype=torch.float64)
    torch.library.opcheck(pad_op, (make_rows(device), fill, batch_first, left, 4))


@pytest.mark.parametrize(
    ("sequences", "fill", "multiple_of", "message"),
    [
        ([], tensor(0.0), 1, "is empty"),
        ([tensor(1.0)], tensor(0.0), 1, r"sequences\[0\] has no dimension"),
        ([torch.ones(1), tensor([1])], tensor(0.0), 1, r"sequences\[1\] .* dtype"),
        ([torch.ones(1, 2), torch.ones(1)], tensor(0.0), 1, r"sequences\[1\] .* trailing shape"),
        ([torch.ones(1)], tensor(0), 1, "fill must be"),
        ([torch.ones(1)], torch.ones(0), 1, "fill must be"),
        ([torch.ones(1)], tensor(0.0), 0, "multiple_of"),
    ],
)
def test_op_checks_its_arguments(native_backend, sequences, fill, multiple_of, message):
    with pytest.raises(OP_ERROR, match=message):
        pad_op(sequences, fill, True, False, multiple_of)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_gradients(device, backend, batch_first, side):
    def pad(*rows):
        return pad_sequence(rows, batch_first, 2.0, side)

    assert torch.autograd.gradcheck(pad, make_rows(device), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(pad, make_rows(device))


@pytest.mark.parametrize(
    "collate",
    [
        collate_fn,
        lambda rows: collate_fn(rows, cat_tensors=True),
        lambda rows: collate_fn([row.sum() for row in rows]),
        lambda rows: PadCollator(1, max_length=2, padding_side="left")([rows[0], rows[2].T[:, :1]]),
    ],
    ids=["pad", "cat", "0-d", "ragged and truncated"],
)
def test_gradients_reach_the_samples_of_a_collator(device, backend, collate):
    rows = make_rows(device)
    weights = torch.randn_like(collate(rows))
    grads = torch.autograd.grad((collate(rows) * weights).sum(), rows, materialize_grads=True)
    # The result is affine in the samples, so the gradient accounts for all of a change.
    change = collate(rows) - collate([torch.zeros_like(row) for row in rows])
    predicted = sum((grad * row).sum() for grad, row in zip(grads, rows, strict=True))
    torch.testing.assert_close(predicted, (change * weights).sum())


def test_gradient_has_each_samples_dtype(device, backend):
    narrow, wide = make_rows(device, [1], torch.float16) + make_rows(device, [2])
    pad_sequence([narrow.detach(), narrow, wide]).sum().backward()
    assert_same([narrow.grad, wide.grad], [torch.ones_like(narrow), torch.ones_like(wide)])


def test_gradient_beside_an_array(backend):
    row = torch.ones(2, dtype=torch.float64, requires_grad=True)
    pad_sequence([np.ones(3), row]).sum().backward()
    assert row.grad.tolist() == [1, 1]


def test_no_graph_without_grad_mode(device, backend):
    rows = make_rows(device)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            out = pad_sequence(rows, True)
        assert not out.requires_grad
        assert_same(out, padded([row.detach() for row in rows]))


def test_function_transforms(device, backend):
    x = torch.randn(4, 3, device=device)

    def pad(row):
        return pad_sequence([torch.ones(1, device=device), row[:2], row], True, -1)

    assert_same(torch.vmap(pad)(x), torch.stack([pad(row) for row in x]))
    grads = torch.vmap(torch.func.grad(lambda row: pad(row).sum()))(x)
    assert grads.tolist() == [[2, 2, 1]] * 4
    with forward_ad.dual_level():
        out = pad(forward_ad.make_dual(x[0], torch.ones_like(x[0])))
        assert forward_ad.unpack_dual(out).tangent.tolist() == [[0, 0, 0], [1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast_changes_nothing(device, backend, dtype):
    rows = make_rows(device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16):
        outputs = [pad_sequence(rows, True), collate_fn(rows, cat_tensors=True)]
    assert_same(outputs, [padded([row.detach() for row in rows]), torch.cat(rows)])


def check_compiled(device, compiler, cases):
    def pad(rows, value):
        return pad_sequence([2 * row for row in rows], False, value, "left").square()

    torch.compiler.reset()
    compiled = torch.compile(pad, fullgraph=True, backend=compiler)
    for lengths, value in cases:
        rows = make_rows(device, lengths)
        outputs = [function(rows, value) for function in (compiled, pad)]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), rows) for out in outputs))


@pytest.mark.parametrize("name", ["native", "python"])
def test_compiles_whole_as_lengths_and_values_change(device, monkeypatch, name):
    monkeypatch.setattr("pyutils.ops.native.backend", name)
    cases = [((3, 5, 2), 0), ((6, 2, 4), -1.5), ((2, 3, 9), 2.5), ((2, 3, 9), 7)]
    check_compiled(device, "aot_eager", cases)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("batch_first", "side"), [(True, "right"), (False, "left")])
def test_an_exported_graph_takes_other_lengths(device, batch_first, side, strict):
    class Pad(torch.nn.Module):
        def forward(self, a, b):
            return pad_sequence([a, b], batch_first, -1.0, side)

    def rows(*lengths):
        return tuple(torch.randn(n, 2, device=device) for n in lengths)

    shapes = [{0: torch.export.Dim(name)} for name in "ab"]
    graph = torch.export.export(Pad(), rows(3, 5), dynamic_shapes=shapes, strict=strict).module()
    for inputs in (rows(9, 2), rows(4, 4), rows(2, 3)):
        assert_same(graph(*inputs), Pad()(*inputs))


@pytest.mark.compiles
def test_compiles_with_inductor(device):
    check_compiled(device, "inductor", [((3, 5, 2), -1.0)])


def test_compiled_graph_calls_the_op_and_keeps_int64_exact(device):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    rows = [tensor([1, 2], device=device), tensor([3], device=device)]
    out = torch.compile(pad_sequence, fullgraph=True, backend=record)(rows, True, 2**63 - 1)
    assert out.tolist() == [[1, 2], [3, 2**63 - 1]]
    assert pad_op in [node.target for node in graphs[0].graph.nodes]
