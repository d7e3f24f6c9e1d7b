"""``PostHocEMA`` and ``reconstruct_ema``, against averages tracked directly in float64."""

import copy
import math
import os
import signal
import tracemalloc
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyutils import Checkpointer, PostHocEMA, reconstruct_ema
from pyutils.__main__ import main
from pyutils.ema._profiles import exponent_of, fit
from support.memory import extra_peak_bytes
from support.ranks import rank_outcomes
from tests.ema.models import (
    constant,
    fill,
    level,
    varied_model,
)


def run(model, ema, steps, snapshot_every=10, offset=0):
    """The trainable weights are ``offset + n`` at step n."""
    for step in steps:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.detach().fill_(offset + step)
        ema.update()
        if step % snapshot_every == 0:
            ema.snapshot()


def direct_average(values, sigma_rel):
    average, power = 0.0, exponent_of(sigma_rel) + 1
    for t, value in enumerate(values, 1):
        average = average + (1 - (1 - 1 / t) ** power) * (value - average)
    return average


def times(directory):
    return sorted(int(path.name.split("-")[1]) for path in directory.glob("snapshot-*.pt"))


def test_known_exponents_and_shares():
    widths = [0.05, 0.10, 12**-0.5, 1 / math.sqrt(12)]
    assert list(map(exponent_of, widths)) == pytest.approx([16.972199, 6.937204, 0, 0], abs=1e-6)
    shares, error = fit([500, 1000], widths[:2], 1000, 0.075)
    assert_close(shares, [[0.000136, -0.002427], [0.342969, 0.659322]], atol=1e-6, rtol=0)
    assert error == pytest.approx(0.054, abs=5e-4)


@pytest.mark.parametrize(("time", "noise"), [(900, 1e-5), (437, 1e-5), (2, 4e-3), (900, 4e-3)])
def test_the_fit_equals_the_dense_solution(time, noise):
    times, widths = [3, 50, 51, 200, 400, 450, 900], [0.05, 0.1, 0.28]
    profiles = [(t, exponent_of(width) + 1) for t in times for width in widths]
    t, a = torch.tensor([*profiles, (time, exponent_of(0.15) + 1)], dtype=torch.float64).T[
        ..., None
    ]
    heights = a * (t.minimum(t.T) / t) ** a
    products = heights * heights.T / (a + a.T - 1) / t.minimum(t.T)
    between, against, own = products[:-1, :-1], products[:-1, -1], products[-1, -1]
    exact = torch.linalg.solve(between + own * noise**2 * torch.eye(len(between)), against)
    exact /= exact.sum()
    shares, error = fit(times, widths, time, 0.15, noise)
    assert_close(torch.tensor(shares).double().flatten(), exact, atol=1e-5, rtol=1e-5)
    assert error == pytest.approx(
        ((exact @ (between @ exact - 2 * against) + own) / own).sqrt().item(), 1e-4
    )


