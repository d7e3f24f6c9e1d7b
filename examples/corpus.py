"""English sentences for the examples, from Python's own reference text or from a file."""

import argparse
import re
import unicodedata
from pathlib import Path

# Byte-order marks, DOS's end-of-file mark, and terminal colours.
_NOT_TEXT = re.compile(r"\ufeff|\x1a|\x1b\[[\d;]*m")
_FEWEST_SENTENCES = 10
_ADVICE = "name its encoding, for example --encoding utf-16 or --encoding cp1252"


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--encoding", help="of FILE; default: utf-8")


def load_sentences(path: Path | None, encoding: str | None = None) -> list[str]:
    """Exits with a message if the file cannot be used."""
    if path is None:
        from pydoc_data.topics import topics

        return split_sentences("\n\n".join(topics.values()))
    try:
        text = path.expanduser().read_text(encoding or "utf-8")
    except (OSError, LookupError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    except UnicodeError as error:
        raise SystemExit(f"cannot read {path}: {error}; {_ADVICE}") from None
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL bytes; if it is text, {_ADVICE}")
    sentences = split_sentences(text)
    if len(sentences) < _FEWEST_SENTENCES:
        found = f"{len(sentences)} distinct sentences of three words or more"
        raise SystemExit(f"{path} has {found}, and training needs {_FEWEST_SENTENCES}")
    return sentences


def split_sentences(text: str) -> list[str]:
    """Each distinct sentence once, so that none is both trained and validated on."""
    text = unicodedata.normalize("NFKC", _NOT_TEXT.sub("", text))
    text = "\n".join(text.splitlines())
    pieces = re.split(r"(?<=[.!?])\s+|\n\s*\n", text)
    if len(pieces) < _FEWEST_SENTENCES:
        pieces = text.splitlines()  # no punctuation: one sentence to a line
    sentences = (" ".join(piece.split()) for piece in pieces)
    return list(dict.fromkeys(s for s in sentences if len(split_words(s)) >= 3))


def split_words(sentence: str) -> list[str]:
    return re.findall(r"\w+", sentence.lower())
