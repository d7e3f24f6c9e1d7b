"""``python -m pyutils switch``: the diff that moves a ``utils.py`` onto pyutils."""

import argparse
import ast
import sys
from pathlib import Path
from typing import Any

from pyutils._core.paths import as_path
from pyutils._switch.editing import edited, unified_diff
from pyutils._switch.matching import choose_replaceable


def add_commands(subparsers: Any) -> None:
    summary = "print a diff that replaces the definitions in a utils.py; changes no file"
    parser = subparsers.add_parser("switch", help=summary, description=summary)
    parser.add_argument("file", help="a Python file, which is read and never run")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    path = as_path(arguments.file, "file").resolve()
    source = path.read_bytes()
    try:
        module = ast.parse(source, path.name)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"Python cannot parse {path}: {error}") from None
    replaceable, notes = choose_replaceable(module)
    if not replaceable:
        notes.append(f"pyutils can replace nothing in {path.name}.")
    else:
        # `git apply` takes no path that leads out of the folder in which it runs.
        folder = Path.cwd() if path.is_relative_to(Path.cwd()) else path.parent
        result, unused = edited(source, module, replaceable)
        sys.stdout.buffer.write(unified_diff(source, result, path.relative_to(folder)))
        if unused:
            notes.append(f"Scripts can no longer import these through it: {', '.join(unused)}.")
        notes.append(f"To replace {len(replaceable)} definitions, run `git apply` in {folder}.")
    print(*notes, sep="\n", file=sys.stderr)
    return 0
