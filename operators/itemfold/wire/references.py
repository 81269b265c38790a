"""Long strings that travel by reference.

A reference is a string, so the rules compare it like any other. It counts as one only where a message or an event says
`"blobs": true`, and there a publisher has replaced any text that looks like one too.
"""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from itemfold.wire.codex.context import METADATA

LONG = 64 * 1024
"""In characters. It is no setting: an echo matches only if every publisher replaces the same strings."""
PREFIX = "itemfold-blob:sha256:"

_REFERENCE = re.compile(PREFIX + "([0-9a-f]{64})")
_MARK = "itemfold_blobs"


def digest_of(content: bytes) -> str:
    return sha256(content).hexdigest()


def digest_in(text: str) -> str | None:
    found = _REFERENCE.fullmatch(text)
    return found[1] if found else None


def with_strings(value: Any, replace: Callable[[str], str]) -> Any:
    if type(value) is str:
        return replace(value)
    if type(value) is list:
        return [with_strings(each, replace) for each in value]
    return {key: with_strings(each, replace) for key, each in value.items()} if type(value) is dict else value


def as_with_blobs(item: dict[str, Any]) -> dict[str, Any]:
    """Return the item as a publisher with a blob store sends it."""

    def refer(text: str) -> str:
        return PREFIX + digest_of(text.encode()) if len(text) > LONG or digest_in(text) else text

    return item if is_marked(item) else dict(with_strings(item, refer))


def mark(item: dict[str, Any]) -> None:
    """Mark an item as having blob references.

    The metadata goes wherever the item waits, counts for no digest, and is never emitted.
    """
    metadata = item.get(METADATA)
    item[METADATA] = (metadata if type(metadata) is dict else {}) | {_MARK: True}


def is_marked(item: dict[str, Any]) -> bool:
    metadata = item.get(METADATA)
    return type(metadata) is dict and _MARK in metadata
