"""Small uses of the public calls which, between them, reach every kernel and launch shape.

``python -m tests.cuda.jobs DEVICE`` checks them all, as something for compute-sanitizer to watch.
"""

import sys

import torch

from pyutils import cross_entropy, linear_cross_entropy, pad_sequence
from pyutils.ops import native
from tests.cuda.ema_jobs import EMA_JOBS
from tests.cuda.job import Job


def loss_job(shape, dtype=torch.float32, weighted=False, **options):
    def make_inputs():
        target = torch.randint(shape[1], (shape[0], *shape[2:]))
        target.view(-1)[1::5] = -100
        return [torch.randn(shape).to(dtype), target, torch.rand(shape[1]).to(dtype) + 0.5]

    def run(logits, target, weight):
        leaf = logits.detach().requires_grad_()
        weight = weight if weighted else None
        loss = cross_entropy(leaf, target, weight, label_smoothing=0.1, **options)
        return [loss.detach(), *torch.autograd.grad(loss.sum(), leaf)]

    return Job(make_inputs, run)


def linear_loss_job(tokens, width, classes):
    def make_inputs():
        features, weight = torch.randn(tokens, width), torch.randn(classes, width) / width
        return [features, weight, torch.randint(classes, (tokens,))]

    def run(features, weight, target):
        leaves = [tensor.detach().requires_grad_() for tensor in (features, weight)]
        loss = linear_cross_entropy(*leaves, target, chunk_size=16)
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    return Job(make_inputs, run)


def pad_job(lengths, step, dtype, **options):
    return Job(
        lambda: [torch.randint(100, (sum(lengths), *step)).to(dtype)],
        lambda steps: [pad_sequence(steps.split(lengths), padding_value=7, **options)],
    )


JOBS = EMA_JOBS | {
    "loss of narrow rows": loss_job((130, 10), reduction="none"),
    "loss of many rows": loss_job((17000, 3), weighted=True),
    "loss of middling rows": loss_job((33, 1000), torch.float16, reduction="sum"),
    "loss of wide rows": loss_job((5, 50257), torch.bfloat16),
    "loss in place": loss_job((3, 9001), inplace_backward=True),
    "loss with options": loss_job((9, 301), torch.float64, True, z_loss=0.01, softcap=2.0),
    "loss of images": loss_job((2, 19, 7, 9)),
    "linear loss": linear_loss_job(40, 8, 301),
    "pad in two launches": pad_job([3, 0, 1] * 700, (), torch.int64, batch_first=True),
    "pad of wide steps": pad_job([70, 5, 0, 33], (80,), torch.float32, padding_side="left"),
    "pad of bytes": pad_job([1500, 2], (3,), torch.uint8),
}

if __name__ == "__main__":
    native.backend = "native"
    torch.manual_seed(0)
    for name, job in JOBS.items():
        inputs = job.make_inputs()
        job.check(job.run(*(tensor.to(sys.argv[1], copy=True) for tensor in inputs)), inputs)
        print(f"{name}: right")
