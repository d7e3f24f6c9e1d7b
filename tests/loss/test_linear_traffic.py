"""The GPU's branch of the chunk loop for a large model's head in bfloat16, on meta tensors."""

import pytest
import torch
import torch.nn.functional as F

from pyutils import linear_cross_entropy, linear_token_stats
from pyutils.ops import linear_chunks, native
from tests.loss.traffic import Traffic

WIDTH, CLASSES = 4096, 128256
WEIGHT_BYTES = 2 * WIDTH * CLASSES

needs_widening = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="meta tensors cannot take the GPU's widening matmul"
)


@pytest.fixture(autouse=True)
def _meta_stands_for_a_gpu(monkeypatch):
    monkeypatch.setattr(native, "supports", lambda device, op: True)
    monkeypatch.setattr(
        linear_chunks, "_matmul_can_widen", lambda like: torch.__version__ >= "2.13"
    )


def count(loss_of, tokens, trains_weight=True):
    kind = {"device": "meta", "dtype": torch.bfloat16}
    input = torch.empty(tokens, WIDTH, **kind, requires_grad=True)
    weight = torch.empty(CLASSES, WIDTH, **kind, requires_grad=trains_weight)
    target = torch.empty(tokens, device="meta", dtype=torch.int64)
    with Traffic() as traffic:
        loss_of(input, weight, target).backward()
    return traffic


def eager(input, weight, target):
    return F.cross_entropy(F.linear(input, weight), target)


@pytest.mark.parametrize("tokens", [2048, 8192])
def test_up_to_twice_the_width_nothing_is_summed_or_scaled(tokens):
    ours, logits_bytes = count(linear_cross_entropy, tokens), 2 * tokens * CLASSES
    # Each of three matmuls passes over the weight and the logits, and the loss thrice over those.
    assert ours.moved == pytest.approx(3 * WEIGHT_BYTES + 6 * logits_bytes, rel=0.04)
    assert ours.peak == pytest.approx(WEIGHT_BYTES + logits_bytes + 2 * tokens * WIDTH, rel=1e-4)
    # Beyond eager's: a flag for each token, and the divisor and upstream gradient in float32.
    assert ours.peak <= count(eager, tokens).peak + tokens + 8


@needs_widening
def test_more_tokens_go_in_chunks_as_large_as_the_weight():
    tokens, chunks = 32768, 8
    ours, logits_bytes = count(linear_cross_entropy, tokens), 2 * tokens * CLASSES
    # A chunk reads the weight twice, and reads and writes the float32 sum. One pass ends it.
    expected = (6 * chunks - 2 + 3) * WEIGHT_BYTES + 6 * logits_bytes
    assert ours.moved == pytest.approx(expected, rel=0.03)
    assert ours.peak == pytest.approx(3 * WEIGHT_BYTES + 2 * tokens * WIDTH, rel=1e-3)


def test_a_frozen_head_keeps_small_chunks():
    assert count(linear_cross_entropy, 8192, trains_weight=False).peak <= 2 * 8192 * CLASSES / 6


def test_token_stats_hold_no_more_than_the_loss():
    stats = count(lambda *tensors: linear_token_stats(*tensors).log_prob.sum(), 32768)
    assert stats.peak == pytest.approx(count(linear_cross_entropy, 32768).peak, rel=1e-3)
