"""Measuring memory: torch's tensors exactly, and on Linux the whole heap without mapped files."""

import ctypes
import gc
import mmap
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


def against_a_fence(values, side):
    """A copy of ``values`` that touches a page to which any access is fatal."""
    page = mmap.PAGESIZE
    room = -(-values.nbytes // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    offset = page if side == "start" else page + room - values.nbytes
    fenced = torch.frombuffer(memory, dtype=values.dtype, count=values.numel(), offset=offset)
    return fenced.view(values.shape).copy_(values)
