"""Measuring memory: torch's tensors exactly, and on Linux the whole heap without mapped files."""

import gc
import re
import threading
from collections.abc import Callable
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


def heap_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def peak_heap_growth():
    """Yield a function that gives the largest growth so far. The heap is sampled every 2 ms."""
    samples = [heap_bytes()]
    done = threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(heap_bytes())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield lambda: max(samples) - samples[0]
    finally:
        done.set()
        thread.join()


def extra_peak_bytes(run: Callable[[], object], device: str = "cpu") -> int:
    """The most tensor memory that ``run`` holds at once, beyond what existed before it."""
    if device == "cuda":
        # A thread's first matrix product takes a workspace, and backward has its own thread.
        warm_up = torch.ones(2, 2, device=device, requires_grad=True)
        torch.addmm(warm_up[0], warm_up, warm_up).sum().backward()
        gc.collect()
        # Requested bytes, as allocated ones depend on which cached blocks happen to be free.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    # Without acc_events, torch 2.11 warns about cycles, of which there is only one.
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
