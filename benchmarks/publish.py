"""Rewrites the table in docs/benchmarks.md and the README's chart from the saved results."""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.table import (
    RESULTS_FILE,
    Result,
    describe_machine,
    results_table,
    speed_up,
)

DOCS = Path(__file__).parent.parent / "docs"
PAGE, CHART = DOCS / "benchmarks.md", DOCS / "speed.png"
BEGIN, END = "<!-- written by make publish -->", "<!-- end of written part -->"


class Bar(NamedTuple):
    workload: str
    label: str
    peer: str = "plain"


# By the legend's entry and its colour.
CHARTED = {
    ("Unchanged, under python -m pyutils run", "#1f5fb4"): [
        Bar("XLM-R under Trainer, unchanged", "XLM-R under Trainer"),
        Bar("distilgpt2 under Trainer, unchanged", "distilgpt2 under Trainer"),
        Bar("a hand-written GPT, unchanged", "A small hand-written GPT"),
        Bar("a small vision model, unchanged", "A small vision model"),
    ],
    ("With one line added", "#e08a2e"): [
        Bar("a hand-written GPT, with fuse_loss", "That GPT, with fuse_loss"),
        Bar("distilgpt2 under Trainer, with batch_by_tokens", "distilgpt2, with batch_by_tokens"),
        Bar(
            "distilgpt2 under Trainer, with batch_by_tokens",
            "The same, against length grouping",
            "length grouping",
        ),
    ],
}


def updated_page() -> str:
    saved = json.loads(RESULTS_FILE.read_text())
    before, rest = PAGE.read_text(encoding="utf-8").split(BEGIN)
    parts = [
        BEGIN,
        describe_machine(saved["machine"]),
        results_table(saved["results"]),
        END,
    ]
    return before + "\n\n".join(parts) + rest.split(END)[1]


def draw_chart(results: list[Result], caption: str) -> None:
    from matplotlib.figure import Figure

    def ratio(bar: Bar) -> float:
        result = next(result for result in results if result["workload"] == bar.workload)
        return speed_up(result, next(e for e in result["contenders"] if e["name"] == bar.peer))

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for (legend, colour), bars in CHARTED.items():
        labels, ratios = [bar.label for bar in bars], list(map(ratio, bars))
        drawn = axes.barh(labels, ratios, 0.7, color=colour, label=legend)
        axes.bar_label(drawn, fmt="{:.2f}x", padding=4)
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle=":")
    axes.set_xlabel("Speed-up of a training step")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(caption)
    figure.savefig(CHART, dpi=110, metadata={"Software": None})


def main() -> None:
    PAGE.write_text(updated_page(), encoding="utf-8")
    saved = json.loads(RESULTS_FILE.read_text())
    caption = "Whole scripts on a CPU ({threads} threads, torch {torch})"
    draw_chart(saved["results"], caption.format(**saved["machine"]))


if __name__ == "__main__":
    main()
