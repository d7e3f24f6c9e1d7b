"""The check on an op's first use, with the CPU standing in for a GPU."""

import itertools
import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pyutils
from pyutils.ops import native
from tests.cuda.emulator import DTYPE_CODES

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """The ops that have been checked, in order."""
    state = {"backend": "auto", "_verdicts": {}, "_reported": set()}
    for name, value in (state | {"_CHECKED_DEVICE_TYPES": ("cpu",)}).items():
        monkeypatch.setattr(native, name, value)
    ops = []
    for op, check in native.kernel_checks.items():

        def recorded(device, op=op, check=check):
            ops.append(op)
            return check(device)

        monkeypatch.setitem(native.kernel_checks, op, recorded)
    return ops


@pytest.fixture
def use_emulated_ema(monkeypatch):
    """Makes the EMA's op launch the emulated CUDA kernel."""
    monkeypatch.setattr(native, "shortcuts", native.Shortcuts())
    monkeypatch.setattr(native, "_reported", {"internals"})
    with torch.library._scoped_library("pyutils", "IMPL") as library:

        def use(emulator):
            def launch(averages, tensors, decay, device_decay):
                pairs = [
                    (a, t, a.numel(), DTYPE_CODES[a.dtype], DTYPE_CODES[t.dtype], 0)
                    for a, t in zip(averages, tensors, strict=True)
                ]
                emulator.call("ema", *[decay] * 16, None, len(pairs), *itertools.chain(*pairs))

            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that the CPU's kernel is overridden
                library.impl("ema_update_", launch, "CPU")

        yield use


def updated():
    average = torch.zeros(5, dtype=torch.bfloat16)
    pyutils.ema_update_([average], [torch.full_like(average, 8)], 0.75)
    return average.tolist()


@pytest.mark.slow
@pytest.mark.xdist_group("address")
@pytest.mark.filterwarnings("error")
def test_a_right_kernel_passes(build_emulator, use_emulated_ema):
    use_emulated_ema(build_emulator("address"))
    assert updated() == [2] * 5
    assert native.choose_path(CPU, op="ema") == native.OP


@pytest.mark.slow
@pytest.mark.xdist_group("address")
def test_a_wrong_kernel_falls_back_alone_and_says_so_once(
    build_emulator, use_emulated_ema, tmp_path, checked
):
    fault = ("../common/ema.h", "weight * (source - average)", "weight * source")
    use_emulated_ema(build_emulator("address").with_fault(tmp_path, *fault))
    with pytest.warns(pyutils.PyutilsWarning, match="ema disagrees with torch") as caught:
        assert updated() == updated() == [2] * 5
    assert len(caught) == 1 and checked == ["ema"]
    assert native.choose_path(CPU, op="ema") == native.FALLBACK
    assert native.choose_path(CPU, op="cross_entropy") == native.OP


@pytest.mark.parametrize("backend_name", ["auto", "native"])
def test_a_kernel_that_cannot_launch(use_emulated_ema, monkeypatch, backend_name):
    class Broken:
        def call(self, *arguments):
            raise RuntimeError("too many resources requested for launch")

    use_emulated_ema(Broken())
    monkeypatch.setattr(native, "backend", backend_name)
    expect = pytest.warns(RuntimeWarning) if backend_name == "auto" else pytest.raises(RuntimeError)
    with expect as caught:
        assert updated() == [2] * 5
    assert "too many resources" in str(caught[0] if backend_name == "auto" else caught.value)


@pytest.mark.filterwarnings("error")
def test_each_op_is_checked_once_and_draws_nothing(checked):
    logits, target = torch.ones(3, 4), torch.tensor([0, 1, 2])
    before = torch.get_rng_state(), random.getstate(), threading.active_count()
    for _ in range(2):
        updated()
        pyutils.cross_entropy(logits, target)
        pyutils.token_stats(logits, target)
        pyutils.distillation_loss(logits, logits)
        pyutils.pad_sequence([logits])
    assert checked == ["ema", "cross_entropy", "token_stats", "distillation", "pad"]
    assert all(native._verdicts.values())
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), threading.active_count()) == before[1:]


@pytest.mark.filterwarnings("error::pyutils.PyutilsWarning")
@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: FlopCounterMode(display=False)],
)
def test_the_callers_modes_do_not_reach_the_check(checked, context):
    with context():
        pyutils.cross_entropy(torch.ones(3, 4), torch.tensor([0, 1, 2]))
    assert checked == ["cross_entropy"] and all(native._verdicts.values())


def test_a_first_use_under_activation_checkpointing(checked):
    logits, target = torch.randn(3, 4, requires_grad=True), torch.tensor([0, 1, 2])
    loss = checkpoint(pyutils.cross_entropy, logits, target, use_reentrant=False)
    expected = torch.autograd.grad(F.cross_entropy(logits, target), logits)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), expected)
    assert checked == ["cross_entropy"]


@pytest.mark.compiles
def test_a_first_use_in_a_compile_leaves_the_check_out_of_the_graph(checked):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    logits, target = torch.randn(3, 4), torch.tensor([0, 1, 2])
    loss = torch.compile(pyutils.cross_entropy, backend=keep, fullgraph=True)(logits, target)
    torch.testing.assert_close(loss, F.cross_entropy(logits, target))
    assert checked == ["cross_entropy"] and all(native._verdicts.values())
    assert sum("pyutils" in str(node.target) for node in graphs[0].graph.nodes) == 1


def test_a_graph_capture_gets_no_unchecked_kernel(checked, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.warns(RuntimeWarning, match="graph capture"):
            assert native.choose_path(CPU, op="ema") == native.FALLBACK
    assert checked == []
    assert native.choose_path(CPU, op="ema") == native.DIRECT
