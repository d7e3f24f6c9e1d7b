"""Edits a source file as bytes, which keeps its encoding and its line ends."""

import ast
import codecs
import difflib
import io
import os
import re
import textwrap
from pathlib import Path

from pyutils._switch.matching import Definition, names_used

Import = ast.Import | ast.ImportFrom


def edited(source: bytes, module: ast.Module, deleted: list[Definition]) -> tuple[bytes, list[str]]:
    """Return the source with ``deleted`` imported from pyutils, and the imports that it lost."""
    text = source.removeprefix(codecs.BOM_UTF8)
    lines = [b"", *text.splitlines(keepends=True)]  # Line numbers count from 1.
    newline = lines[1][len(lines[1].rstrip(b"\r\n")) :] or b"\n"
    remaining = [node for node in module.body if node not in deleted]
    unused = set().union(*map(names_used, deleted)) - _names_needed(remaining)
    anchor, lost = _first_line(deleted[0]), []
    for node in remaining:
        if isinstance(node, Import):
            lost += _prune_import(lines, node, unused)
            anchor = _last_line(node) if node.lineno < deleted[0].lineno else anchor
    for definition in deleted:
        start, end = _first_line(definition), _last_line(definition) + 1
        while end < len(lines) and not lines[end].strip():
            end += 1
        lines[start:end] = [b""] * (end - start)

    names = textwrap.wrap(", ".join(sorted({node.name for node in deleted})) + ",", 84)
    statement = ["from pyutils import (  # noqa: F401", *(f"    {line}" for line in names), ")"]
    statement += ["", ""] * (anchor == _first_line(deleted[0]))
    lines[anchor] += b"".join(line.encode() + newline for line in statement)
    result = b"".join(lines)
    if deleted[-1] is module.body[-1]:
        result = result.rstrip() + newline
    return source.removesuffix(text) + result, sorted(set(lost))


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in (node, *node.decorator_list))


def _last_line(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno


def _names_needed(nodes: list[ast.stmt]) -> set[str]:
    """The names in code, and in strings that may be annotations or entries of ``__all__``."""
    constants = (c.value for n in nodes for c in ast.walk(n) if isinstance(c, ast.Constant))
    strings = (c for c in constants if isinstance(c, str) and re.fullmatch(r"[\w.]+(\[.*\])?", c))
    return set(re.findall(r"\w+", " ".join(strings))).union(*map(names_used, nodes))


def _prune_import(lines: list[bytes], node: Import, unused: set[str]) -> list[str]:
    """Take the unused names out of an import, and return them."""
    span = slice(node.lineno, _last_line(node) + 1)
    code, comment = b"".join(lines[span][:-1]), lines[span][-1][node.end_col_offset :]
    code += lines[span][-1][: node.end_col_offset]
    bound = {alias: alias.asname or alias.name.partition(".")[0] for alias in node.names}
    lost = [name for name in bound.values() if name in unused]
    # Rewriting would lose a comment inside the statement, or a second statement on its line.
    shares_line = node.col_offset or comment.lstrip().startswith(b";")
    if not lost or shares_line or b"#" in code or not code.isascii():
        return []
    node.names = [alias for alias, name in bound.items() if name not in unused]
    rest = ast.unparse(node).encode() + comment if node.names else comment.lstrip()
    lines[span] = [b""] * (span.stop - span.start - 1) + [rest]
    return lost


def unified_diff(old: bytes, new: bytes, path: Path) -> bytes:
    name = os.fsencode(path.as_posix())
    name = re.sub(rb'[\0-\x1f"\\]', lambda match: b"\\%03o" % match[0][0], name)
    # To git, only a line feed ends a line.
    sides = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, *sides, b'"a/%s"' % name, b'"b/%s"' % name)
    unended = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)
