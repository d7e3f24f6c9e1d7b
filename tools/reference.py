"""Writes docs/reference.md from the docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyutils
from pyutils.integrations import hf, lightning

PAGE = Path(__file__).resolve().parents[1] / "docs/reference.md"
OPENING = """\
# Reference

<!-- Written by `make reference` from the docstrings. -->

The examples assume `import torch, pyutils` and `from torch import nn`.
"""
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?: .*)?\n)*)", re.M
)


def public_objects() -> dict[str, Any]:
    """Every public function and class, by its dotted name."""
    at_top = sorted((name for name in vars(pyutils) if name[0] != "_"), key=str.lower)
    places = [(pyutils, at_top), (hf, hf.__all__), (lightning, ["EMACallback"])]
    found = {f"{m.__name__}.{name}": getattr(m, name) for m, names in places for name in names}
    return {n: v for n, v in found.items() if inspect.isfunction(v) or inspect.isclass(v)}


def members(kind: Any) -> Iterator[tuple[str, Any]]:
    """The public methods and properties to which this package has given a docstring."""
    ours = [c for c in getattr(kind, "__mro__", ()) if c.__module__.startswith("pyutils")]
    found = {name: value for c in reversed(ours) for name, value in vars(c).items()}
    for name, member in found.items():
        member = getattr(member, "__func__", member)
        is_code = inspect.isfunction(member) or isinstance(member, property)
        if is_code and member.__doc__ and (name[0] != "_" or name == "__call__"):
            yield name, member


def parameters(value: Any) -> list[inspect.Parameter]:
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    return [
        p for p in inspect.signature(value).parameters.values() if p.name not in ("self", "cls")
    ]


def _signature(name: str, value: Any) -> str:
    if isinstance(value, property):
        return name
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters(value)])
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", str(bare))


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title.startswith("Example"):
        return f"```pycon\n{body}\n```\n\n"
    if title in ("Returns", "Yields"):
        return f"**{title}:** {body}\n\n"
    entries = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.M)
    return f"**{title}:**\n\n{entries}\n\n"


def _markdown(value: Any) -> str:
    return _SECTION.sub(_section, inspect.cleandoc(value.__doc__) + "\n").strip()


def render() -> str:
    parts = [OPENING.strip()]
    for path, value in public_objects().items():
        signature = textwrap.fill(_signature(path, value), 100, subsequent_indent="    ")
        parts += [f"## {path.removeprefix('pyutils.')}", f"```py\n{signature}\n```"]
        parts.append(_markdown(value))
        for name, member in members(value):
            parts += [f"### `{_signature(f'{value.__name__}.{name}', member)}`", _markdown(member)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
