"""Finds out whether a language model keeps packed samples apart."""

from typing import Any

import torch
from torch import Tensor, nn

from pyutils.collate._pack_collator import PackCollator


def check_packing(model: nn.Module, vocabulary: int, device: torch.device) -> None:
    """Raise unless a sample's outputs are the same packed as alone. The model stays as it was."""
    random = torch.Generator().manual_seed(0)
    # Special tokens, which models may treat apart, lie at either end of a vocabulary.
    ids = vocabulary // 4 + torch.randint(vocabulary // 2, (3, 8), generator=random, device="cpu")
    sample, neighbour, other = ids.to(device)

    def outputs(*rows: Tensor) -> Tensor:
        packed: Any = PackCollator(labels=None)(rows)
        out = model(**packed) if len(rows) > 1 else model(input_ids=rows[0][None])
        out = out if isinstance(out, Tensor) else out[0]
        if out.shape[:2] != (1, 8 * len(rows)):
            raise ValueError(f"its output has the shape {tuple(out.shape)}, not a row per token")
        return out[0].chunk(len(rows))[len(rows) // 2]

    advice = f"{type(model).__name__} cannot be trained on packed batches. Pad them instead"
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            model.eval()
            alone = outputs(sample)
            packed, changed = outputs(neighbour, sample, neighbour), outputs(other, sample, other)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{advice}: {error}") from error
    finally:
        for module, mode in modes.items():
            module.training = mode

    def distance(a: Tensor, b: Tensor) -> float:
        return ((a.double() - b.double()).norm() / a.double().norm()).item()

    # Calls of one shape round alike, so a small leak shows. Those of two shapes differ more.
    dtypes = {alone.dtype, *(p.dtype for p in model.parameters() if p.is_floating_point())}
    is_half = min(dtype.itemsize for dtype in dtypes) < 4 or torch.is_autocast_enabled(device.type)
    if distance(packed, changed) > (1e-2 if is_half else 1e-5):
        raise ValueError(f"{advice}: a sample's outputs depend on the samples beside it")
    if distance(packed, alone) > (5e-2 if is_half else 5e-3):
        raise ValueError(f"{advice}: a sample's outputs differ from those that it has alone")
