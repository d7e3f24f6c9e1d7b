"""Whatever a model does between its head and its loss, the result is that of real logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("transformers")

from pyutils.integrations.hf._deferred import DeferredHead, DeferredLogits, real


def overwrite(x):
    x[..., 0] = 3.0
    return x * 2


def read_without_grad(x):
    with torch.no_grad():
        x.argmax(-1)
    return x


RECORDED = {
    "scales": lambda x: 3 * (x / 0.7) * -0.5,
    "softcap": lambda x: F.tanh(x / 2) * 2,
    "negative cap": lambda x: torch.tanh(x * 0.3) / -0.4,
    "bare tanh": lambda x: x.tanh(),
    "casts": lambda x: x.float().contiguous().to(x.device).to(dtype=torch.float32),
    "slices": lambda x: (x * 2)[:, 1:][..., :7][:1, :-1, :],
}
MADE_REAL = {
    "two tanh": lambda x: x.tanh().tanh(),
    "zero": lambda x: x * 0,
    "tensor factor": lambda x: torch.linspace(1, 2, 9) * x * torch.tensor(2.0),
    "operators": lambda x: (1 - x) + (-x) ** 2 + (x > 0) + x,
    "in a list": lambda x: torch.cat([x, x * 2], dim=1),
    "by keyword": lambda x: torch.clamp(input=x, max=0.5),
    "index": lambda x: x[:, [0, 2]][None],
    "in place": lambda x: (x.mul_(3), x / 2)[1],
    "assignment": overwrite,
    "read without grad": read_without_grad,
}


@pytest.mark.parametrize("name", RECORDED | MADE_REAL)
def test_equals_real_logits(name):
    change = (RECORDED | MADE_REAL)[name]
    layer, hidden = nn.Linear(5, 9), torch.randn(2, 4, 5, requires_grad=True)
    logits, deferred = change(layer(hidden)), change(DeferredHead(layer)(hidden))
    target = torch.randint(7, logits.shape[:-1])
    assert (deferred.shape, deferred.dtype) == (logits.shape, logits.dtype)
    assert (isinstance(deferred, DeferredLogits) and deferred.is_deferred) == (name in RECORDED)

    def with_gradients(loss):
        return loss, torch.autograd.grad(loss, [hidden, *layer.parameters()])

    def loss_of(logits):
        return F.cross_entropy(logits.flatten(0, -2), target.flatten())

    expected = with_gradients(loss_of(logits))
    if name in RECORDED:
        torch.testing.assert_close(with_gradients(deferred.cross_entropy(target)), expected)
    torch.testing.assert_close(with_gradients(loss_of(real(deferred))), expected)


def test_is_made_real_once_and_under_the_autocast_of_the_head():
    layer, hidden = nn.Linear(5, 9), torch.randn(4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        expected, deferred = layer(hidden), DeferredHead(layer)(hidden)
    assert deferred.dtype == torch.bfloat16
    assert torch.equal(deferred.materialize(), expected)
    assert deferred.materialize() is deferred.materialize()
