"""DTensor logits against float64 on the whole logits. Each launch makes many checks."""

import math
from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pyutils import (
    CrossEntropyLoss,
    LabelSmoothingCrossEntropy,
    cross_entropy,
    linear_cross_entropy,
    linear_token_stats,
    token_stats,
)
from support.ranks import run_ranks

IS_TORCH_2_11 = torch.__version__ < "2.12"


def start(*mesh_shape):
    torch.manual_seed(0)
    return init_device_mesh("cpu", mesh_shape)


def randn(*shape):
    return 3 * torch.randn(shape, dtype=torch.float64)


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def labels(classes, *rows):
    target = torch.randint(classes, rows)
    target.view(-1)[:3] = torch.tensor([0, -100, classes - 1])
    return target


def split(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def results_and_grads(function, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = function(*leaves)
    results = [whole(result) for result in (results if isinstance(results, tuple) else [results])]
    sum((x * (torch.arange(x.numel()).view(x.shape) % 3 + 0.5)).sum() for x in results).backward()
    for leaf in leaves:
        is_split = isinstance(leaf, DTensor) and any(p.is_shard() for p in leaf.placements)
        if is_split and not IS_TORCH_2_11:  # which replicates the gradient of an uneven leaf
            assert leaf.grad.placements == leaf.placements
    return results, [whole(leaf.grad) for leaf in leaves]


def assert_same(function, *inputs):
    """Holds the result on DTensors against that on whole tensors in one process."""
    expected = results_and_grads(function, *map(whole, inputs))
    assert_close(results_and_grads(function, *inputs), expected, rtol=1e-11, atol=1e-12)


def option_sets(rows, classes):
    weight, tokens = rand(classes), rand(*rows)
    tokens.view(-1)[-1] = 0
    everything = {"label_smoothing": 0.2, "z_loss": 0.01, "weight": weight, "token_weight": tokens}
    return [
        {},
        {"label_smoothing": 0.1, "z_loss": 0.01},
        {"label_smoothing": 1.0, "reduction": "sum"},
        {"softcap": 2.0, "normalizer": 7.0},
        everything,
        {**everything, "reduction": "none"},
    ]


def check_options(mesh, shape, class_dim, *placements):
    rows, classes = shape[:class_dim] + shape[class_dim + 1 :], shape[class_dim]
    logits = split(randn(*shape), mesh, *placements)
    for target, options in product(
        [labels(classes, *rows), rand(*shape)], option_sets(rows, classes)
    ):
        assert_same(
            lambda x, t=target, o=options: cross_entropy(x, t, class_dim=class_dim, **o), logits
        )


def _smoothing_and_z_loss():
    mesh = start(2)
    logits, target = randn(6, 11), labels(11, 6)

    def reference(logits):
        z_loss = logits.logsumexp(1)[target != -100].square().mean()
        return F.cross_entropy(logits, target, label_smoothing=0.1) + 0.01 * z_loss

    expected = results_and_grads(reference, logits)
    for context, given in product(
        [nullcontext, loss_parallel], [target, split(target, mesh, Replicate())]
    ):
        for criterion in [
            LabelSmoothingCrossEntropy(0.1, z_loss=0.01, inplace_backward=True),
            CrossEntropyLoss(label_smoothing=0.1, z_loss=0.01),
        ]:
            with context():
                actual = results_and_grads(
                    lambda x, c=criterion, t=given: c(x, t), split(logits, mesh, Shard(1))
                )
            assert_close(actual, expected, rtol=1e-12, atol=1e-13)

    half = logits.bfloat16()
    (loss,), (grad,) = results_and_grads(
        lambda x: cross_entropy(x, target, label_smoothing=0.1, z_loss=0.01),
        split(half, mesh, Shard(1)),
    )
    (exact_loss,), (exact_grad,) = results_and_grads(reference, half.double())
    assert_close((loss, grad), (exact_loss.bfloat16(), exact_grad.bfloat16()))


def test_smoothing_and_z_loss_inside_loss_parallel_or_not():
    run_ranks(_smoothing_and_z_loss)


def _options_and_layouts():
    mesh = start(2)
    check_options(mesh, (2, 3, 7), 2, Shard(2))
    check_options(mesh, (2, 5, 3), 1, Shard(1))
    check_options(mesh, (5, 4), 1, Shard(0))
    check_options(mesh, (5, 4), 1, Replicate())
    check_options(mesh, (4, 1), 1, Shard(1))  # rank 1 has no class

    logits, target, probabilities = randn(5, 7), labels(7, 5), rand(5, 7)
    sharded = split(logits, mesh, Shard(1))
    assert_same(lambda x: cross_entropy(x, torch.tensor(6)), split(logits[0], mesh, Shard(0)))
    assert_same(lambda x: cross_entropy(x, torch.full((5,), -100), normalizer=0), sharded)

    def learned(logits, target, weight, tokens):
        return cross_entropy(logits, target, weight, token_weight=tokens, label_smoothing=0.1)

    assert_same(lambda x, *rest: learned(x, target, *rest), sharded, rand(7), rand(5))
    for given in [probabilities, split(probabilities, mesh, Shard(1))]:
        assert_same(learned, sharded, given, rand(7), rand(5))

    partial = DTensor.from_local(logits / 2, mesh, [Partial()])
    assert_close(cross_entropy(partial, target).full_tensor(), F.cross_entropy(logits, target))

    logits[1] = math.nan  # an ignored row
    logits[0, 4:] = logits[2, :5] = -math.inf  # all of one rank's classes
    for options in [{}, {"label_smoothing": 0.1, "skip_masked": True, "weight": rand(7)}]:
        assert_same(
            lambda x, o=options: cross_entropy(x, target, **o), split(logits, mesh, Shard(1))
        )


def test_options_and_layouts():
    run_ranks(_options_and_layouts)


def _two_dimensional_mesh():
    mesh = start(2, 2)
    check_options(mesh, (3, 2, 7), 2, Shard(0), Shard(2))
    check_options(mesh, (4, 5), 1, Shard(1), Shard(1))
    check_options(mesh, (4, 5), 1, Replicate(), Shard(1))

    logits, target = split(randn(5, 7), mesh, Shard(0), Shard(1)), labels(7, 5)
    losses = cross_entropy(logits, split(target, mesh, Shard(0), Replicate()), reduction="none")
    assert losses.placements == (Shard(0), Replicate())
    assert_close(losses.full_tensor(), F.cross_entropy(whole(logits), target, reduction="none"))
    assert_same(lambda x: token_stats(x, target), logits)


def test_rows_and_classes_on_a_two_dimensional_mesh():
    run_ranks(_two_dimensional_mesh, world_size=4)


def _token_stats():
    mesh = start(2)
    logits = randn(2, 3, 7)
    logits[0, 0, 4:] = -math.inf
    logits[0, 1] = math.nan
    logits[1, 0, [2, 3, 5]] = logits[1, 1, [4, 6]] = 50.0  # ties, across ranks and within one
    target, top = labels(7, 2, 3), torch.randint(4, (2, 3, 3))
    top[0, 1] = top[1, 1, 0] = -100
    for ids, options in product([target, top], [{}, {"temperature": 0.7, "softcap": 5.0}]):
        assert_same(
            lambda x, t=ids, o=options: token_stats(x, t, **o), split(logits, mesh, Shard(2))
        )
    assert_same(lambda x: token_stats(x, labels(1, 3)), split(randn(3, 1), mesh, Shard(1)))


def test_token_stats():
    run_ranks(_token_stats)


class Collectives(TorchDispatchMode):
    """Records the name of each collective, and the size of the largest plain tensor in any op."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if "c10d" in func.namespace:
            self.names.append(func.name())
        if type(result) is torch.Tensor:
            self.largest = max(self.largest, result.numel())
        return result


def _nothing_is_gathered():
    mesh = start(2)
    logits, target = split(randn(8, 100), mesh, Shard(1)).requires_grad_(), labels(100, 8)
    with Collectives() as seen:
        cross_entropy(logits, target, label_smoothing=0.1, z_loss=0.01).backward()
    assert (seen.names, seen.largest) == (["c10d::allreduce_"] * 2, 8 * 50)
    with Collectives() as seen:
        token_stats(logits, target).entropy.sum().backward()
    assert (seen.names, seen.largest) == (["c10d::allreduce_"] * 3, 8 * 50)

    hidden = split(randn(8, 4), mesh, Replicate()).requires_grad_()
    weight = split(randn(100, 4), mesh, Shard(0)).requires_grad_()
    with Collectives() as seen:
        linear_cross_entropy(hidden, weight, target).backward()
    assert seen.largest == 8 * 50
    assert not any("gather" in name for name in seen.names)


def test_nothing_is_gathered():
    run_ranks(_nothing_is_gathered)


def _second_derivative_and_compiling():
    mesh = start(2)
    logits, target = split(randn(4, 7), mesh, Shard(1)), labels(7, 4)

    def loss(logits):
        return cross_entropy(logits, target, label_smoothing=0.1, z_loss=0.1)

    def penalty(logits):
        return torch.autograd.grad(loss(logits), logits, create_graph=True)[0]

    with pytest.raises(RuntimeError, match=r"need torch 2\.12") if IS_TORCH_2_11 else nullcontext():
        assert_same(penalty, logits)

    def stats(logits):
        return token_stats(2 * logits, target)[:2]

    for function in (loss, stats):
        compiled = torch.compile(
            function, fullgraph=torch.__version__ >= "2.14", backend="aot_eager"
        )
        assert_close(
            results_and_grads(compiled, logits), results_and_grads(function, whole(logits))
        )


def _compiled_with_a_target_out_of_range():
    logits = split(randn(3, 7), start(2), Shard(1))
    for function in (cross_entropy, token_stats):
        compiled = torch.compile(function)
        compiled(logits, labels(7, 3))
        for wrong in (7, -1, -7):
            with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
                compiled(logits, torch.tensor([0, -100, wrong]))


@pytest.mark.slow
@pytest.mark.compiles
def test_compiled_with_a_target_out_of_range():
    run_ranks(_compiled_with_a_target_out_of_range)


def test_second_derivative_and_compiling():
    run_ranks(_second_derivative_and_compiling)


def _tensor_parallel_head():
    mesh = start(2)
    hidden, target = randn(2, 3, 4), labels(7, 2, 3)
    head = torch.nn.Linear(4, 7, dtype=torch.float64)
    expected = results_and_grads(
        lambda *layer: F.cross_entropy(F.linear(*layer).mT, target, label_smoothing=0.1),
        hidden,
        *head.parameters(),
    )
    parallelize_module(head, mesh, ColwiseParallel(use_local_output=False))
    with loss_parallel():
        LabelSmoothingCrossEntropy(0.1)(head(hidden), target).div(2).backward()
    assert_close([whole(p.grad) for p in head.parameters()], expected[1][1:])

    def fused(hidden, weight, bias):
        return linear_cross_entropy(hidden, weight, target, linear_bias=bias, label_smoothing=0.1)

    hidden[0, 1] = math.nan  # an ignored token
    layer = (split(hidden, mesh, Replicate()), head.weight, head.bias)
    assert_close(results_and_grads(fused, *layer), expected)
    assert_same(lambda x, w, b: linear_token_stats(x, w, target, linear_bias=b), *layer)
    with pytest.raises(TypeError, match=r"must all be DTensors.*FSDP2"):
        fused(hidden, head.weight, head.bias)


def test_tensor_parallel_head():
    run_ranks(_tensor_parallel_head)


def _bad_input():
    mesh = start(2)
    logits = split(randn(3, 7), mesh, Shard(1))
    for function, wrong in product([cross_entropy, token_stats], [7, -1]):
        with pytest.raises(IndexError, match=f"target {wrong} at position 2"):
            function(logits, torch.tensor([0, -100, wrong]))
    with pytest.raises(ValueError, match=r"weight must have shape \(7,\)"):
        cross_entropy(logits, torch.arange(3), rand(4))
    local = randn(3, 2 + 3 * mesh.get_local_rank())
    lopsided = DTensor.from_local(local, mesh, [Shard(1)], shape=(3, 7), stride=(7, 1))
    with pytest.raises(ValueError, match="this rank's logits have shape"):
        cross_entropy(lopsided, torch.arange(3))


def test_bad_input_raises_on_every_rank():
    run_ranks(_bad_input)
