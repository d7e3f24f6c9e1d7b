"""Trains a small GPT in plain PyTorch. Run it with and without ``python -m pyutils run``."""

import argparse
import statistics
import time
import zlib

import torch
import torch.nn.functional as F
from corpus import load_sentences, split_words
from torch import Tensor, nn

VOCABULARY, WIDTH, LAYERS, HEADS = 50_304, 128, 4, 4
BATCH_SIZE, CONTEXT = 12, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(ids) + self.positions))
        return F.cross_entropy(logits.view(-1, VOCABULARY), targets.reshape(-1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    steps = parser.parse_args().steps
    device = "cuda" if torch.cuda.is_available() else "cpu"

    # Hashing the words spares the download of a tokenizer.
    words = split_words(" ".join(load_sentences(None)))
    text = torch.tensor([zlib.crc32(word.encode()) % VOCABULARY for word in words], device=device)
    windows = text.unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(0)
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    seconds = []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (BATCH_SIZE,))]
        loss = model(batch[:, :-1], batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
        seconds.append(time.perf_counter() - start)
    print(f"{1000 * statistics.median(seconds or [0]):.0f} ms a step on the {device}")


if __name__ == "__main__":
    main()
