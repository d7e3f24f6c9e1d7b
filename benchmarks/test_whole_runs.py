"""The example scripts, with and without ``python -m pyutils run``, or with one line added.

Each has its own process, and they take turns. Starting up and the first steps are not timed.
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.harness import Contender, compare, wall_clock
from support.scripts import EXAMPLES, RUN, Script, with_line

Start = Callable[..., Script]

PLAIN = "plain"
# The real tokens in the script's mean batch of 16 sentences, so that none gains by fewer steps.
BUDGET = 387
# transformers sorts 50 batches at a time, so only 50 steps together are typical.
GROUPED_STEPS = 50
ROUNDS, STEPS_PER_TURN = 5, 4
# One short step varies by a tenth or more, so its median needs many. Many more would let
# training amplify rounding until no two runs' losses agree.
SHORT_STEPS = {"rounds": 30, "time_limit": 90}


@pytest.fixture
def start() -> Iterator[Start]:
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(Script(*arguments)))


def compare_scripts(
    benchmark: BenchmarkFixture, workload: str, contenders: list[Contender], **options: Any
) -> None:
    compare(benchmark, "Whole run", workload, contenders, **options)
    for entry, contender in zip(benchmark.extra_info["contenders"], contenders, strict=True):
        entry["peak_bytes"] = contender.run.peak_bytes()


def compare_pair(
    benchmark: BenchmarkFixture,
    workload: str,
    plain: Script,
    ours: Script,
    target: float | None = None,
    **options: Any,
) -> None:
    contenders = [Contender("peer", PLAIN, plain, target), Contender("pyutils", "pyutils", ours)]
    compare_scripts(benchmark, workload, contenders, **options)
    steps = min(len(plain.losses), len(ours.losses))
    assert ours.losses[:steps] == pytest.approx(plain.losses[:steps], rel=1e-3)


def test_gpt(benchmark: BenchmarkFixture, start: Start) -> None:
    script = EXAMPLES / "demo.py"
    workload = "a hand-written GPT, unchanged"
    compare_pair(benchmark, workload, start(script), start(*RUN, script), 1.6, **SHORT_STEPS)


def test_gpt_with_fuse_loss(benchmark: BenchmarkFixture, start: Start, tmp_path: Path) -> None:
    line = "import pyutils; pyutils.fuse_loss(model, head=model.head)"
    fused = start(with_line("demo.py", line, "optimizer = ", tmp_path))
    workload = "a hand-written GPT, with fuse_loss"
    compare_pair(benchmark, workload, start(EXAMPLES / "demo.py"), fused, 1.8, **SHORT_STEPS)


def test_causal_model(benchmark: BenchmarkFixture, start: Start) -> None:
    script = EXAMPLES / "finetune.py"
    workload = "distilgpt2 under Trainer, unchanged"
    scripts = start(script), start(*RUN, script)

    def timer(run: Any, calls: int) -> float:
        return wall_clock(run, STEPS_PER_TURN) / STEPS_PER_TURN * calls

    compare_pair(benchmark, workload, *scripts, 1.7, rounds=ROUNDS, timer=timer)
    # Batches differ in size, so take the mean over the same steps.
    for entry, each in zip(benchmark.extra_info["contenders"], scripts, strict=True):
        entry["seconds"] = statistics.mean(each.seconds[2 : 2 + ROUNDS * STEPS_PER_TURN])


def test_masked_model(benchmark: BenchmarkFixture, start: Start) -> None:
    model = "FacebookAI/xlm-roberta-base"
    script = EXAMPLES / "finetune.py", "--masked", "--model", model, "--batch-size", 8
    workload = "XLM-R under Trainer, unchanged"
    compare_pair(benchmark, workload, start(*script), start(*RUN, *script), 2.2)


def test_vision_model(benchmark: BenchmarkFixture, start: Start) -> None:
    script = EXAMPLES / "image_classifier.py"
    workload = "a small vision model, unchanged"
    compare_pair(benchmark, workload, start(script), start(*RUN, script), 1, **SHORT_STEPS)


def test_distillation(benchmark: BenchmarkFixture, start: Start) -> None:
    script = EXAMPLES / "distil.py"
    workload = "distilling gpt2 into distilgpt2, with linear_distillation_loss"
    compare_pair(benchmark, workload, start(script, "--eager"), start(script))


def test_batch_by_tokens(benchmark: BenchmarkFixture, start: Start, tmp_path: Path) -> None:
    line = f"import pyutils.integrations.hf as hf; hf.batch_by_tokens(trainer, {BUDGET})"
    script = EXAMPLES / "finetune.py"
    plain, grouped = start(script), start(script, "--order", "group_by_length")
    ours = start(*RUN, with_line("finetune.py", line, "trainer.train()", tmp_path))
    steps_per_turn = {plain: 3, grouped: GROUPED_STEPS // ROUNDS, ours: 5}

    def seconds_per_budget(script: Script, steps: int) -> float:
        tokens = script.tokens_seen[-1] - script.tokens_seen[-1 - steps]
        return sum(script.seconds[-steps:]) / tokens * BUDGET

    def timer(script: Any, calls: int) -> float:
        wall_clock(script, steps_per_turn[script])
        return seconds_per_budget(script, steps_per_turn[script]) * calls

    contenders = [
        Contender("peer", PLAIN, plain, target=3),
        Contender("peer", "length grouping", grouped),
        Contender("pyutils", "pyutils", ours),
    ]
    workload = "distilgpt2 under Trainer, with batch_by_tokens"
    compare_scripts(benchmark, workload, contenders, rounds=ROUNDS, timer=timer)
    # Steps differ in size, so a median of turns would not be the rate of an epoch.
    for entry, script in zip(benchmark.extra_info["contenders"], steps_per_turn, strict=True):
        entry["seconds"] = seconds_per_budget(script, steps_per_turn[script] * ROUNDS)
    benchmark.extra_info["units"] = (BUDGET, "real tokens")
