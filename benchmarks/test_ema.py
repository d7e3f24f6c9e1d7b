import importlib.util
import multiprocessing
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.averages import DECAY, Entry, checked, foreach_entry, our_entry
from benchmarks.harness import Contender, Job, compare, wall_clock
from benchmarks.models import SHAPES, build_model
from pyutils import EMA, PostHocEMA, ema_update_
from pyutils._core import torch_compat
from pyutils.ops import native
from support.devices import on_device
from support.ranks import LOOPBACK

# Over the plain loop, _foreach_lerp_ and the floor.
TARGETS = {
    "ResNet-50": (5, 1, 0.9),
    "ViT-B": (5, 1, 0.9),
    "512 tensors of 8 x 768": (None, 2.5, None),
    "2000 tensors of 256": (None, None, None),
}


def library_peers(model: nn.Module) -> list[Entry]:
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    averaged.update_parameters(model)  # its first call only copies
    run = lambda: averaged.update_parameters(model)  # noqa: E731
    peers: list[Entry] = [(Contender("peer", "AveragedModel", run), averaged.parameters())]
    if importlib.util.find_spec("timm"):
        from timm.utils import ModelEmaV3

        timm = ModelEmaV3(model, DECAY)
        contender = Contender("peer", "timm ModelEmaV3", lambda: timm.update(model))
        peers.append((contender, timm.parameters()))
    return peers


def floor(weights: list[Tensor], target: float | None) -> Contender:
    total, step = (torch.cat([weight.flatten() for weight in weights]) for _ in range(2))
    return Contender("floor", "one flat add_", lambda: total.add_(step), target)


@pytest.mark.parametrize("workload", SHAPES)
def test_float32(benchmark: BenchmarkFixture, workload: str) -> None:
    model = build_model(SHAPES[workload]())
    weights = [weight.detach() for weight in model.parameters()]
    looped, fused = ([weight.clone() for weight in weights] for _ in range(2))

    def loop() -> None:
        for average, weight in zip(looped, weights, strict=True):
            average += (1 - DECAY) * (weight - average)

    def foreach() -> None:
        torch._foreach_lerp_(fused, weights, 1 - DECAY)

    over_plain, over_peer, over_floor = TARGETS[workload]
    entries = [
        (Contender("plain", "Python loop", loop, over_plain), looped),
        (Contender("peer", "_foreach_lerp_", foreach, over_peer), fused),
        *library_peers(model),
        our_entry(model),
    ]
    contenders = [*checked(model, entries), floor(weights, over_floor)]
    compare(benchmark, "EMA", workload, contenders, memory_on="cpu")


def test_bfloat16_weights(benchmark: BenchmarkFixture) -> None:
    model = build_model(SHAPES["ResNet-50"](), torch.bfloat16)
    weights = [weight.detach() for weight in model.parameters()]
    averages = [weight.float() for weight in weights]

    def loop() -> None:
        for average, weight in zip(averages, weights, strict=True):
            average.lerp_(weight.float(), 1 - DECAY)

    entries = [(Contender("peer", "cast and lerp_", loop, 1.5), averages), our_entry(model)]
    compare(benchmark, "EMA", "ResNet-50 in bf16", checked(model, entries), memory_on="cpu")


