"""Classifies digits with timm's loss and EMA. ``python -m pyutils run`` gains it nothing.

Its time goes into the convolutions. Needs timm and scikit-learn.
"""

import argparse
import itertools

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from timm.loss import LabelSmoothingCrossEntropy
from timm.utils import ModelEma
from torch.utils.data import DataLoader, TensorDataset

HELD_OUT = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = F.interpolate(pixels.float().view(-1, 1, 8, 8) / 16, size=32)
    torch.manual_seed(0)
    data = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])
    loader = DataLoader(data, batch_size=64, shuffle=True, drop_last=True)
    model = timm.create_model("resnet10t", in_chans=1, num_classes=10)
    criterion, ema = LabelSmoothingCrossEntropy(0.1), ModelEma(model, decay=0.8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (x, y) in enumerate(itertools.islice(batches, steps), 1):
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.update(model)
        print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
    is_right = ema.ema(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    print(f"the average classifies {is_right.float().mean():.1%} of the held-out digits")


if __name__ == "__main__":
    main()
