"""Small uses of the public calls which, between them, reach every kernel and launch shape.

``python -m tests.cuda.jobs DEVICE`` checks them all, as something for compute-sanitizer to watch.
"""

import math
import sys

import torch

from pyutils import (
    cross_entropy,
    distillation_loss,
    linear_cross_entropy,
    pad_sequence,
    token_stats,
)
from pyutils.ops import native
from tests.cuda.ema_jobs import EMA_JOBS
from tests.cuda.job import Job


def loss_job(shape, dtype=torch.float32, weighted=False, **options):
    options.setdefault("label_smoothing", 0.1)

    def make_inputs():
        target = torch.randint(shape[1], (shape[0], *shape[2:]))
        target.view(-1)[1::5] = -100
        return [torch.randn(shape).to(dtype), target, torch.rand(shape[1]).to(dtype) + 0.5]

    def run(logits, target, weight):
        leaf = logits.detach().requires_grad_()
        weight = weight if weighted else None
        loss = cross_entropy(leaf, target, weight, **options)
        return [loss.detach(), *torch.autograd.grad(loss.sum(), leaf)]

    return Job(make_inputs, run)


def shifted_loss_job(shape, dtype):
    """The gradient's rows are aligned unlike those of the logits."""

    def run(logits, target):
        leaf = logits[:, :-1].detach().requires_grad_()
        loss = cross_entropy(leaf, target[:, 1:], class_dim=-1)
        return [loss.detach(), *torch.autograd.grad(loss, leaf)]

    return Job(lambda: [torch.randn(shape).to(dtype), torch.randint(shape[-1], shape[:-1])], run)


def masked_loss_job(shape, dtype, **options):
    job = loss_job(shape, dtype, skip_masked=True, **options)

    def make_inputs():
        logits, target, weight = job.make_inputs()
        logits[:, 1::2] = -math.inf
        return [logits, target // 2 * 2, weight]

    return Job(make_inputs, job.run)


def mixup_job(shape, dtype=torch.float32, target_dtype=None, **options):
    job = loss_job(shape, dtype, **options)

    def make_inputs():
        logits, _, weight = job.make_inputs()
        return [logits, torch.randn(shape).softmax(1).to(target_dtype or dtype), weight]

    return Job(make_inputs, job.run)


def stats_job(shape, dtype=torch.float32, targets=(), view=lambda logits: logits, **options):
    def make_inputs():
        logits = (3 * torch.randn(shape)).to(dtype)
        *rows, classes = view(logits).shape
        target = torch.randint(classes, (*rows, *targets))
        target.view(-1)[1::5] = -100
        return [logits, target]

    def run(logits, target):
        leaf = view(logits).detach().requires_grad_()
        log_prob, entropy, prediction = token_stats(leaf, target, **options)
        (grad,) = torch.autograd.grad(log_prob.sum() + 2 * entropy.sum(), leaf)
        return [log_prob.detach(), entropy.detach(), prediction, grad]

    return Job(make_inputs, run)


def distillation_job(shape, dtype=torch.float32, teacher_dtype=None, view=None, **options):
    def make_inputs():
        logits, teacher = 3 * torch.randn(2, *shape)
        return [logits.to(dtype), teacher.to(teacher_dtype or dtype)]

    def run(logits, teacher):
        leaf = (view(logits) if view else logits).detach().requires_grad_()
        loss = distillation_loss(leaf, view(teacher) if view else teacher, **options)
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
    "loss of bf16 images": loss_job((2, 19, 7, 9), torch.bfloat16),
    "loss with a softcap": loss_job((3, 16381), torch.bfloat16, softcap=4.0, label_smoothing=0.0),
    "loss of shifted bf16 logits": shifted_loss_job((9, 3, 4099), torch.bfloat16),
    "loss of shifted logits": shifted_loss_job((5, 3, 301), torch.float32),
    "loss of masked classes": masked_loss_job((9, 1001), torch.bfloat16, weighted=True),
    "mixup": mixup_job((33, 1000)),
    "mixup of wide rows": mixup_job((3, 21843), torch.bfloat16, torch.float32, weighted=True),
    "mixup of images": mixup_job((2, 19, 7, 9), torch.float16, softcap=2.0),
    "statistics": stats_job((2, 17, 1000)),
    "statistics of wide rows": stats_job((5, 50257), torch.bfloat16, (20,), softcap=30.0),
    "statistics of shifted logits": stats_job((9, 3, 301), torch.float16, view=lambda x: x[:, :-1]),
    "statistics across rows": stats_job((19, 70), torch.float64, (8,), torch.t, temperature=0.7),
    "distillation": distillation_job((33, 1000), reduction="none"),
    "reverse KL of wide rows": distillation_job((5, 50257), torch.bfloat16, torch.float32, beta=1),
    "JSD of slices": distillation_job((9, 301), torch.float16, view=lambda x: x[:, 1:], beta=0.5),
    "JSD across rows": distillation_job((19, 70), torch.float64, view=torch.t, beta=0.1, softcap=2),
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
