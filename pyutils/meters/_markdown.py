"""A dict as a Markdown table."""

import re
from collections.abc import Mapping
from typing import Any

from pyutils._core.ordering import sorted_keys

_ESCAPES = {"|": r"\|", "&": "&amp;", "<": "&lt;", ">": "&gt;"}
_SPECIAL = re.compile(r"(\\*)([|&<>]|\r\n?|\n)")


def dict2markdown(key2value: Mapping[Any, Any]) -> str:
    """Return a two-column table, sorted by key. Bars, line breaks and HTML show as text."""
    rows = [f"| {_cell(key)} | {_cell(key2value[key])} |" for key in sorted_keys(key2value)]
    return "\n".join(["| key | value |", "| --- | --- |", *rows])


def _cell(value: Any) -> str:
    # Backslashes just before an escape are doubled, or they would cancel it.
    return _SPECIAL.sub(lambda match: 2 * match[1] + _ESCAPES.get(match[2], "<br>"), f"{value}")
