"""On a torch that lacks a recent private name, the package imports, and is right."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import pyutils
from pyutils._core import torch_compat
from pyutils.ops import native
from support.processes import output_of

PACKAGE = Path(pyutils.__path__[0])


def on_a_changed_torch(*changes):
    lines = output_of("-m", "tests.changed_torch", *changes, PYUTILS_BACKEND="native").splitlines()
    return dict(zip(changes, map(json.loads, lines), strict=True))


def test_this_torch_has_every_name():
    assert [name for name, found in torch_compat.FOUND.items() if not found] == []
    assert native.shortcuts.direct_calls and native.shortcuts.keys_read_in_place
    assert native.shortcuts.forged_handles == torch_compat.IS_TESTED_VERSION


def test_each_name_can_be_missing():
    for name, outcome in on_a_changed_torch(*torch_compat.FOUND).items():
        assert outcome["error"] is None, f"without {name}: {outcome['error']}"
        assert name in outcome["missing"]
        assert len(outcome["warnings"]) == 1 and "slower paths" in outcome["warnings"][0], name


def test_no_handle_is_forged_on_an_untested_version():
    (outcome,) = on_a_changed_torch("version=9.1.0").values()
    has_public_handles = torch.__version__ >= "2.14"
    assert outcome["error"] is None, outcome["error"]
    assert outcome["shortcuts"][:2] == [has_public_handles, False]
    assert len(outcome["warnings"]) == (not has_public_handles)


def test_private_torch_names_stay_in_one_file():
    def private_names(path):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        uses = (
            ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Attribute | ast.ImportFrom)
        )
        pattern = r"(from )?(torch|nn)\b[\w., ]*[. ]_[A-Za-z]"
        return [use for use in uses if re.match(pattern, use)]

    users = {path.name for path in PACKAGE.rglob("*.py") if private_names(path)}
    assert users == {"torch_compat.py"}


def test_only_ops_use_the_binary():
    users = (
        p for p in PACKAGE.rglob("*.py") if re.search(r"(native|pyutils)\._C\b", p.read_text())
    )
    assert {path.parent.name for path in users} == {"ops"}


@pytest.mark.parametrize(
    "make",
    [
        lambda values: torch._neg_view(-values),
        lambda values: torch._efficientzerotensor(2),
        lambda values: torch._to_functional_tensor(values),
        lambda values: values.to_mkldnn(),
        lambda values: values.to_sparse(),
    ],
    ids=["negative view", "zero tensor", "functional", "mkldnn", "sparse"],
)
def test_only_harmless_dispatch_keys_are_let_in(make):
    def others(tensor):
        return torch_compat.dispatch_keys(tensor) & ~torch_compat.harmless_dispatch_keys()

    with torch.inference_mode():
        assert not others(torch.ones(2))
    assert not others(torch.nn.Parameter(torch.ones(2)))
    assert others(make(torch.ones(2)))


def test_each_kernel_shows_in_the_profiler(native_backend):
    model = torch.nn.Linear(2, 3)
    ema = pyutils.EMA(model)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        batch = pyutils.pad_sequence([torch.ones(2), torch.ones(1)], True)
        pyutils.cross_entropy(model(batch), torch.tensor([0, 2])).backward()
        ema.update()
    names = " ".join(event.name for event in profiler.events())
    for kernel in ("pad", "cross_entropy", "cross_entropy_backward", "ema_update"):
        assert re.search(rf"pyutils::{kernel}_?\b", names), kernel
