"""``python -m pyutils reconstruct``."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from pyutils._core.paths import as_path
from pyutils._core.serialization import write_weights
from pyutils.ema._reconstruct import reconstruct
from pyutils.ema._snapshots import Snapshot


def add_commands(subparsers: Any) -> None:
    summary = "make an average of any width from a PostHocEMA's snapshots"
    parser = subparsers.add_parser("reconstruct", help=summary, description=summary)
    parser.add_argument("directory", help="the directory of the snapshots")
    parser.add_argument("file", help="where to write the weights: .safetensors, or else torch's")
    parser.add_argument("--sigma-rel", type=float, required=True, help="the average's width")
    parser.add_argument("--time", type=float, help="by default the last snapshot's")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    directory, file = as_path(arguments.directory, "directory"), as_path(arguments.file, "file")
    weights, error = reconstruct(directory, arguments.sigma_rel, arguments.time, _with_bar)
    write_weights(weights, file)
    print(f"Wrote {file}. The profile's relative error is {error:.2g}.")
    return 0


def _with_bar(snapshots: Sequence[Snapshot]) -> Iterable[Snapshot]:
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        print(f"Reading {len(snapshots)} snapshots. Install tqdm to see a bar.", file=sys.stderr)
        return snapshots
    return tqdm(snapshots, unit="snapshot")
