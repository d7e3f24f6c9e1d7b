"""The losses in float64, built from ``F.cross_entropy``, and checks against them."""

import torch
import torch.nn.functional as F

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def reference_loss(
    logits,
    target,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    class_dim=1,
    token_weight=None,
    normalizer=None,
    z_loss=0.0,
    softcap=None,
):
    logits = logits.movedim(class_dim, -1)
    rows, flat = logits.shape[:-1], logits.reshape(-1, logits.shape[-1])
    target = target.flatten().long()
    weight = None if weight is None else weight.double()
    if softcap:
        flat = softcap * (flat / softcap).tanh()
    losses = F.cross_entropy(
        flat,
        target,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    counted = target != ignore_index
    z_terms = z_loss * flat.logsumexp(-1).square() * counted
    shares = counted.double() if weight is None else weight[target * counted] * counted
    tokens = counted.double() if token_weight is None else token_weight.flatten() * counted
    if reduction == "mean" and normalizer is None:
        # Class weights scale neither the z-loss nor its denominator.
        mean_z_term = (z_terms * tokens).sum() / tokens.sum()
        return (losses * tokens).sum() / (shares * tokens).sum() + mean_z_term
    losses = (losses + z_terms) * tokens
    return losses.view(rows) if reduction == "none" else losses.sum() / (normalizer or 1)


def loss_and_grads(function, inputs, *arguments, **options):
    """Differentiates with an upstream gradient that varies by row, and that any dtype holds."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    loss = function(*leaves, *arguments, **options)
    upstream = torch.arange(loss.numel(), device=loss.device).view(loss.shape) % 3 + 0.5
    return loss.detach(), *torch.autograd.grad(loss, leaves, upstream.to(loss.dtype))


def assert_rounded(actual, exact, dtype, roundings=16, cancelled=0.0):
    """Allows so many roundings of the largest value in the accumulator, and one into ``dtype``.

    ``cancelled`` is the size of any terms that the result is a difference of.
    """
    assert (actual.shape, actual.dtype) == (exact.shape, dtype)
    if not exact.numel():
        return
    working, stored = torch.finfo(torch.promote_types(dtype, torch.float32)), torch.finfo(dtype)
    largest = max(exact.abs().max().item(), cancelled)
    atol = roundings * working.eps * largest + stored.smallest_normal * stored.eps
    torch.testing.assert_close(actual.double(), exact, rtol=stored.eps / 2, atol=atol)


def reference_soft_loss(
    logits,
    probabilities,
    weight=None,
    *,
    reduction="mean",
    label_smoothing=0.0,
    class_dim=1,
    token_weight=None,
    normalizer=None,
    z_loss=0.0,
    softcap=None,
    skip_masked=False,
):
    """Folds the smoothing into the probabilities, and hands those to ``F.cross_entropy``."""
    logits, wanted = logits.movedim(class_dim, -1), probabilities.double().movedim(class_dim, -1)
    kept = ~logits.isneginf() if skip_masked else torch.ones_like(logits, dtype=torch.bool)
    uniform = kept.double() / kept.sum(-1, keepdim=True)
    wanted = (1 - label_smoothing) * wanted + label_smoothing * uniform
    logits = logits.clamp(min=-1e9)  # torch makes NaN of a probability of 0 at -inf
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    flat = (tensor.reshape(-1, logits.shape[-1]) for tensor in (logits, wanted))
    losses = F.cross_entropy(*flat, None if weight is None else weight.double(), reduction="none")
    losses = losses.view(logits.shape[:-1]) + z_loss * logits.logsumexp(-1).square()
    tokens = torch.ones_like(losses) if token_weight is None else token_weight.double()
    if reduction == "none":
        return losses * tokens
    return (losses * tokens).sum() / (1 if reduction == "sum" else normalizer or tokens.sum())


def reference_stats(logits, target, *, temperature=1.0, softcap=None, ignore_index=-100):
    """``token_stats`` from ``torch.distributions``."""
    ids = target.long() if target.dim() == logits.dim() else target.long().unsqueeze(-1)
    wanted = ids != ignore_index
    capped = softcap * (logits / softcap).tanh() if softcap else logits
    policy = torch.distributions.Categorical(logits=(capped / temperature).clamp(min=-1e30))
    log_prob = policy.logits.gather(-1, ids * wanted) * wanted
    counted = wanted.any(-1)
    prediction = torch.where(counted, logits.argmax(-1), -1)
    return log_prob.view(target.shape), policy.entropy() * counted, prediction


def stats_and_grads(function, inputs, *arguments, uses=(True, True), **options):
    """The statistics, and the gradients that come back through the outputs that ``uses`` marks."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    log_prob, entropy, prediction = function(*leaves, *arguments, **options)
    total = 0
    for output, is_used, shift in zip((log_prob, entropy), uses, (0.5, -1.25), strict=True):
        upstream = torch.arange(output.numel(), device=output.device).view(output.shape) % 3 + shift
        total = total + (output * upstream).sum() if is_used else total
    return log_prob.detach(), entropy.detach(), prediction, *torch.autograd.grad(total, leaves)
