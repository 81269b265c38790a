"""The messages that a publisher makes up itself.

A marker stands for a message that was lost. It is cut short on purpose, so that it becomes a dead letter.
"""

import re

from msgspec.json import encode

from itemfold.wire.codex import methods
from itemfold.wire.records import LOST_AS_TOO_LARGE, LOST_BY_PUBLISHER

CLOSING_MESSAGE = encode({"method": methods.SESSION_CLOSED, "params": {}})

_METHOD = re.compile(rb'"method"\s*:\s*"([^"]{1,100})"')
_THREAD = re.compile(rb'"threadId"\s*:\s*"([\w-]{1,100})"')
_REPLY = re.compile(rb'\{(?:\s*"(?:id|jsonrpc)"\s*:[^,]{1,100},)*\s*"(?:result|error)"')


def barrier_message(name: str) -> bytes:
    return encode({"method": methods.BARRIER, "params": {"id": name}})


def methods_named_in(line: bytes) -> list[str]:
    """Search an unreadable line for methods. A tool's own data may name one too."""
    return [found.replace(b"\\/", b"/").decode(errors="replace") for found in _METHOD.findall(line)]


def thread_named_in(line: bytes) -> str | None:
    found = _THREAD.search(line)
    return found[1].decode() if found else None


def loss_marker(thread: str | None, why: str) -> bytes:
    """Return a marker that stands for an item, so that the history is marked incomplete."""
    return encode({"method": methods.RAW_ITEM, "params": {"threadId": thread, LOST_BY_PUBLISHER: why}})[:-2]


def too_large_marker(value: bytes, size: int | None = None) -> bytes:
    """Return a marker with the message's own method, so only a lost item marks the history. `value` may be a start."""
    named = methods_named_in(value)
    is_harmless = _REPLY.match(value) or (named and methods.CHANGE_HISTORY.isdisjoint(named))
    method = methods.RAW_ITEM if not is_harmless else named[0] if named and not _REPLY.match(value) else None
    params = {"threadId": thread_named_in(value), LOST_BY_PUBLISHER: LOST_AS_TOO_LARGE, "size": size or len(value)}
    return encode({"method": method, "params": params})[:-2]


def is_marker(value: bytes) -> bool:
    return LOST_BY_PUBLISHER.encode() in value[-100:] and not value.endswith(b"}")
