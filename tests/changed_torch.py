"""``python -m tests.changed_torch CHANGE...`` imports pyutils beside a changed torch, and uses it.

A change is a path below ``torch`` to hide, or ``version=X``. Each runs in a fork of its own, and
prints one line of JSON.
"""

import builtins
import json
import os
import sys
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close


class Without:
    """Stands for a module or class, less one name. torch itself still needs the real one."""

    def __init__(self, real, path):
        self.real, self.path = real, path

    def __getattr__(self, name):
        if [name] == self.path:
            raise AttributeError(name)
        value = getattr(self.real, name)
        return Without(value, self.path[1:]) if name == self.path[0] else value


def hide(path):
    real_import = builtins.__import__

    def import_without(name, globals=None, *args, **kwargs):
        module = real_import(name, globals, *args, **kwargs)
        importer = (globals or {}).get("__name__", "")
        hidden = module is torch and importer == "pyutils._core.torch_compat"
        return Without(torch, path.split(".")) if hidden else module

    builtins.__import__ = import_without


def use(pyutils):
    values = torch.tensor([1.0, 2.0])
    padded = pyutils.pad_sequence([values, torch._neg_view(values)[:1]], True)
    assert padded.tolist() == [[1, 2], [-1, 0]]
    collate = pyutils.PadCollator(masks={"ids": "mask"})
    samples = [{"ids": [1, 2], "x": values}, {"ids": [3], "x": values[:1]}]
    (in_worker,) = torch.utils.data.DataLoader(samples, 2, num_workers=1, collate_fn=collate)
    for batch in (collate(samples), in_worker):
        assert batch["ids"].tolist() == [[1, 2], [3, 0]] and batch["x"].tolist() == [[1, 2], [1, 0]]
        assert batch["mask"].tolist() == [[True, True], [True, False]]

    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    assert pyutils.has_batchnorms(model)
    ema = pyutils.EMA(model, 0.5, warmup=False, buffers="copy")
    for _ in range(2):
        expected = ema.shadow["0.bias"] / 2 + 2
        model[0].bias = nn.Parameter(torch.full((3,), 4.0))
        ema.update()
        assert_close(ema.shadow["0.bias"], expected)

    x, target = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 1, 2, 0])
    (expected,) = torch.autograd.grad(F.cross_entropy(x.exp(), target), x)
    assert_close(torch.autograd.grad(pyutils.cross_entropy(x.exp(), target), x)[0], expected)
    # exp keeps its result for backward, and under hooks nothing would notice an overwrite.
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        logits = x.exp()
    loss = pyutils.cross_entropy(logits, target, inplace_backward=True)
    assert_close(torch.autograd.grad(loss, x)[0], expected)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones(4, 3).tril())
        slopes = [
            torch.autograd.forward_ad.unpack_dual(loss_of(dual, target)).tangent
            for loss_of in (pyutils.cross_entropy, F.cross_entropy)
        ]
    assert_close(*slopes)


def outcome_of(change):
    if change.startswith("version="):
        torch.__version__ = type(torch.__version__)(change.removeprefix("version="))
    else:
        hide(change)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import pyutils

        use(pyutils)
    return {
        "error": None,
        "missing": [n for n, found in pyutils._core.torch_compat.FOUND.items() if not found],
        "shortcuts": pyutils.ops.native.shortcuts,
        "warnings": [str(w.message) for w in caught if "pyutils" in str(w.message)],
    }


def warm_up():
    """What torch loads on first use is loaded once, before the forks."""
    import torch._dynamo

    assert_close(0, 0)
    with torch.autograd.forward_ad.dual_level():
        torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warm_up()
    for change in sys.argv[1:]:
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0, f"crashed with the change {change}"
            continue
        try:
            outcome = outcome_of(change)
        except Exception:
            outcome = {"error": traceback.format_exc()}
        print(json.dumps(outcome), flush=True)
        os._exit(0)
