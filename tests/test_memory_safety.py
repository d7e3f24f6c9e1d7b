"""The CPU kernels stay inside their tensors, and hold on to nothing between calls."""

import pytest
import torch
from torch.testing import assert_close

from pyutils import EMA, PackCollator, PostHocEMA, cross_entropy, ema_update_, token_stats
from support.memory import against_a_fence, heap_bytes
from support.ranks import run_ranks
from tests.loss.reference import DTYPES, loss_and_grads


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_access_beyond_a_tensor(native_backend, dtype, side):
    def fenced(*tensors):
        return [against_a_fence(tensor, side) for tensor in tensors]

    for size in [*range(1, 19), 33, 4099]:
        for average_dtype in DTYPES:
            average, weight = torch.randn(size).to(average_dtype), torch.randn(size).to(dtype)
            averages = fenced(average)
            ema_update_([*averages, average], [*fenced(weight), weight], 0.5)
            assert torch.equal(averages[0], average)

        for class_dim in (0, 1):
            logits = torch.randn(3, size).to(dtype)
            rows, classes = logits.movedim(class_dim, -1).shape
            wide = torch.promote_types(dtype, torch.float32)
            weights = torch.rand(classes, dtype=wide), torch.rand(rows, dtype=wide)
            tensors = (logits, torch.randint(classes, (rows,)), *weights)
            options = {"label_smoothing": 0.1, "class_dim": class_dim, "inplace_backward": True}
            results = [
                loss_and_grads(cross_entropy, [x], target, weight, token_weight=tokens, **options)
                for x, target, weight, tokens in (fenced(*tensors), tensors)
            ]
            assert_close(*results, rtol=0, atol=0)


def heap_growth_over_many_calls(kernel, folder):
    model = torch.nn.Linear(3, 3)
    logits, target = torch.randn(4, 9, requires_grad=True), torch.arange(4)
    weight = torch.rand(9)
    gapped = [torch.zeros(8)[::2]], [torch.ones(4)]
    soft, pack = torch.rand(4, 9), PackCollator()
    call = {
        "EMA": EMA(model).update,
        "EMA op": lambda: torch.ops.pyutils.ema_update_.default(*gapped, 0.5, None),
        "loss": lambda: cross_entropy(logits, target, weight).backward(),
        "probabilities": lambda: cross_entropy(logits, soft).backward(),
        "token statistics": lambda: token_stats(logits, target).entropy.backward(weight[:4]),
        "post-hoc EMA": PostHocEMA(model, folder).update,
        "packing": lambda: pack([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]),
    }[kernel]
    readings = []
    for calls in (2_000, 100_000):
        for _ in range(calls):
            call()
        readings.append(heap_bytes())
    return readings[1] - readings[0]


@pytest.mark.parametrize(
    "kernel",
    ["EMA", "EMA op", "loss", "probabilities", "token statistics", "post-hoc EMA", "packing"],
)
def test_memory_stays_flat(kernel, tmp_path):
    (growth,) = run_ranks(
        heap_growth_over_many_calls, kernel, tmp_path, world_size=1, start_group=False, timeout=300
    )
    assert growth < 400_000  # malloc's smallest block, once a call, would be eight times this
