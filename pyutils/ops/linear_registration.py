"""Registers an op that is a Python loop of matmuls, so that ``FlopCounterMode`` can count them.

A FLOP formula would have to be registered at import, and its module imports triton.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils.ops import native

Function = Callable[..., tuple[Tensor, ...]]


def register(
    name: str,
    signature: str,
    run: Function,
    fake: Function,
    setup_context: Callable[..., None],
    backward: Callable[..., tuple[Tensor | None, ...]],
) -> Function:
    """Define the op, and return the function by which to call it."""
    native.library.define(name + signature)
    op = getattr(torch.ops.pyutils, name).default
    native.library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=native.library)
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=native.library)
    methods = {"forward": run, "setup_context": setup_context, "backward": backward}
    in_the_open: Any = type(
        name, (torch.autograd.Function,), {key: staticmethod(f) for key, f in methods.items()}
    )

    def call(*arguments: Any) -> tuple[Tensor, ...]:
        return in_the_open.apply(*arguments) if _mode_is_watching() else op(*arguments)

    return call


def _mode_is_watching() -> bool:
    """Whether a dispatch mode is active that records no graph. A graph needs the op whole."""
    if torch.compiler.is_compiling() or torch_compat.is_eager() or torch.jit.is_tracing():
        return False
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return make_fx is None or make_fx.get_proxy_mode() is None
