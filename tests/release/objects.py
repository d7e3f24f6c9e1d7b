"""Objects that users save whole with ``torch.save``, each with a way to go on using it."""

import functools
import types

import pytest
import torch
from torch import nn

import pyutils

LOGITS = torch.linspace(-2, 3, 12).view(3, 4).roll(1)
TARGET = torch.tensor([0, 3, 1])
ROWS = [[1, 2, 3], [4], [5, 6, 7, 8, 9, 10, 11]]
LENGTHS = [1 + 7 * n % 16 for n in range(40)]
TOKENIZER = types.SimpleNamespace(pad_token_id=99, padding_side="left")
# Objects record their folder. Nothing is written there.
FOLDER = "/no-such-folder/run"


def train(model):
    with torch.no_grad():
        for index, tensor in enumerate([*model.parameters(), *model.buffers()], 1):
            tensor.add_(index)


def make_ema(**options):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    ema = pyutils.EMA(model, **options)
    for _ in range(3):
        train(model)
        ema.update()
    return model, ema


def make_applied_ema():
    model, ema = make_ema(decay=0.5)
    ema.apply()
    return model, ema


def use_ema(saved):
    model, ema = saved
    if ema.backup is not None:
        ema.restore()
    model[2].bias.requires_grad_(True)
    for _ in range(3):
        train(model)
        ema.update()
    with ema:
        applied = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state = ema.state_dict()
    kept = {key: state[key] for key in ("decay", "shadow", "num_updates")}
    return [kept, applied, dict(model.state_dict())]


def make_meter(meter):
    meter.update(2.0)
    meter.update(torch.tensor(5.0), 3)
    return meter


def use_average(meter):
    meter.update(7.0)
    return [meter.val, meter.avg, meter.sum, meter.count]


def use_smoothed(meter):
    meter.update(7.0)
    return [meter.median, meter.avg, meter.global_avg, meter.max, codes(meter)]


def make_logger():
    logger = pyutils.MetricLogger(" | ")
    logger.add_meter("lr", pyutils.SmoothedValue(1, "{value:.3f}"))
    logger.update(loss=torch.tensor(3.0), lr=0.5)
    return logger


def use_logger(logger):
    for loss in logger.log_every([1.0, 8.0], 1):
        logger.update(loss=loss, lr=0.25)
    return [logger.loss.global_avg, codes(logger)]


def use_accumulator(accumulator):
    accumulator.update(3.0, {"hits": torch.tensor(1.0)})
    accumulator.update(1.0, {"hits": 0.5}, step=False)
    return [accumulator.loss(), accumulator.metrics(), accumulator.final_loss()]


def use_collator(collator):
    return collator([{"ids": row, "labels": torch.tensor(row), "score": 0.5} for row in ROWS])


def use_loss(criterion):
    logits = LOGITS.clone().requires_grad_()
    loss = criterion(logits * 1, TARGET)
    return [loss.detach(), *torch.autograd.grad(loss.sum(), logits)]


def used(value, use):
    use(value)
    return value


def use_tuner(tuner):
    sizes = []
    for batch in tuner:
        sizes.append(len(batch))
        tuner.update(len(batch) <= 11)
    return [sizes, tuner.max_bsz]


def use_tokenizer_collator(collator):
    return dict(collator([{"input_ids": row, "labels": row} for row in ROWS]))


def make_sampler():
    sampler = pyutils.TokenBatchSampler(LENGTHS, 32, seed=3)
    sampler.step()
    sampler.step()
    return sampler


def remaining_samples(sampler):
    return sorted(index for batch in sampler for index in batch)


def make_checkpointer():
    return pyutils.Checkpointer(FOLDER, {"meter": make_meter(pyutils.AverageMeter())}, keep=5)


def make_post_hoc():
    model = nn.Linear(2, 2)
    return used((model, pyutils.PostHocEMA(model, FOLDER)), use_post_hoc)


def use_post_hoc(saved):
    model, ema = saved
    for _ in range(3):
        train(model)
        ema.update()
    with ema.applied(0.1):
        return [ema.time, model.weight.detach().clone()]


