"""The CPU kernels with NEON, against float64. `make test-arm` runs these."""

import itertools
import math

import pytest
import torch

from tests.cuda import ema, pad
from tests.cuda.distillation import Distillation
from tests.cuda.emulator import DTYPE_CODES, FLOATS, at_offset
from tests.cuda.logits import classes_first, random_logits
from tests.cuda.loss import Loss, random_loss
from tests.cuda.token_stats import random_stats

pytestmark = pytest.mark.arm

LAYOUTS = {
    "narrow": lambda dtype: random_logits(2, 19, 3, dtype=dtype),
    "misaligned": lambda dtype: at_offset(random_logits(2, 5, 301, dtype=dtype), 1),
    "wide, on two threads": lambda dtype: random_logits(1, 5, 50257, dtype=dtype),
    "classes first": lambda dtype: classes_first(2, 37, 21, dtype),
    "strided": lambda dtype: random_logits(2, 5, 89, dtype=dtype)[..., ::2],
}


@pytest.fixture(params=itertools.product(LAYOUTS, FLOATS), ids=str)
def make_logits(request):
    layout, dtype = request.param
    return lambda: LAYOUTS[layout](dtype)


def weights(logits, *shape):
    return (torch.rand(shape) + 0.5).to(torch.promote_types(logits.dtype, torch.float32))


def test_cross_entropy(arm, make_logits):
    logits = make_logits()
    random_loss(logits).check(arm)
    options = {"z_loss": 0.01, "softcap": 3.0, "class_weight": weights(logits, logits.shape[-1])}
    random_loss(logits, reduction="none", **options).check(arm)
    Loss(logits, make_logits().softmax(-1)).check(arm)


def test_token_stats(arm, make_logits):
    random_stats(make_logits()).check(arm)
    random_stats(make_logits(), count=3, temperature=0.7, softcap=3.0).check(arm)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_distillation(arm, make_logits, beta):
    Distillation(make_logits(), make_logits(), beta, 0.7, 2.0).check(arm)


def test_ema_in_every_mix_of_dtypes(arm):
    cases = itertools.product([1, 7, 257, 100_003], itertools.product(FLOATS, repeat=2))
    ema.check(arm, [ema.random_pair(size, dtypes, (1, 2)) for size, dtypes in cases], 0.75, 0.9999)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_converts_as_in_torch(arm, dtype):
    """A decay of 0 copies, so this shows the loads and stores alone."""
    narrow = torch.arange(-(2**15), 2**15).short().view(dtype)
    ordered = narrow[narrow.isfinite()].double().sort().values
    ties = ((ordered[1:] + ordered[:-1]) / 2).float()
    nudged = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    wide = torch.cat([ties, *nudged, torch.tensor([3.4e38, -3.4e38, math.inf, math.nan])])
    for source, to in [(narrow, torch.float32), (wide, dtype)]:
        result = torch.zeros_like(source, dtype=to)
        ema.update(arm, [(result, source)], 0.0)
        torch.testing.assert_close(result, source.to(to), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [*DTYPE_CODES, torch.int64], ids=str)
@pytest.mark.parametrize("left", [False, True])
def test_padding(arm, dtype, left):
    for step, batch_first in itertools.product([(), (3,)], [True, False]):
        rows = [pad.random_sequence(length, step, dtype, 1) for length in (0, 1, 33, 9000)]
        pad.check(arm, rows, 9001, batch_first, left)
