"""One small training run in each framework, which can be killed and launched again."""

import gc
import json
import multiprocessing
import os
import random
import signal
import warnings
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch import distributed, nn

import pyutils
from pyutils.integrations.hf import batch_by_tokens
from support import ranks
from tests.collate import corpora

COUNT, EPOCHS, BUDGET = 40, 2, corpora.BUDGET
# Trainer stops a stream only at a number of steps. With accumulation, these pass the first epoch.
STREAM_STEPS = {1: 14, 2: 8}


@dataclass
class Launch:
    """A run that saves once it has trained ``save_at`` batches, and dies in the second after."""

    framework: str
    kind: str
    workers: int
    folder: Path
    save_at: int | None = None
    saved: int | None = None
    resumes: bool = False

    def should_save(self, model):
        if self.save_at and not self.saved and model.batches >= self.save_at:
            self.saved = int(model.batches)
        return self.saved == model.batches

    def dataset(self, rank=0, size=1):
        """The ranks' streams differ in length."""
        own = [n for n in range(COUNT) if min(n % 5 // 2, size - 1) == rank]
        return corpora.Noisy(COUNT) if self.kind == "map" else corpora.StatefulStream(own)

    def loader(self):
        dataset = self.dataset(pyutils.get_rank(), pyutils.get_world_size())
        options = {"multiprocessing_context": "fork"} if self.workers else {}
        return pyutils.TokenLoader(dataset, BUDGET, window=3, num_workers=self.workers, **options)

    def log(self, rank):
        lines = (self.folder / f"{rank}.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]


class Model(nn.Module):
    def __init__(self, launch):
        super().__init__()
        torch.manual_seed(0)
        self.launch, size = launch, corpora.VOCABULARY
        self.layers = nn.Sequential(nn.Embedding(size, 4), nn.Dropout(0.5), nn.Linear(4, size))
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, input_ids, labels, attention_mask, noise):
        if self.launch.saved and self.batches > self.launch.saved:
            if distributed.is_initialized():
                distributed.barrier()
            os.killpg(os.getpid(), signal.SIGKILL)
        self.batches += 1
        with (self.launch.folder / f"{pyutils.get_rank()}.jsonl").open("a") as file:
            print(
                json.dumps([int(self.batches), input_ids[:, 0].tolist(), noise.tolist()]), file=file
            )
        return {"loss": nn.functional.cross_entropy(self.layers(input_ids).mT, labels)}


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def with_checkpointer(launch, model):
    loader, optimizer = launch.loader(), make_optimizer(model)
    wrapped = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    objects = {"model": wrapped, "optimizer": optimizer, "loader": loader}
    checkpoints = pyutils.Checkpointer(launch.folder / "checkpoints", objects)
    checkpoints.restore()
    while loader.epoch < EPOCHS:
        for batch in loader:
            wrapped(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            if launch.should_save(model):
                checkpoints.save(launch.saved)
                checkpoints.wait()


def with_accelerate(launch, model):
    accelerator, folder = accelerate.Accelerator(cpu=True), launch.folder / "state"
    wrapped, optimizer, loader = accelerator.prepare(model, make_optimizer(model), launch.loader())
    accelerator.register_for_checkpointing(loader)
    if launch.resumes:
        accelerator.load_state(folder)
    while loader.epoch < EPOCHS:
        for batch in loader:
            accelerator.backward(wrapped(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if launch.should_save(model):
                accelerator.save_state(folder)


def make_trainer(model, dataset, folder, **options):
    options = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"} | options
    arguments = transformers.TrainingArguments(folder, report_to=[], **options)
    return transformers.Trainer(model, arguments, train_dataset=dataset)


def with_trainer(launch, model):
    class Save(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **objects):
            control.should_save = bool(launch.should_save(model))

    steps = STREAM_STEPS[pyutils.get_world_size()] if launch.kind == "stream" else -1
    options = {"num_train_epochs": EPOCHS, "max_steps": steps, "gradient_accumulation_steps": 2}
    trainer = make_trainer(
        model, launch.dataset(), launch.folder, dataloader_num_workers=launch.workers, **options
    )
    batch_by_tokens(trainer, BUDGET)
    trainer.add_callback(Save())
    trainer.train(resume_from_checkpoint=launch.resumes)


class Module(lightning.LightningModule):
    def __init__(self, launch, model):
        super().__init__()
        self.launch, self.model, self.validated = launch, model, []

    def training_step(self, batch):
        return self.model(**batch)

    def validation_step(self, batch):
        self.validated += corpora.numbers_in(batch)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            assert sorted(self.validated) == list(range(16))
        self.validated.clear()

    def configure_optimizers(self):
        return make_optimizer(self)

    def on_train_batch_end(self, *_):
        if self.launch.framework == "lightning":
            self.save()

    def on_train_epoch_end(self):
        if self.launch.framework == "lightning by epoch":
            self.save()

    def save(self):
        if self.launch.should_save(self.model):
            self.trainer.save_checkpoint(self.launch.folder / "last.ckpt")

    # Lightning itself saves no random state.
    def on_save_checkpoint(self, checkpoint):
        checkpoint["random"] = self.all_gather(torch.get_rng_state()).view(
            self.trainer.world_size, -1
        )

    def on_load_checkpoint(self, checkpoint):
        torch.set_rng_state(checkpoint["random"][self.global_rank].clone())


def with_lightning(launch, model):
    size = pyutils.get_world_size()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy="ddp" if size > 1 else "auto",
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    validation = pyutils.TokenLoader(corpora.samples(16), BUDGET, world_size=1)
    path = launch.folder / "last.ckpt" if launch.resumes else None
    trainer.fit(Module(launch, model), launch.loader(), validation, ckpt_path=path)


LOOPS = {
    "checkpointer": with_checkpointer,
    "accelerate": with_accelerate,
    "trainer": with_trainer,
    "lightning": with_lightning,
    "lightning by epoch": with_lightning,
}


def train(launch):
    os.setpgrp()  # a group of this rank and its workers alone
    model = Model(launch)
    LOOPS[launch.framework](launch, model)
    return [parameter.tolist() for parameter in model.parameters()]


def _as_launched(function, *args):
    warnings.simplefilter("error", pyutils.PyutilsWarning)
    warnings.filterwarnings("ignore", ".*was saved by 2 ranks")
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    if os.environ["WORLD_SIZE"] == "1":
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    return function(*args)


def on_ranks(size, function, *args, dies=False):
    """Forks the ranks from this process, which has the frameworks imported and runs nothing."""
    gc.freeze()
    ranks._context = multiprocessing.get_context("fork")
    options = {"world_size": size, "start_group": size > 1, "timeout": 240}
    if not dies:
        return ranks.run_ranks(_as_launched, function, *args, **options)
    outcomes = ranks.rank_outcomes(_as_launched, function, *args, **options)
    assert any(f"exit code {-signal.SIGKILL}" in str(outcome) for outcome in outcomes), outcomes


def split_epochs(logs):
    """The samples of all ranks at each step, by epoch. An epoch ends before a sample repeats."""
    epochs = [[]]
    for entries in zip(*logs, strict=True):
        numbers = [number for _, batch, _ in entries for number in batch]
        assert len(set(numbers)) == len(numbers)
        if any(set(numbers) & set(step) for step in epochs[-1]):
            epochs.append([])
        epochs[-1].append(numbers)
    return epochs


def check_killed_run(folder, framework, kind, workers, size):
    whole, broken = (
        Launch(framework, kind, workers, folder / name) for name in ("whole", "broken")
    )
    whole.folder.mkdir()
    broken.folder.mkdir()
    weights = on_ranks(size, train, whole)
    logs = [whole.log(rank) for rank in range(size)]
    first, second = split_epochs(logs)
    assert first != second
    if kind == "map" or size == 1:
        assert sorted(chain(*first)) == list(range(COUNT))
    if kind == "map":
        assert len(first) == len(second) and sorted(chain(*second)) == list(range(COUNT))

    pick = random.Random(f"{framework}{kind}{workers}{size}").randint
    stops = [pick(1, len(first) - 3), len(first), len(first) + pick(1, len(second) - 3)]
    for index, stop in enumerate([len(first)] if framework == "lightning by epoch" else stops):
        on_ranks(size, train, replace(broken, save_at=stop, resumes=index > 0), dies=True)
    assert on_ranks(size, train, replace(broken, resumes=True)) == weights
    for rank, expected in enumerate(logs):
        log = broken.log(rank)
        assert [expected[entry[0] - 1] for entry in log] == log
        assert len(log) == len(expected) + index + 1  # each kill loses one batch


def check_another_world_size(folder):
    launch = Launch("checkpointer", "map", 0, folder)
    on_ranks(2, train, replace(launch, save_at=3), dies=True)
    before = [launch.log(rank)[:3] for rank in range(2)]
    for rank in range(2):
        (folder / f"{rank}.jsonl").unlink()
    on_ranks(3, train, launch)
    first, second = split_epochs([launch.log(rank) for rank in range(3)])
    for epoch in (split_epochs(before)[0] + first, second):
        assert sorted(chain(*epoch)) == list(range(COUNT))


def check_stream_on_another_world_size(folder):
    launch = Launch("checkpointer", "stream", 0, folder)
    on_ranks(2, train, replace(launch, save_at=3), dies=True)
    on_ranks(1, train, launch)


def prepare_a_sampler(dispatch):
    options = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    sampler = pyutils.TokenBatchSampler([1] * 8, 2)
    loader = torch.utils.data.DataLoader(range(8), batch_sampler=sampler)
    list(accelerate.Accelerator(cpu=True, dataloader_config=options).prepare(loader))