def use_scaler(scaler):
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    norm = scaler(weight.square().sum(), torch.optim.SGD([weight], 0.25), parameters=[weight])
    return [norm, weight.detach()]


def use_wrapper(wrapper):
    with pytest.raises(torch.OutOfMemoryError) as caught, wrapper:
        raise torch.OutOfMemoryError
    return "batch size: 24" in str(caught.value)


def codes(value):
    return [*map(ord, str(value))]


# By name: how to make the object, and how to use it.
CASES = {
    "ema": (make_ema, use_ema),
    "ema_with_options": (
        lambda: make_ema(
            decay=torch.tensor(0.75),
            warmup=False,
            start_step=1,
            every=2,
            buffers="copy",
            dtype=torch.float64,
            device="cpu",
        ),
        use_ema,
    ),
    "ema_of_buffers": (lambda: make_ema(decay=0.5, buffers="average"), use_ema),
    "applied_ema": (make_applied_ema, use_ema),
    "average_meter": (lambda: make_meter(pyutils.AverageMeter()), use_average),
    "smoothed_value": (lambda: make_meter(pyutils.SmoothedValue(2)), use_smoothed),
    "metric_logger": (make_logger, use_logger),
    "accumulator": (
        lambda: used(pyutils.MetricsAccumulator(0.5), use_accumulator),
        use_accumulator,
    ),
    "collator": (pyutils.PadCollator, use_collator),
    "collator_with_options": (
        lambda: used(
            pyutils.PadCollator(
                {"ids": 9, "labels": -100},
                padding_side="left",
                multiple_of=2,
                max_length=6,
                lengths={"ids": "lengths"},
                masks={"ids": "mask"},
            ),
            use_collator,
        ),
        use_collator,
    ),
    "collate_fn": (
        lambda: functools.partial(pyutils.collate_fn, ignore_lists=False),
        lambda collate: collate([{"ids": torch.tensor(row)} for row in ROWS]),
    ),
    "loss": (pyutils.LabelSmoothingCrossEntropy, use_loss),
    "loss_with_options": (
        lambda: pyutils.LabelSmoothingCrossEntropy(
            0.2,
            weight=torch.tensor([1.0, 2.0, 3.0, 4.0]),
            ignore_index=1,
            reduction="none",
            softcap=2.0,
            inplace_backward=True,
        ),
        use_loss,
    ),
    "loss_function": (
        lambda: functools.partial(pyutils.cross_entropy, label_smoothing=0.1, z_loss=0.01),
        use_loss,
    ),
    "memory_safe_model": (
        lambda: pyutils.MemorySafeModel(nn.Linear(4, 2)),
        lambda model: model(LOGITS).detach(),
    ),
    "tuner": (lambda: pyutils.BatchSizeTuner([LOGITS], "cpu", 2), use_tuner),
    "checkpointer": (make_checkpointer, lambda checkpointer: checkpointer.restore() or 0),
    "damaged_error": (lambda: pyutils.DamagedCheckpointError("cut short"), codes),
    "interval": (lambda: pyutils.Interval(2, 9), lambda interval: interval.middle),
    "oom_wrapper": (lambda: pyutils.wrap_cuda_oom_error(-1, 24), use_wrapper),
    "torch_loss": (lambda: pyutils.CrossEntropyLoss(label_smoothing=0.1, ignore_index=1), use_loss),
    "tokenizer_collator": (
        lambda: used(
            pyutils.PadCollator.for_tokenizer(TOKENIZER, multiple_of=4), use_tokenizer_collator
        ),
        use_tokenizer_collator,
    ),
    "pack_collator": (
        lambda: pyutils.PackCollator(multiple_of=8, padding_value=7),
        lambda collator: [collator(ROWS)[key] for key in ("input_ids", "labels", "position_ids")],
    ),
    "sampler": (make_sampler, remaining_samples),
    "post_hoc": (make_post_hoc, use_post_hoc),
    "json_log": (lambda: pyutils.JsonLog(FOLDER), lambda log: codes(log.path)),
    "scaler": (lambda: pyutils.NativeScalerWithGradNormCount(), use_scaler),
}
