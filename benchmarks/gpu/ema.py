from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.averages import DECAY, checked, foreach_entry, our_entry
from benchmarks.gpu.timing import (
    DEVICE,
    REHEARSAL,
    ceiling,
    compiled,
    cuda_events,
    in_dtype,
    measure,
)
from benchmarks.harness import Contender, wall_clock
from benchmarks.models import SHAPES, build_model, vit
from pyutils import EMA, PostHocEMA
from pyutils.ops import native


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bandwidth(benchmark: BenchmarkFixture, dtype: torch.dtype) -> None:
    model = build_model(vit(32, 1) if REHEARSAL else vit(1024, 24), dtype, DEVICE)
    weights = [weight.detach() for weight in model.parameters()]
    averages = [weight.to(torch.float32, copy=True) for weight in weights]

    def foreach() -> None:
        torch._foreach_lerp_(averages, [weight.float() for weight in weights], 1 - DECAY)

    entries = [(Contender("peer", "_foreach_lerp_", foreach), averages), our_entry(model)]
    theirs = [average.clone() for average in averages]
    lerp = compiled(lambda: torch._foreach_lerp_(theirs, [w.float() for w in weights], 1 - DECAY))
    entries.append((Contender("peer", "compiled", lerp), theirs))
    moved = sum(weight.numel() for weight in weights) * (dtype.itemsize + 2 * 4)
    contenders = [*checked(model, entries), ceiling(moved, 0.92)]
    measure(benchmark, "EMA", in_dtype("ViT-L", dtype), contenders, timer=cuda_events)


@pytest.mark.parametrize(
    ("workload", "target"),
    [("ResNet-50", 1.2), ("512 tensors of 8 x 768", 3), ("2000 tensors of 256", 3)],
)
def test_latency(benchmark: BenchmarkFixture, workload: str, target: float) -> None:
    model = build_model(SHAPES[workload]()[: 8 if REHEARSAL else None], device=DEVICE)
    contenders = checked(model, [foreach_entry(model, target), our_entry(model)])
    measure(benchmark, "EMA", workload, contenders, timer=wall_clock)


def test_fallback(benchmark: BenchmarkFixture, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(native, "backend", "python")
    model = build_model(vit(32, 1) if REHEARSAL else vit(1024, 24), device=DEVICE)
    contenders = checked(model, [foreach_entry(model, 0.8), our_entry(model)])
    measure(benchmark, "EMA", "ViT-L, with no kernels", contenders, timer=cuda_events)


@pytest.fixture
def group_of_one(tmp_path: Path) -> Iterator[None]:
    backend, store = "gloo" if REHEARSAL else "nccl", (tmp_path / "store").as_uri()
    torch.distributed.init_process_group(backend, store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_sharded(benchmark: BenchmarkFixture, group_of_one: None) -> None:
    """One rank shows the host's cost of DTensors as well as many would."""
    model = build_model([(64, 64)] * (8 if REHEARSAL else 300), device=DEVICE)
    wrapper = torch.nn.Sequential(model)
    fully_shard(wrapper, mesh=init_device_mesh(DEVICE, (1,)))
    contenders = checked(wrapper, [foreach_entry(wrapper, 2), our_entry(wrapper)])
    measure(benchmark, "EMA", "300 small tensors under FSDP2", contenders, timer=wall_clock)


def test_two_averages(benchmark: BenchmarkFixture, tmp_path: Path) -> None:
    model = build_model(vit(32, 1) if REHEARSAL else vit(1024, 24), device=DEVICE)
    posthoc, pair = PostHocEMA(model, tmp_path), [EMA(model, d, warmup=False) for d in (0.9, 0.99)]
    posthoc.update()
    first = next(model.parameters()).detach()
    before = first.clone()
    # The second step's decay is (1 / 2) ** (exponent + 1).
    expected = before.lerp(first.normal_(), 1 - 0.5**7.937204)
    posthoc.update()
    with posthoc.applied(0.10):
        torch.testing.assert_close(next(model.parameters()).detach(), expected)
    contenders = [
        Contender("peer", "two EMA updates", lambda: [each.update() for each in pair], 1.1),
        Contender("pyutils", "PostHocEMA.update", posthoc.update),
        ceiling(5 * sum(weight.nbytes for weight in model.parameters()), 0.92),
    ]
    measure(benchmark, "EMA", "two averages of ViT-L", contenders, timer=cuda_events)
