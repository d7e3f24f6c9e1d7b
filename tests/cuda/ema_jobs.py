"""The EMA's part of jobs.py."""

import torch

from pyutils import ema_update_
from tests.cuda.job import Job


def ema_job(sizes, average_dtype=torch.float32, dtype=torch.float32, tensor_decay=False):
    def make_inputs():
        values = [(9 * torch.randn(sum(sizes))).to(kind) for kind in (average_dtype, dtype)]
        return [*values, torch.rand((), dtype=torch.float64)]

    def run(averages, tensors, decay):
        ema_update_(averages.split(sizes), tensors.split(sizes), decay if tensor_decay else 0.75)
        return [averages]

    return Job(make_inputs, run)


def shared_source_job(sizes):
    def run(first, second, tensors):
        triples = list(zip(*(t.split(sizes) for t in (first, second, tensors)), strict=True))
        averages = [average for triple in triples for average in triple[:2]]
        ema_update_(averages, [triple[2] for triple in triples for _ in range(2)], 0.75)
        return [first, second]

    return Job(lambda: [torch.randn(sum(sizes)) for _ in range(3)], run)


ODD_SIZES = [0, 1, 4099, 0, 7, 20001, 256]
EMA_JOBS = {
    "ema": ema_job(ODD_SIZES),
    "ema of bf16": ema_job(ODD_SIZES, dtype=torch.bfloat16, tensor_decay=True),
    "ema in fp16 of fp64": ema_job(ODD_SIZES, torch.float16, torch.float64),
    "ema of integers": ema_job(ODD_SIZES, torch.int16, torch.int16),
    "ema with two averages of each tensor": shared_source_job(ODD_SIZES),
    "ema in three launches": ema_job([5, 32] * 1100),
}
