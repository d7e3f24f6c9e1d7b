"""The kernels for probabilities and statistics stay inside their tensors, and leak nothing."""

import pytest
import torch
from torch.testing import assert_close

from pyutils import cross_entropy, token_stats
from support.memory import against_a_fence
from tests.loss.reference import DTYPES, loss_and_grads, stats_and_grads


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_access_beyond_a_tensor(native_backend, dtype, side):
    def results(logits, probabilities, weight, ids, class_dim):
        options = {"label_smoothing": 0.1, "skip_masked": True, "class_dim": class_dim}
        return (
            stats_and_grads(token_stats, [logits.movedim(class_dim, -1)], ids),
            loss_and_grads(
                cross_entropy, [logits], probabilities, weight, inplace_backward=True, **options
            ),
        )

    wide = torch.promote_types(dtype, torch.float32)
    for size in [1, 2, 7, 8, 9, 15, 16, 17, 33, 4099]:
        for class_dim in (0, 1):
            logits, probabilities = torch.randn(3, size).to(dtype), torch.rand(3, size, dtype=wide)
            rows, classes = logits.movedim(class_dim, -1).shape
            ids = torch.randint(classes, (rows, 2))
            tensors = (logits, probabilities, torch.rand(classes, dtype=wide), ids)
            fenced = [against_a_fence(tensor, side) for tensor in tensors]
            assert_close(results(*fenced, class_dim), results(*tensors, class_dim), rtol=0, atol=0)
