"""Fine-tunes DistilGPT2 under Trainer twice, with the stock parts and with pyutils', and compares.

Needs transformers: pip install ".[hf]". The model is downloaded from the Hugging Face hub.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from corpus import add_text_arguments, load_sentences
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import pyutils
from pyutils.integrations.hf import EMACallback, fuse_loss

MODEL = "distilbert/distilgpt2"
DECAY = 0.9

Sample = dict[str, list[int]]


def our_trainer(model: Any, tokenizer: Any, arguments: Any, samples: list[Sample]) -> Trainer:
    fuse_loss(model)
    collator = pyutils.PadCollator.for_tokenizer(tokenizer)
    trainer = Trainer(model, arguments, data_collator=collator, train_dataset=samples)
    trainer.add_callback(EMACallback(trainer, DECAY))
    return trainer


def stock_trainer(model: Any, tokenizer: Any, arguments: Any, samples: list[Sample]) -> Trainer:
    collator = DataCollatorForSeq2Seq(tokenizer)
    trainer = Trainer(model, arguments, data_collator=collator, train_dataset=samples)
    trainer.add_callback(StockAverage(model))
    return trainer


class StockAverage(TrainerCallback):
    def __init__(self, model: Any) -> None:
        self.averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))

    def on_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        self.averaged.update_parameters(model)


class Report(TrainerCallback):
    """Prints each step's loss, and keeps its duration."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            print(f"  step {state.global_step:3}  loss {logs['loss']:.4f}", flush=True)
            self.seconds.append(time.perf_counter() - self.start)
            self.start = time.perf_counter()


def load(name: str) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name), tokenizer


def tokenize(tokenizer: Any, sentences: list[str]) -> list[Sample]:
    encoded = tokenizer(sentences, truncation=True, max_length=96)["input_ids"]
    return [{"input_ids": ids, "labels": ids} for ids in encoded]


def finetune(sentences: list[str], options: argparse.Namespace, fast: bool) -> tuple[float, float]:
    """Return the median seconds per step and the peak memory in MiB."""
    model, tokenizer = load(options.model)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            dataloader_pin_memory=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        make_trainer = our_trainer if fast else stock_trainer
        trainer = make_trainer(model, tokenizer, arguments, tokenize(tokenizer, sentences))
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(report := Report())
        trainer.train()
    return statistics.median(report.seconds), peak_bytes(arguments.device) / 2**20


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_arguments(parser)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    options = parser.parse_args()
    if min(options.steps, options.batch_size) < 1:
        parser.error("--steps and --batch-size must be at least 1")
    sentences = load_sentences(options.text, options.encoding)

    results = {}
    for name, fast in [("stock", False), ("pyutils", True)]:
        print(f"Fine-tuning with the {name} parts", flush=True)
        # A process each, as a process's peak memory never falls.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(finetune, sentences, options, fast).result()
    print(f"\n{'':10}{'s per step':>12}{'peak MiB':>12}")
    for name, (seconds, memory) in results.items():
        print(f"{name:10}{seconds:12.2f}{memory:12.0f}")


if __name__ == "__main__":
    main()
