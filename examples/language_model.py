"""Trains a small word-level language model on batches that fill a token budget.

With --checkpoints, stop it at any time and start it again: it ends with the same weights.
"""

import argparse
import math
import random
from collections import Counter
from pathlib import Path

import torch
from corpus import add_text_arguments, load_sentences, split_words
from torch import Tensor, nn

import pyutils

Sample = dict[str, list[int]]

BOUNDARY, UNKNOWN = 0, 1
MOST_WORDS, LONGEST_SENTENCE, MAX_TOKENS = 20_000, 40, 512
STEPS_PER_REPORT = 20


def encode(sentences: list[str]) -> tuple[list[Sample], int]:
    """Return next-word samples in a fixed random order, and the size of the vocabulary."""
    worded = [split_words(sentence)[:LONGEST_SENTENCE] for sentence in sentences]
    counts = Counter(word for words in worded for word in words)
    ids = {word: n for n, (word, _) in enumerate(counts.most_common(MOST_WORDS), UNKNOWN + 1)}
    samples = []
    for words in worded:
        tokens = [ids.get(word, UNKNOWN) for word in words]
        samples.append({"input_ids": [BOUNDARY, *tokens], "labels": [*tokens, BOUNDARY]})
    random.Random(0).shuffle(samples)
    return samples, len(ids) + 2


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int = 96) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.recurrent = nn.LSTM(width, width, batch_first=True)
        self.dropout = nn.Dropout(0.3)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """The mean loss over the batch's words."""
        weight, bias = self.head.weight, self.head.bias
        ids, labels = (batch[key].to(weight.device) for key in ("input_ids", "labels"))
        hidden = self.dropout(self.recurrent(self.embedding(ids))[0])
        return pyutils.linear_cross_entropy(hidden, weight, labels, linear_bias=bias)


@torch.no_grad()
def validate(model: LanguageModel, loader: pyutils.TokenLoader) -> float:
    meter = pyutils.AverageMeter()
    model.eval()
    for batch in loader:
        meter.update(model(batch).item(), int(batch["attention_mask"].sum()))
    model.train()
    return meter.avg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_arguments(parser)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {options.epochs}")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")

    samples, vocabulary = encode(load_sentences(options.text, options.encoding))
    held_out = math.ceil(len(samples) / 10)
    loader = pyutils.TokenLoader(samples[held_out:], MAX_TOKENS)
    validation = pyutils.TokenLoader(samples[:held_out], MAX_TOKENS, shuffle=False)
    print(f"{len(samples)} sentences, {len(loader)} batches an epoch, on {device}")

    torch.manual_seed(0)
    model = LanguageModel(vocabulary).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    step, checkpoints = 0, None
    if options.checkpoints:
        objects = {"model": model, "optimizer": optimizer, "loader": loader}
        checkpoints = pyutils.Checkpointer(options.checkpoints, objects)
        step = checkpoints.restore() or 0

    while loader.epoch < options.epochs:
        for batch in loader:
            loss = model(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % STEPS_PER_REPORT == 0:
                real = batch["attention_mask"].float().mean()
                print(f"step {step:4}  loss {loss.item():.4f}  real tokens {real:.0%}", flush=True)
                if checkpoints is not None:
                    checkpoints.save(step)
        print(f"epoch {loader.epoch}  validation loss {validate(model, validation):.6f}")


if __name__ == "__main__":
    main()
