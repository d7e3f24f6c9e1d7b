"""Rewrites the table in docs/performance.md and the README's chart from the saved results."""

import json
from pathlib import Path

from benchmarks.table import (
    RESULTS_FILE,
    Result,
    describe_machine,
    fastest,
    results_table,
    speed_up,
)

DOCS = Path(__file__).parent.parent / "docs"
PAGE, CHART = DOCS / "performance.md", DOCS / "speed.png"
BEGIN, END = "<!-- written by make publish -->", "<!-- end of written part -->"
CHARTED = [
    "EMA: ResNet-50",
    "EMA: 2000 tensors of 256",
    "Loss: 256 x 1000",
    "Loss: 2048 x 32000",
    "Linear + loss: 4096 x 256 x 32000",
    "Collation: 256 int64 rows of 16 to 512, collate_fn",
    "Training step: the demo's language model",
]
BARS = {"plain": ("over plain Python", "#a9c3e6"), "peer": ("over the fastest peer", "#1f5fb4")}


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

    by_name = {f"{result['subject']}: {result['workload']}": result for result in results}
    figure = Figure(figsize=(8.5, 4), layout="constrained")
    axes = figure.subplots()
    for offset, (role, (label, colour)) in zip((-0.2, 0.2), BARS.items(), strict=True):
        ratios = {
            row + offset: speed_up(by_name[name], entry)
            for row, name in enumerate(CHARTED)
            if (entry := fastest(by_name[name], role))
        }
        bars = axes.barh(list(ratios), list(ratios.values()), 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=9)
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(CHARTED)), CHARTED)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel(caption, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(CHART, dpi=110, metadata={"Software": None})


def main() -> None:
    PAGE.write_text(updated_page(), encoding="utf-8")
    saved = json.loads(RESULTS_FILE.read_text())
    caption = "Speed-up of pyutils on {threads} CPU threads, torch {torch}"
    draw_chart(saved["results"], caption.format(**saved["machine"]))


if __name__ == "__main__":
    main()