def test_fallback(benchmark: BenchmarkFixture, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(native, "backend", "python")
    model = build_model(SHAPES["ResNet-50"]())
    contenders = checked(model, [foreach_entry(model, 0.8), our_entry(model)])
    compare(benchmark, "EMA", "ResNet-50, with no kernels", contenders, memory_on="cpu")


def test_route(benchmark: BenchmarkFixture) -> None:
    model = build_model(SHAPES["2000 tensors of 256"]())
    averages = [weight.detach().clone() for weight in model.parameters()]
    name = "walking model.parameters()"
    walk = Contender("plain", name, lambda: ema_update_(averages, model.parameters(), DECAY))
    contenders = checked(model, [(walk, averages), our_entry(model)])
    compare(benchmark, "EMA", "2000 tensors of 256: gain from remembering their places", contenders)


def start_reader(forged_handles: bool, keys_read_in_place: bool) -> native.Shortcuts:
    keys = torch_compat.dispatch_keys, torch_compat.harmless_dispatch_keys()
    address = torch_compat.impl_address if keys_read_in_place else None
    return native.Shortcuts(*native._C.start_tensor_reader(*keys, address, forged_handles))


@pytest.mark.parametrize(
    ("shortcut", "on", "off"),
    [
        ("forged handles", (True, True), (False, True)),
        # A handle can be forged only if the keys are read in place, so neither side forges.
        ("keys read in place", (False, True), (False, False)),
    ],
)
def test_tensor_reader(
    benchmark: BenchmarkFixture, shortcut: str, on: tuple[bool, bool], off: tuple[bool, bool]
) -> None:
    model = build_model(SHAPES["2000 tensors of 256"]())
    ours, other = our_entry(model), EMA(model, DECAY, warmup=False)
    without = Contender("plain", f"without {shortcut}", other.update), other.shadow.values()

    def timer(run: Job, calls: int) -> float:
        setting = on if run is ours[0].run else off
        if start_reader(*setting) != (True, *setting):
            pytest.skip("this torch can be read in one way only")
        return wall_clock(run, calls)

    workload = f"2000 tensors of 256: gain from {shortcut}"
    try:
        start_reader(*off)
        compare(benchmark, "EMA", workload, checked(model, [without, ours]), timer=timer)
    finally:
        start_reader(*native.shortcuts[1:])


def join_group(store: str, rank: int) -> None:
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.distributed.barrier()


@pytest.fixture
def _rank_zero_of_two(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """An update needs no communication, so the other rank has only to join. One thread a rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    store, threads = (tmp_path / "store").as_uri(), torch.get_num_threads()
    other = multiprocessing.get_context("spawn").Process(target=join_group, args=(store, 1))
    other.start()
    join_group(store, 0)
    other.join()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("_rank_zero_of_two")
@pytest.mark.parametrize("call", ["EMA", "ema_update_"])
def test_fsdp2(benchmark: BenchmarkFixture, call: str) -> None:
    model, mesh = build_model([(16, 64), (64,)] * 150), init_device_mesh("cpu", (2,))
    model = nn.Sequential(*model.children())
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    if call == "EMA":
        entries = [foreach_entry(model, 2), our_entry(model)]
    else:
        weights = list(model.parameters())
        teacher = [weight.detach().clone() for weight in weights]
        ours = Contender("pyutils", call, lambda: ema_update_(teacher, weights, DECAY))
        entries = [foreach_entry(model, 1), (ours, teacher)]
    workload = "300 small tensors under FSDP2" + (", as two lists" if call != "EMA" else "")
    compare(benchmark, "EMA", workload, checked(model, entries), memory_on="cpu")


def test_decay_on_the_device(benchmark: BenchmarkFixture) -> None:
    """The host's share: the tensors are tiny, and the decay is one that it may not read."""
    model = build_model([(16,)] * 294)
    plain, ours = (
        EMA(model, decay, warmup=lambda n: 1)
        for decay in (DECAY, on_device(DECAY, "cpu", torch.float64))
    )
    entries: list[Entry] = [
        (Contender("floor", "a float decay", plain.update, 1 / 1.3), plain.shadow.values()),
        (Contender("pyutils", "EMA.update", ours.update), ours.shadow.values()),
    ]
    contenders = checked(model, [foreach_entry(model, None), *entries])
    compare(benchmark, "EMA", "294 tiny tensors, decay in a tensor", contenders, memory_on="cpu")


def test_two_averages_in_one_loop(benchmark: BenchmarkFixture) -> None:
    model = build_model(SHAPES["2000 tensors of 256"]())
    first, second = (EMA(model, DECAY, warmup=False) for _ in range(2))
    ours = Contender("pyutils", "EMA.update", lambda: (first.update(), second.update()))
    entries = [foreach_entry(model, None, copies=2), (ours, second.shadow.values())]
    compare(benchmark, "EMA", "two EMAs of 2000 tensors of 256", checked(model, entries))


def test_post_hoc(benchmark: BenchmarkFixture, tmp_path: Path) -> None:
    model = build_model(SHAPES["ResNet-50"]())
    ours = PostHocEMA(model, tmp_path)
    ours.update()
    # The second update's decays, for the two widths.
    emas = [EMA(model, 0.5**power, warmup=False) for power in (17.972199, 7.937204)]
    weights = [weight.detach().normal_() for weight in model.parameters()]
    lists = [[weight.clone() for weight in weights] for _ in emas]

    def foreach() -> None:
        for averages in lists:
            torch._foreach_lerp_(averages, weights, 1 - DECAY)

    contenders = [
        Contender("plain", "_foreach_lerp_ twice", foreach),
        Contender("peer", "two EMA updates", lambda: [ema.update() for ema in emas], 1.1),
        Contender("pyutils", "PostHocEMA.update", ours.update),
    ]
    for contender in contenders:
        contender.run()
    shadows = ours.state_dict()["shadows"].values()
    torch.testing.assert_close(list(shadows), [ema.shadow for ema in emas])
    compare(benchmark, "EMA", "ResNet-50, two post-hoc averages", contenders, memory_on="cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no device to offload from")
def test_offloaded(benchmark: BenchmarkFixture) -> None:
    model = build_model(SHAPES["ResNet-50"](), device="cuda")
    weights = [weight.detach() for weight in model.parameters()]
    averages = [weight.cpu() for weight in weights]
    ema = EMA(model, DECAY, warmup=False, device="cpu")

    def loop() -> None:
        for average, weight in zip(averages, weights, strict=True):
            average.lerp_(weight.cpu(), 1 - DECAY)

    entries: list[Entry] = [
        (Contender("peer", "copy and lerp_", loop), averages),
        (Contender("pyutils", "EMA.update", ema.update), ema.shadow.values()),
    ]
    compare(benchmark, "EMA", "ResNet-50, offloaded to the CPU", checked(model, entries))
