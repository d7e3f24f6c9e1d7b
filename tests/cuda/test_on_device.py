"""What only a GPU can show: streams, graphs, synchronisation and assertions."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pyutils import EMA, token_stats
from pyutils.ops import native
from tests.cuda.jobs import JOBS
from tests.cuda.toolkit import ROOT
from tests.loss.reference import assert_rounded, reference_stats


@pytest.fixture(params=JOBS)
def job(request, monkeypatch):
    monkeypatch.setattr(native, "backend", "native")
    monkeypatch.setattr(native, "_verdicts", {})
    return JOBS[request.param]


def copies(tensors, device="cuda"):
    return [tensor.to(device, copy=True) for tensor in tensors]


def warm_up(job):
    """A kernel's first launch loads it, which waits for the device. Returns spent inputs."""
    tensors = copies(job.make_inputs())
    job.run(*tensors)
    torch.cuda.synchronize()
    return tensors


def test_every_run_gives_the_same_bits(job, device):
    inputs = job.make_inputs()
    first = job.run(*copies(inputs, device))
    job.check(first, inputs)
    for _ in range(5):
        torch.testing.assert_close(job.run(*copies(inputs, device)), first, rtol=0, atol=0)


@pytest.mark.cuda
def test_pinned_inputs_on_a_side_stream(job):
    tensors = warm_up(job)
    inputs = [tensor.pin_memory() for tensor in job.make_inputs()]
    with torch.cuda.stream(torch.cuda.Stream()):
        # A launch on any other stream would overtake the copies, and read the spent inputs.
        torch.cuda._sleep(400_000_000)
        for tensor, values in zip(tensors, inputs, strict=True):
            tensor.copy_(values, non_blocking=True)
        results = job.run(*tensors)
    torch.cuda.synchronize()
    job.check(results, inputs)


@pytest.mark.cuda
def test_a_graph_replays_on_new_values(job):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        tensors = warm_up(job)
    with torch.cuda.graph(graph, stream=stream):
        results = job.run(*tensors)
    for _ in range(2):
        inputs = job.make_inputs()
        for tensor, values in zip(tensors, inputs, strict=True):
            tensor.copy_(values)
        graph.replay()
        job.check(results, inputs)


@pytest.fixture
def without_waiting():
    def call(function, *arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return function(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return call


@pytest.mark.cuda
def test_nothing_synchronises(job, without_waiting):
    inputs = job.make_inputs()
    job.check(without_waiting(job.run, *copies(inputs)), inputs)


@pytest.mark.cuda
def test_an_ema_object_does_not_synchronise(without_waiting):
    model = torch.nn.BatchNorm1d(5, device="cuda")
    ema = EMA(model, 0.75, warmup=False, buffers="copy")
    model.weight.data.fill_(5)
    model.num_batches_tracked.fill_(3)
    without_waiting(ema.update)
    assert ema.shadow["weight"].tolist() == [2] * 5
    assert ema.shadow["num_batches_tracked"] == 3


@pytest.mark.cuda
def test_each_device_from_a_thread_that_is_new_to_cuda(job):
    inputs = job.make_inputs()

    def run(tensors):
        return job.run(*tensors), torch.cuda.current_device()

    for index in range(torch.cuda.device_count()):
        with ThreadPoolExecutor(1) as thread:
            results, current = thread.submit(run, copies(inputs, f"cuda:{index}")).result()
        assert current == 0
        assert {result.device.index for result in results} == {index}
        job.check(results, inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("softcap", [None, 1.0, 30.0])
def test_the_approximate_exp_and_tanh_keep_their_digits(device, native_backend, dtype, softcap):
    """The emulation has the host's exp2 and reciprocal, where a GPU has its own."""
    logits = (4 * torch.randn(64, 4099, device=device)).to(dtype)
    target = torch.randint(4099, (64, 8), device=device)
    *results, _ = token_stats(logits, target, softcap=softcap)
    *exact, _ = reference_stats(logits.double(), target, softcap=softcap)
    for result, value in zip(results, exact, strict=True):
        assert_rounded(result, value, torch.float32)


BAD_TARGET = """
import sys, torch, pyutils
pyutils.ops.native.backend = "native"
target = torch.tensor([0, int(sys.argv[1])], device="cuda")
getattr(pyutils, sys.argv[2])(torch.zeros(2, 9, device="cuda"), target)
torch.cuda.synchronize()
"""


# In a child, since the failure leaves CUDA unusable.
@pytest.mark.cuda
@pytest.mark.parametrize("target", [-1, 9])
@pytest.mark.parametrize("function", ["cross_entropy", "token_stats"])
def test_a_bad_target_is_a_device_side_assertion(function, target):
    command = [sys.executable, "-c", BAD_TARGET, str(target), function]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert child.returncode != 0
    assert "device-side assert" in child.stderr
    assert "a target is out of bounds" in child.stdout + child.stderr