def test_the_fit_of_many_snapshots_takes_little_memory():
    tracemalloc.start()
    _, error = fit(range(10, 30001, 10), [0.05, 0.1], 30000, 0.15, 1e-5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert error < 1e-4 and peak < 3000 * 1000


def test_every_uses_the_whole_advance(device, backend, tmp_path):
    model = constant(1, device)
    ema = PostHocEMA(model, tmp_path, every=10)
    for step in range(1, 24):
        fill(model, step <= 10)
        ema.update()
    with ema.applied(0.10):
        assert level(model.weight) == pytest.approx(0.00408, abs=1e-5)
    assert ema.time == 23 and ema.snapshot().name.startswith("snapshot-20-")


def test_the_widest_is_the_mean_weighted_by_advance(device, backend, tmp_path):
    model = constant(0, device)
    ema = PostHocEMA(model, tmp_path, sigma_rels=[12**-0.5])
    assert ema.snapshot() is None
    for value, samples in [(7, 0), (2, 16), (10, 48), (99, 0)]:
        fill(model, value)
        ema.update(samples)
    with ema.applied(12**-0.5):
        assert level(model.weight) == pytest.approx(8)
    assert level(model.weight) == 99


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("threads", [1, 3])
def test_all_averages_move_in_one_call(device, backend, dtype, threads, set_threads, tmp_path):
    set_threads(threads)
    sizes, widths = [0, 5, 70001, 4099, 1], (0.05, 0.1, 0.2)
    model = nn.ParameterList(torch.zeros(size, dtype=dtype, device=device) for size in sizes)
    ema, history = PostHocEMA(model, tmp_path, sigma_rels=widths), []
    for _ in range(5):
        history.append(torch.cat([p.detach().normal_().double() for p in model]))
        ema.update()
    for width, shadow in zip(widths, ema.state_dict()["shadows"].values(), strict=True):
        ours = torch.cat(list(shadow.values()))
        assert_close(ours, direct_average(history, width).to(ours.dtype))


@pytest.fixture(scope="module")
def random_walk(tmp_path_factory):
    directory, generator = tmp_path_factory.mktemp("walk"), torch.Generator().manual_seed(0)
    path = torch.randn(1000, 8, 32, generator=generator).cumsum(0)
    ema = PostHocEMA(model := nn.Linear(32, 8, bias=False), directory)
    for step, weight in enumerate(path, 1):
        model.weight.data.copy_(weight)
        ema.update()
        if step % 25 == 0:
            ema.snapshot()
    return directory, path.double()


@pytest.mark.parametrize("time", [None, 910, 637])
@pytest.mark.parametrize("width", [0.04, 0.075, 0.15, 0.22])
def test_widths_and_times_that_were_never_stored(random_walk, width, time):
    directory, path = random_walk
    weights, error = reconstruct_ema(directory, width, time=time, max_error=1)
    exact = direct_average(path[:time], width)
    # Against how far the average is from the weights, which is what choosing a width changes.
    miss = (weights["weight"] - exact).norm() / (path[:time][-1] - exact).norm()
    assert miss < (0.01 if time is None else 0.05) and (error < 0.01) == (time is None)


def test_a_stored_average_comes_back(random_walk):
    weights, error = reconstruct_ema(random_walk[0], 0.1, time=500)
    exact = direct_average(random_walk[1][:500], 0.1)
    assert_close(weights["weight"].double(), exact, atol=1e-4, rtol=1e-5)
    assert error < 1e-6


def test_a_width_or_time_out_of_reach(random_walk, tmp_path):
    with pytest.raises(ValueError, match=r"cannot give the width 0\.005"):
        reconstruct_ema(random_walk[0], 0.005)
    for name, options in [("time", {"time": 1001}), ("sigma_rel", {"sigma_rel": 0.3})]:
        with pytest.raises(ValueError, match=name):
            reconstruct_ema(**{"directory": random_walk[0], "sigma_rel": 0.1, **options})
    with pytest.raises(FileNotFoundError, match="no snapshots"):
        reconstruct_ema(tmp_path, 0.1)


def test_the_result_loads_strictly_and_untracked_parameters_are_stored_once(tmp_path):
    model = varied_model().bfloat16()
    ema = PostHocEMA(nn.DataParallel(model), tmp_path, include=lambda name: "2.bias" not in name)
    run(model, ema, range(1, 11))
    model[1].running_mean.fill_(3)
    run(model, ema, range(11, 21))
    stored = [list(torch.load(path)["tensors"]) for path in tmp_path.glob("untracked-*")]
    assert sorted(stored) == [
        ["module.2.bias"],
        ["module.2.bias", "module.3.weight", "module.3.bias"],
    ]

    weights, _ = reconstruct_ema(tmp_path, 0.1)
    varied_model().load_state_dict(weights)
    with ema.applied(0.1):
        assert_close(weights, dict(model.state_dict()))
    assert weights["0.weight"] is weights["2.weight"] and level(weights["2.bias"]) == 20
    earlier, _ = reconstruct_ema(tmp_path, 0.1, time=10)
    assert (level(earlier["1.running_mean"]), level(earlier["2.bias"])) == (0, 10)


def test_a_frozen_teacher_comes_back_as_it_was_then(tmp_path):
    model = nn.Sequential(constant(0), constant(0).requires_grad_(False))
    ema = PostHocEMA(model, tmp_path)
    for step in range(1, 101):
        fill(model[1], step)
        run(model, ema, [step])
    assert level(reconstruct_ema(tmp_path, 0.1, time=50).weights["1.weight"]) == 50
    for path in tmp_path.glob("untracked-*"):
        path.unlink()
    with pytest.raises(ValueError, match=r"missing.*'1\.weight'"):
        reconstruct_ema(tmp_path, 0.1, time=50)


@pytest.mark.filterwarnings("ignore:.*moved to abandoned")
@pytest.mark.parametrize("name", ["run", os.fsdecode(b"caf\xe9")])
def test_resumes_share_the_frozen_base_and_a_branch_comes_back(tmp_path, name):
    model, directory = nn.Sequential(constant(0), nn.Embedding(500, 500)), tmp_path / name
    model[1].requires_grad_(False)
    ema = PostHocEMA(model, directory)
    run(model, ema, range(1, 21))
    early = copy.deepcopy(ema.state_dict())
    run(model, ema, range(21, 200))
    run(model, ema, [200], 1000)
    late = copy.deepcopy(ema.state_dict())
    ema.snapshot()
    expected = reconstruct_ema(directory, 0.15)
    for attempt in range(1, 6):
        (ema := PostHocEMA(model, directory)).load_state_dict(early)
        run(model, ema, range(21, 31), offset=attempt)
    assert times(directory) == [10, 20, 30]
    assert sum(path.stat().st_size for path in directory.rglob("*.pt")) < 1.2e6
    assert reconstruct_ema(directory / "abandoned-1", 0.1).weights.keys() == expected.weights.keys()

    ema.load_state_dict(late)
    run(model, ema, range(201, 211))
    assert times(directory) == list(range(10, 211, 10))
    assert_close(reconstruct_ema(directory, 0.15, time=200).weights, expected.weights)


def test_a_layer_that_is_unfrozen_on_the_way(tmp_path):
    model = nn.Sequential(constant(0), constant(-50).requires_grad_(False))
    ema = PostHocEMA(model, tmp_path)
    run(model, ema, range(1, 151), 5)
    run(model.requires_grad_(), ema, [-50], 1000)
    run(model, ema, range(152, 201), 5)
    exact = direct_average([-50] * 151 + list(range(152, 201)), 0.2)
    assert level(reconstruct_ema(tmp_path, 0.2).weights["1.weight"]) == pytest.approx(exact, 0.01)


def test_float16_snapshots_and_values_that_are_not_finite(tmp_path):
    model = nn.ParameterDict({"mask": torch.tensor([-math.inf, 0.1]), "w": torch.zeros(1)})
    ema = PostHocEMA(model, tmp_path, snapshot_dtype=torch.float16)
    for _ in range(2):
        ema.update()
        ema.snapshot()
    mask = reconstruct_ema(tmp_path, 0.1).weights["mask"]
    assert_close(mask, model["mask"].detach().half().float(), atol=0, rtol=0)
    model["w"].data.fill_(1e6)
    ema.update()
    with pytest.raises(ValueError, match="'w' overflows"):
        ema.snapshot()
    model["w"].data.fill_(math.nan)
    ema.update()
    assert times(tmp_path) == [1, 2]
    with pytest.raises(ValueError, match=f"'w' is not finite in {ema.snapshot()}"):
        reconstruct_ema(tmp_path, 0.1, time=2)


def test_a_second_snapshot_of_one_time_replaces_the_first(tmp_path):
    ema = PostHocEMA(model := nn.BatchNorm1d(2), tmp_path, every=2)
    run(model, ema, [1, 2], 2)
    model.running_mean.fill_(4)
    run(model, ema, [3], 1)
    assert len(os.listdir(tmp_path)) == 1
    assert level(reconstruct_ema(tmp_path, 0.1).weights["running_mean"]) == 4


def start(directory):
    ema = PostHocEMA(model := constant(0), directory / "ema", every=2)
    return model, ema, Checkpointer(directory / "run", {"model": model, "ema": ema})


@pytest.mark.parametrize("stop", [15, 20])
def test_resumes_exactly(tmp_path, stop):
    model, unbroken, _ = start(tmp_path / "unbroken")
    run(model, unbroken, range(1, 41))

    model, ema, checkpointer = start(tmp_path)
    run(model, ema, range(1, stop))
    run(model, ema, [stop], 1000)
    checkpointer.save(stop)
    if stop == 20:
        ema.snapshot()
    model, ema, checkpointer = start(tmp_path)
    checkpointer.restore()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(model, ema, range(stop + 1, 41))
    assert_close(ema.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    assert sorted(os.listdir(ema.directory)) == sorted(os.listdir(unbroken.directory))


def test_going_back_sets_the_abandoned_snapshots_aside(tmp_path):
    ema = PostHocEMA(model := constant(0), tmp_path)
    run(model, ema, range(1, 16))
    early = copy.deepcopy(ema.state_dict())
    run(model, ema, range(16, 30))
    run(model, ema, [30], 1000)
    late = copy.deepcopy(ema.state_dict())
    run(model, ema, range(31, 41))

    # The new branch passes time 20, and is resumed once more, before it takes a snapshot.
    ema.load_state_dict(early)
    run(model, ema, range(16, 26), 1000, offset=100)
    ema.load_state_dict(copy.deepcopy(ema.state_dict()))
    assert times(tmp_path) == [10, 20, 40]
    with pytest.warns(UserWarning, match="2 of the snapshots .* from time 20"):
        run(model, ema, range(26, 31), offset=100)
    assert (times(tmp_path), times(tmp_path / "abandoned-1")) == ([10, 30], [20, 40])

    # Back to the first branch, at the very time of the second's snapshot.
    ema.load_state_dict(late)
    with pytest.warns(UserWarning, match="abandoned-2"):
        run(model, ema, range(31, 41))
    assert (times(tmp_path), times(tmp_path / "abandoned-2")) == ([10, 20, 40], [30])

    ema = PostHocEMA(model, tmp_path)
    with pytest.warns(UserWarning, match="abandoned-3"):
        run(model, ema, range(1, 51), 50)
    assert times(tmp_path) == [50]


def die_in_a_snapshot(directory, call, survived):
    model, ema, checkpointer = start(directory)
    run(model, ema, range(1, 26))
    checkpointer.save(25)
    original, calls = getattr(os, call), iter(range(survived))

    def fatal(*arguments):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    setattr(os, call, fatal)
    run(model, ema, range(26, 31), offset=100)


@pytest.mark.parametrize(("call", "survived"), [("fsync", 0), ("rename", 0), ("fsync", 2)])
def test_survives_a_kill_during_a_snapshot(tmp_path, call, survived):
    arguments = die_in_a_snapshot, tmp_path, call, survived
    (outcome,) = rank_outcomes(*arguments, world_size=1, start_group=False)
    assert isinstance(outcome, ChildProcessError)
    assert times(tmp_path / "ema") == [10, 20, 30][: 3 if survived else 2]
    reconstruct_ema(tmp_path / "ema", 0.1)

    model, ema, checkpointer = start(tmp_path)
    checkpointer.restore()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*moved to abandoned")
        run(model, ema, range(26, 41))
    model, unbroken, _ = start(tmp_path / "unbroken")
    run(model, unbroken, range(1, 41))
    assert_close(reconstruct_ema(ema.directory, 0.08), reconstruct_ema(unbroken.directory, 0.08))
    assert len([path for path in ema.directory.iterdir() if path.is_file()]) == 4


def test_memory_does_not_grow_with_the_snapshots(tmp_path):
    model = nn.ParameterList(torch.zeros(4096) for _ in range(16))
    run(model, PostHocEMA(model, tmp_path), range(1, 21), 1)
    assert extra_peak_bytes(lambda: reconstruct_ema(tmp_path, 0.08)) < 5 * 16 * 4096 * 4


def test_command_line(random_walk, tmp_path, capsys):
    words = ["reconstruct", str(random_walk[0]), str(tmp_path / "w.pt"), "--time", "900"]
    assert main([*words, "--sigma-rel", "0.005"]) == 1
    assert "cannot give the width" in capsys.readouterr().err and not os.listdir(tmp_path)
    assert main([*words, "--sigma-rel", "0.15"]) == 0
    assert "40/40" in capsys.readouterr().err
    assert_close(torch.load(tmp_path / "w.pt"), reconstruct_ema(random_walk[0], 0.15, time=900)[0])


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("sigma_rels", 0.1),
        ("sigma_rels", []),
        ("sigma_rels", [0.1, 0.1]),
        ("sigma_rels", [0]),
        ("sigma_rels", [0.29]),
        ("sigma_rels", [n / 100 for n in range(1, 18)]),
        ("every", 0),
        ("snapshot_dtype", torch.bfloat16),
        ("snapshot_dtype", torch.int32),
        ("directory", "s3://bucket/ema"),
        ("directory", __file__),
    ],
)
def test_bad_options_are_named(option, value, tmp_path):
    with pytest.raises((TypeError, ValueError, OSError), match=option):
        PostHocEMA(**{"model": constant(0), "directory": tmp_path, option: value})


