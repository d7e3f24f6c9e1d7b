"""The ``list`` and ``export`` commands."""

import argparse
from pathlib import Path
from typing import Any

from pyutils._core.paths import as_path
from pyutils._core.ranks import Ranks
from pyutils._core.serialization import DamagedCheckpointError
from pyutils.checkpoint import _catalog
from pyutils.checkpoint._export import export_weights
from pyutils.checkpoint._format import NewerFormatError, verify

_ROW = "{:<28} {:>10} {:>12} {:>6} {:>11}  {}"


def add_commands(subparsers: Any) -> None:
    listing = subparsers.add_parser("list", help="show and verify a directory's checkpoints")
    listing.add_argument("directory", help="a Checkpointer's directory")
    listing.set_defaults(run=_list)

    export = subparsers.add_parser("export", help="write a checkpoint's weights to one file")
    export.add_argument("directory", help="a Checkpointer's directory, or one checkpoint")
    export.add_argument("file", help="safetensors if it ends so, else a torch.save file")
    export.add_argument("--name", default="model", help="the model's name (default: model)")
    export.add_argument("--step", type=step, help="a step, or 'best' (default: the newest)")
    export.add_argument("--ema", metavar="NAME", help="use the averages of this saved EMA")
    export.add_argument(
        "--average", type=int, default=1, metavar="N", help="take the mean of N checkpoints"
    )
    export.add_argument(
        "--best", choices=["min", "max"], help="which metric is best (default: as recorded)"
    )
    export.set_defaults(run=_export)


def step(text: str) -> int | str:
    # argparse shows this function's name in its error.
    return text if text == "best" else int(text)


def _list(args: argparse.Namespace) -> int:
    """Print a row for each checkpoint. The status is 1 if any fails verification."""
    directory = as_path(args.directory, "directory")
    if not (entries := _catalog.list_directory(directory).finished):
        raise FileNotFoundError(f"{directory} has no checkpoints")
    print(_ROW.format("checkpoint", "step", "metric", "ranks", "size", "status"))
    status = 0
    for entry in reversed(entries):
        *details, verdict = _describe(entry.path)
        if verdict == "ok" or not _catalog.was_pruned(entry):
            print(_ROW.format(entry.path.name, entry.step, *details, verdict), flush=True)
            status |= verdict != "ok"
    return status


def _describe(path: Path) -> tuple[str, str, str, str]:
    try:
        manifest = verify(path, Ranks())
    except DamagedCheckpointError as error:
        return "-", "-", "-", f"damaged: {error}"
    except (NewerFormatError, OSError) as error:
        return "-", "-", "-", f"unreadable: {error}"
    metric = "-" if manifest.metric is None else f"{manifest.metric:.6g}"
    size = sum(file["bytes"] for file in manifest.files.values())
    return metric, str(manifest.world_size), f"{size / 1e6:.2f} MB", "ok"


def _export(args: argparse.Namespace) -> int:
    options = {key: getattr(args, key) for key in ("name", "step", "ema", "average", "best")}
    weights = export_weights(args.directory, args.file, **options)
    print(f"Wrote {len(weights)} tensors to {args.file}")
    return 0
