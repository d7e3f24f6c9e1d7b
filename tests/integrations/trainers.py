"""Real `Trainer` runs of a tiny model on samples of uneven length."""

import copy
import os

import accelerate
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import pyutils
from tests.integrations.tiny import VOCAB, tiny_model

STEPS = 6


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(3, VOCAB, (4 + i % 9,), generator=generator) for i in range(count)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def make_trainer(folder, model=None, compute_metrics=None, **arguments):
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.5,
        "optim": "sgd",  # Adam would magnify the rounding of gradients near zero.
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    return Trainer(
        tiny_model() if model is None else model,
        TrainingArguments(str(folder), **defaults | arguments),
        data_collator=pyutils.PadCollator({"labels": -100}, masks={"input_ids": "attention_mask"}),
        train_dataset=samples(18, seed=0),
        eval_dataset=samples(4, seed=1),
        compute_metrics=compute_metrics,
    )


def make_trainer_on_ranks(folder, model, mesh, **arguments):
    """Under DDP, or with a mesh under accelerate's FSDP2."""
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    accelerate.state.AcceleratorState._reset_state()
    trainer = make_trainer(folder, model, **arguments)
    if mesh is not None:
        # accelerate offers FSDP only beside an accelerator, but its code runs on the CPU as well.
        state = trainer.accelerator.state
        state.distributed_type = accelerate.DistributedType.FSDP
        state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
        )
        state.parallelism_config = accelerate.ParallelismConfig(dp_shard_size=mesh.size())
        state.device_mesh = mesh
        trainer.is_fsdp_enabled = True
    return trainer


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


class Recorder(TrainerCallback):
    """Keeps the weights from before the first step, and after each."""

    def __init__(self):
        self.history = []

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.history.append(weights(model))

    on_step_end = on_train_begin


def average_of(history, decay):
    average = copy.deepcopy(history[0])
    for step in history[1:]:
        average = {name: decay * average[name] + (1 - decay) * step[name] for name in average}
    return average


class Killed(Exception):
    pass


class Killer(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise Killed