def test_misuse_is_named(tmp_path, monkeypatch):
    ema = PostHocEMA(model := constant(0), tmp_path)
    for advance in (-1, math.nan):
        with pytest.raises(ValueError, match="advance"):
            ema.update(advance)
    with pytest.raises(ValueError, match="reconstruct_ema"), ema.applied(0.07):
        pass
    with ema.applied(0.05), pytest.raises(RuntimeError, match="applied"):
        ema.update()
    with pytest.raises(ValueError, match=r"sigma_rels \(0\.2,\)"):
        ema.load_state_dict(PostHocEMA(model, tmp_path, sigma_rels=[0.2]).state_dict())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        ema.update()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_many_similar_widths_do_not_amplify_rounding(tmp_path, dtype):
    torch.manual_seed(0)
    model = nn.Linear(30, 30, bias=False)
    widths = [0.05 + 0.01 * k for k in range(16)]
    ema = PostHocEMA(model, tmp_path, sigma_rels=widths, snapshot_dtype=dtype)
    direct = model.weight.detach().double()
    for t in range(1, 1001):
        model.weight.data.add_(torch.randn(30, 30), alpha=1e-3)
        ema.update()
        direct.lerp_(model.weight.detach().double(), 1 - (1 - 1 / t) ** (exponent_of(0.03) + 1))
        if t % 100 == 0:
            ema.snapshot()
    weights, _ = reconstruct_ema(tmp_path, 0.03)
    assert (weights["weight"] - direct).norm() < 0.1 * (model.weight - direct).norm()
