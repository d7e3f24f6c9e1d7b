"""Rewrites the table in docs/benchmarks.md and the README's chart from the saved results."""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.table import (
    RESULTS_FILE,
    Result,
    describe_machine,
    name_of,
    results_table,
    speed_up,
)

DOCS = Path(__file__).parent.parent / "docs"
PAGE, CHART = DOCS / "benchmarks.md", DOCS / "speed.png"
BEGIN, END = "<!-- written by make publish -->", "<!-- end of written part -->"


class Bar(NamedTuple):
    workload: str  # how its name starts
    label: str
    peer: str
    peer_label: str


CHARTED = [
    Bar(
        "Whole run: distilgpt2 in a loop",
        "Whole run: distilgpt2, fuse_loss and token batches",
        "random batches, stock loss",
        "random batches",
    ),
    Bar(
        "Whole run: distilgpt2 in a loop",
        "The same",
        "transformers' length grouping, stock loss",
        "transformers' length grouping",
    ),
    Bar(
        "Whole run: distilgpt2 under Trainer",
        "Whole run: distilgpt2 under Trainer, fuse_loss",
        "transformers' loss and collator",
        "stock Trainer",
    ),
    Bar(
        "Whole run: the image example",
        "Whole run: a small image classifier",
        "timm's SoftTargetCrossEntropy and ModelEmaV3",
        "timm",
    ),
    Bar("Loss: 2048 x 32000", "Cross-entropy, 2048 x 32000", "compiled", "torch.compile"),
    Bar("Loss: 1024 x 21843", "Mixup targets, 1024 x 21843", "compiled", "torch.compile"),
    Bar("Loss: 1024 x 32000", "Token statistics, 1024 x 32000", "compiled", "torch.compile"),
    Bar("EMA: ResNet-50", "EMA, ResNet-50", "_foreach_lerp_", "torch._foreach_lerp_"),
    Bar(
        "EMA: 2000 tensors of 256",
        "EMA, 2000 small tensors",
        "_foreach_lerp_",
        "torch._foreach_lerp_",
    ),
    Bar(
        "Collation: 64 dicts of 4 rows of 16 to 512",
        "Padding 64 dicts",
        "torch's pad_sequence",
        "pad_sequence",
    ),
]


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

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    for row, bar in enumerate(CHARTED):
        result = next(result for result in results if name_of(result).startswith(bar.workload))
        peer = next(entry for entry in result["contenders"] if entry["name"] == bar.peer)
        ratio = speed_up(result, peer)
        drawn = axes.barh(row, ratio, 0.7, color="#1f5fb4" if "units" in result else "#a9c3e6")
        axes.bar_label(drawn, [f"{ratio:.1f}x {bar.peer_label}"], padding=4, fontsize=9)
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(CHARTED)), [bar.label for bar in CHARTED])
    axes.invert_yaxis()
    axes.margins(x=0.35)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(caption)
    figure.savefig(CHART, dpi=110, metadata={"Software": None})


def main() -> None:
    PAGE.write_text(updated_page(), encoding="utf-8")
    saved = json.loads(RESULTS_FILE.read_text())
    caption = "Speed-up of pyutils on a CPU ({threads} threads, torch {torch})"
    draw_chart(saved["results"], caption.format(**saved["machine"]))


if __name__ == "__main__":
    main()
