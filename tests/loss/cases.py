"""Inputs and checks that the tests of several losses share."""

from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

VIEWS = {
    "contiguous": lambda make, shape: make(shape),
    "shifted": lambda make, shape: make((shape[0], shape[1] + 1, *shape[2:]))[:, :-1],
    "reversed dims": lambda make, shape: make(shape[::-1]).permute(*range(len(shape))[::-1]),
    "gaps": lambda make, shape: make((*shape[:-1], 2 * shape[-1] + 1))[..., 1::2],
    "expanded": lambda make, shape: make((1, *shape[1:])).expand(shape),
}


@st.composite
def option_sets(draw):
    reduction = draw(st.sampled_from(["none", "mean", "sum"]))
    return {
        "reduction": reduction,
        "ignore_index": draw(st.sampled_from([-100, 1])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.1, 1.0])),
        "z_loss": draw(st.sampled_from([0.0, 0.01])),
        "softcap": draw(st.sampled_from([None, 5.0, 30.0])),
        "normalizer": draw(st.sampled_from([None, 7.0])) if reduction == "mean" else None,
        "weight": draw(st.booleans()),
        "token_weight": draw(st.booleans()),
    }


def with_tensors(options, rows, classes, device):
    """Draws the targets, and the weights that ``option_sets`` asked for."""
    target = torch.randint(classes, rows)
    target[torch.rand(rows) < 0.2] = options["ignore_index"]
    token_weight = torch.randint(4, rows) / 2
    target.view(-1)[0], token_weight.view(-1)[0] = 0, 1
    return target.to(device), {
        **options,
        "weight": (torch.rand(classes) + 0.5).to(device) if options["weight"] else None,
        "token_weight": token_weight.to(device) if options["token_weight"] else None,
    }


def layer(device, rows=(11,), width=6, classes=17, dtype=torch.float64):
    shapes = [(*rows, width), (classes, width), (classes,)]
    return [(torch.randn(shape) / 2).to(device, dtype) for shape in shapes]


def matmul_flops(run):
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = mock.MagicMock(parents={"Global"})  # whose hooks would read the logits
    with counter:
        run()
    return counter.get_total_flops()


def assert_opcheck(op, *arguments):
    assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def in_full_precision(backend, logits):
    """Asked for a 16-bit loss, the fallback rounds as torch does. These options prevent that."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    return {"dtype": wide if backend == "python" else logits.dtype}


def roundings_of_torch(results, exact):
    """The bound for the fallback: the error of torch's own call, which depends on the processor.

    The fallback adds a product and two sums, each of which may round the other way.
    """
    errors = [(x - e).abs().max() / e.abs().max() for x, e in zip(results, exact, strict=True)]
    return max(errors).item() / torch.finfo(results[0].dtype).eps + 3 / 2


# For the logits (2, 1, 0, -1) and a teacher's (0, 2, 0, 1).
known_distillations = pytest.mark.parametrize(
    ("beta", "temperature", "loss", "grad"),
    [
        (0, 1, 0.840515, [0.561320, -0.373413, 0.004550, -0.192457]),
        (1, 1, 1.040451, [0.652396, -0.470646, -0.085996, -0.095754]),
        (0.5, 1, 0.206366, [0.123526, -0.091199, -0.007073, -0.025254]),
        (0.25, 2, 0.047144, [0.027891, -0.014850, 0.000015, -0.013056]),
    ],
)
