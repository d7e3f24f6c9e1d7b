"""Putting the patch on, reporting, and taking it off."""

import functools
import importlib
import multiprocessing
import sys

import pytest
import torch
import torch.nn.functional as F

import pyutils
from pyutils._core import torch_compat
from pyutils.patching._handle import REPLACEMENTS
from pyutils.patching._replacement import fingerprint
from tests.patching.compare import accelerated, kernels_run

LOGITS, TARGET = torch.randn(8, 40_000), torch.arange(8)


def loss_kernel_runs():
    with kernels_run() as kernels:
        F.cross_entropy(LOGITS, TARGET)
    return bool(kernels)


def test_patch_does_not_hide_unittests():
    assert "patch" not in pyutils.__all__


def test_remove_leaves_no_trace(known_torch):
    losses = pytest.importorskip("timm.loss")

    def state():
        ops = map(torch._C._dispatch_dump, ("aten::cross_entropy_loss", "aten::pad_sequence"))
        inherited = multiprocessing.current_process()._config
        return (
            list(ops),
            list(sys.meta_path),
            dict(vars(losses.SoftTargetCrossEntropy)),
            {*inherited},
        )

    before = state()
    assert not loss_kernel_runs()
    handle = pyutils.patch()
    assert loss_kernel_runs() and all(a != b for a, b in zip(state(), before, strict=True))
    handle.remove()
    handle.remove()
    assert not loss_kernel_runs() and state() == before
    assert accelerated(handle.report()) == 1


def test_a_block_inside_a_patched_run_leaves_it_patched(known_torch):
    with pyutils.patch() as outer:
        with pyutils.patch() as inner:
            assert inner is outer
        assert loss_kernel_runs()
    assert not loss_kernel_runs()


def test_the_report(known_torch):
    with pyutils.patch() as handle:
        assert "no call that pyutils can accelerate" in handle.report()
        F.cross_entropy(LOGITS, TARGET)
        F.cross_entropy(LOGITS[:, :10], TARGET)
        F.cross_entropy(LOGITS[:, :10], TARGET)
        assert handle.report().splitlines()[1:] == [
            "  torch cross_entropy: 1 of 3 calls accelerated",
            "    2 left alone: too small to gain",
        ]
        F.cross_entropy(LOGITS.clone().requires_grad_(), TARGET)
        assert "pyutils.fuse_loss(model, head=" in handle.report()


def test_an_unknown_torch_is_left_alone(monkeypatch):
    monkeypatch.setattr(torch_compat, "IS_TESTED_VERSION", False)
    with pyutils.patch() as handle:
        assert not loss_kernel_runs()
    assert f"torch was left alone: pyutils does not know its code in {torch.__version__}" in (
        handle.report()
    )


@pytest.mark.slow
@pytest.mark.parametrize("replacement", REPLACEMENTS, ids=lambda each: each.name)
def test_the_installed_libraries_are_known(replacement):
    """If this fails, read the new code, and add its fingerprint if the patch still matches it."""
    module = pytest.importorskip(replacement.module)
    found = fingerprint(module, replacement.name, *replacement.covers)
    assert found in replacement.fingerprints.split()


@pytest.fixture
def write_timm(tmp_path, monkeypatch):
    """Hides the real timm, and writes one whose loss is the real one's text, edited."""
    real = pytest.importorskip("timm.loss.cross_entropy")
    for name in ("timm", "timm.loss", "timm.loss.cross_entropy"):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)

    def write(old, new):
        (folder := tmp_path / "timm" / "loss").mkdir(parents=True)
        (folder.parent / "__init__.py").write_text("__version__ = '99.0'")
        (folder / "__init__.py").touch()
        (folder / "cross_entropy.py").write_text(real.__loader__.get_source(None).replace(old, new))

    yield write
    for name in ("timm", "timm.loss", "timm.loss.cross_entropy"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("edit", "is_known"), [("return (loss.mean())  # edited", True), ("return loss.sum()", False)]
)
def test_a_library_imported_later_is_patched_if_its_code_is_known(write_timm, edit, is_known):
    write_timm("return loss.mean()", edit)
    with pyutils.patch() as handle:
        assert "timm" not in sys.modules
        module = importlib.import_module("timm.loss.cross_entropy")
        loss = module.LabelSmoothingCrossEntropy()(LOGITS, TARGET)
    torch.testing.assert_close(loss, module.LabelSmoothingCrossEntropy()(LOGITS, TARGET))
    assert accelerated(handle.report()) == is_known
    assert ("does not know its code in 99.0" in handle.report()) != is_known
    assert "exec_module" not in vars(module.__loader__) | vars(module.__spec__.loader)


def test_the_patches_of_others_survive(monkeypatch):
    loss = pytest.importorskip("timm.loss").LabelSmoothingCrossEntropy
    original = loss.forward
    expected = 2 * loss()(LOGITS, TARGET)

    def double():
        inner = loss.forward
        loss.forward = functools.wraps(inner)(lambda *arguments: 2 * inner(*arguments))

    monkeypatch.setattr(loss, "forward", original)  # only so that it is put back
    with pyutils.patch():
        double()
    with kernels_run() as kernels:
        torch.testing.assert_close(loss()(LOGITS, TARGET), expected)
    assert not kernels
    with pyutils.patch():
        torch.testing.assert_close(loss()(LOGITS, TARGET), expected)
