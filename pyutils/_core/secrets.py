"""Keeping credentials out of saved settings and printed lines."""

import argparse
import re
from types import SimpleNamespace
from typing import Any

from pyutils._core.nested import Kind, children, classify, rebuild, with_fields

_NAMESPACES = (argparse.Namespace, SimpleNamespace)
# Matched against a name in snake case. `pad_token` and `checkpoint_key` are not among these.
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|credentials?|authorization|apikey)$|^token$"
    r"|(^|_)(api|access|auth|secret|private|account|refresh|session|bearer|hub|hf|huggingface"
    r"|wandb|comet|neptune|github|gh|gitlab|slack|bot|openai|kaggle|aws)_(token|key)(_id)?$"
)
# Any other token or key is a credential if it is long and looks random.
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z0-9]{16})[\w+/=:-]{20,}")
# These are known by their form, also inside a command line.
_ISSUED_TOKEN = re.compile(r"\b(hf_|gh[pousr]_|sk-(\w+-)?)[A-Za-z0-9]{30}[\w-]*")
_URL = re.compile(r"(\b[A-Za-z][\w+.-]{0,30}:/+)([^\s/]*@)?([^\s?]*)(\?\S*)?")
_SIGNED_QUERY = re.compile(r"[?&][^=&]*(sig|token|key|cred|secret|auth|pass|hmac)[^=&]*=", re.I)


def redact_urls(value: object) -> str:
    """Return ``value`` as text to print, with the login and the query cut from each URL in it."""
    return _URL.sub(r"\1\3", str(value))


def without_secrets(settings: Any, _name: object = "", _parents: tuple[int, ...] = ()) -> Any:
    """Return nested settings with None for each credential, and signed URLs redacted.

    Only strings are secrets. Nothing is changed in place, and whatever holds no secret is
    returned as it is.
    """
    if isinstance(settings, str):
        return _text_without_secrets(_name, settings)
    is_namespace = isinstance(settings, _NAMESPACES)
    if not _parents and classify(settings) is Kind.LEAF:  # A script's own class of settings.
        is_namespace = hasattr(settings, "__dict__") and not callable(settings)
    items = vars(settings) if is_namespace else children(settings)
    if not items or id(settings) in _parents:
        return settings
    parents = (*_parents, id(settings))
    clean = {
        key: without_secrets(item, key if isinstance(key, str) else _name, parents)
        for key, item in items.items()
    }
    if all(clean[key] is item for key, item in items.items()):
        return settings
    return with_fields(settings, clean) if is_namespace else rebuild(settings, clean)


def with_live_secrets(saved: Any, live: Any) -> Any:
    """Return saved settings, with the credentials of ``live`` where saving left placeholders."""
    return _merge_secrets(saved, live, without_secrets(live))


def _merge_secrets(saved: Any, live: Any, clean: Any) -> Any:
    if clean is live:
        return saved
    if isinstance(live, str):
        return live if clean is None or (isinstance(saved, str) and saved == clean) else saved
    old, new, cleaned = (
        dict(vars(x)) if isinstance(x, _NAMESPACES) else children(x) for x in (saved, live, clean)
    )
    if old is None or new is None or cleaned is None:
        return saved
    for key in old.keys() & new.keys():
        old[key] = _merge_secrets(old[key], new[key], cleaned[key])
    return with_fields(saved, old) if isinstance(saved, _NAMESPACES) else rebuild(saved, old)


def _text_without_secrets(name: object, text: str) -> str | None:
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    if text and _SECRET_NAME.search(words):
        return None
    if words.endswith(("token", "key")) and _RANDOM_TEXT.fullmatch(text):
        return None
    clean = _ISSUED_TOKEN.sub("", _URL.sub(_unsigned, text))
    return text if clean == text else clean


def _unsigned(url: re.Match[str]) -> str:
    is_signed = url[2] or _SIGNED_QUERY.search(url[4] or "")
    return url[1] + url[3] if is_signed else url[0]
