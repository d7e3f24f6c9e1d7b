"""Distils GPT-2 into DistilGPT2, by the Jensen-Shannon divergence, with neither model's logits.

Needs transformers. The models are downloaded from the Hugging Face hub.
"""

import argparse
import itertools
import math

import torch
import torch.nn.functional as F
from corpus import add_text_arguments, load_sentences
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import pyutils

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"


def fused_loss(hidden: Tensor, head: Tensor, taught: Tensor, their_head: Tensor) -> Tensor:
    return pyutils.linear_distillation_loss(hidden, head, taught, their_head, beta=0.5)


def eager_loss(hidden: Tensor, head: Tensor, taught: Tensor, their_head: Tensor) -> Tensor:
    student = F.linear(hidden, head).flatten(0, 1).log_softmax(-1)
    teacher = F.linear(taught, their_head).flatten(0, 1).log_softmax(-1)
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    halves = (F.kl_div(mixture, p, reduction="sum", log_target=True) for p in (student, teacher))
    return sum(halves) / (2 * len(student))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_arguments(parser)
    parser.add_argument("--eager", action="store_true", help="compute the loss in plain torch")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    rows = AutoTokenizer.from_pretrained(STUDENT)(load_sentences(options.text, options.encoding))
    text = torch.tensor(list(itertools.chain(*rows["input_ids"])), device=device)
    windows = text.unfold(0, min(128, len(text)), 1)
    student = AutoModelForCausalLM.from_pretrained(STUDENT).to(device)
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER).to(device).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), lr=5e-5, fused=True)
    criterion = eager_loss if options.eager else fused_loss

    torch.manual_seed(0)
    for step in range(1, options.steps + 1):
        ids = windows[torch.randint(len(windows), (options.batch_size,))]
        hidden, taught = (m.base_model(ids).last_hidden_state for m in (student, teacher))
        loss = criterion(hidden, student.lm_head.weight, taught, teacher.lm_head.weight)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.5f}", flush=True)


if __name__ == "__main__":
    main()
