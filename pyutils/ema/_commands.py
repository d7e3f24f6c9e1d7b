"""``python -m pyutils reconstruct``."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pyutils._core.paths import as_path
from pyutils._core.serialization import write_weights
from pyutils.ema._reconstruct import MAX_ERROR, reconstruct


def add_commands(subparsers: Any) -> None:
    summary = "make an average of any width from a PostHocEMA's snapshots"
    parser = subparsers.add_parser("reconstruct", help=summary, description=summary)
    parser.add_argument("directory", help="the directory of the snapshots")
    parser.add_argument("file", help="where to write the weights: .safetensors, or else torch's")
    parser.add_argument("--sigma-rel", type=float, required=True, help="the average's width")
    parser.add_argument("--time", type=float, help="by default the last snapshot's")
    parser.add_argument("--max-error", type=float, default=MAX_ERROR, help="fail above this")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    directory, file = as_path(arguments.directory, "directory"), as_path(arguments.file, "file")
    options = arguments.sigma_rel, arguments.time, arguments.max_error
    weights, error = reconstruct(directory, *options, _counted)
    write_weights(weights, file)
    print(f"Wrote {file}. The profile's relative error is {error:.2g}.")
    return 0


def _counted(paths: Sequence[Path]) -> Iterator[Path]:
    for number, path in enumerate(paths, 1):
        print(f"\rSnapshot {number}/{len(paths)}", end="", file=sys.stderr, flush=True)
        yield path
    print(file=sys.stderr)
