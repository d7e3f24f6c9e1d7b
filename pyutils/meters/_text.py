"""Users' text, as text: for a terminal, and in a Markdown table."""

import re
from collections.abc import Mapping
from typing import Any

from pyutils._core.ordering import sorted_keys
from pyutils._core.secrets import without_secrets

# What a terminal would obey or fail to encode: controls, line breaks, bidi overrides, surrogates.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Markup, but not where it has no effect, as in `top_1`, `[1, 2]` and `C:\data`.
_MARKUP = re.compile(r"[|*`]|\\(?![A-Za-z0-9])|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])")
# Not every dialect lets a backslash escape these: HTML, bare links, maths and strikethrough.
_NEEDS_ENTITY = re.compile(r"[&<>$~@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def printable(value: object) -> str:
    """Return ``value`` as text, with what a terminal would obey escaped."""
    return _NOT_TEXT.sub(lambda match: ascii(match[0])[1:-1], f"{value}")


def dict2markdown(key2value: Mapping[Any, Any]) -> str:
    """Make a Markdown table in which markup, links and terminal escapes show as text.

    Args:
        key2value: A row for each item. A credential, such as ``hf_token``, shows as None.

    Returns:
        Two columns, sorted by key.

    Example:
        >>> print(pyutils.dict2markdown({"top1": 76.1}))
        | key | value |
        | --- | --- |
        | top1 | 76.1 |
    """
    values = without_secrets(key2value)
    rows = [f"| {_cell(key)} | {_cell(values[key])} |" for key in sorted_keys(values)]
    return "\n".join(["| key | value |", "| --- | --- |", *rows])


def _cell(value: Any) -> str:
    lines = (_MARKUP.sub(r"\\\g<0>", printable(x)) for x in re.split(r"\r\n?|\n", f"{value}"))
    return "<br>".join(_NEEDS_ENTITY.sub(_entity, line) for line in lines)


def _entity(match: re.Match[str]) -> str:
    return _ENTITIES.get(match[0], f"&#{ord(match[0])};")
