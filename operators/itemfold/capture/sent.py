"""Digests of what a session has been sent of each rollout, so that a resume can leave that out."""

import time
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from itemfold.wire.codex import methods

CONTENT = frozenset({methods.TURN_STARTED, methods.RAW_ITEM, methods.RAW_RESPONSE, methods.COMPACTED})
"""The messages that a digest covers. A catch-up and a live thread both take them from the rollout."""


class OpenSince(Struct, frozen=True):
    """The point from which a session must have stayed open, if it is still to have what it was sent."""

    time_ms: int = field(default_factory=lambda: time.time_ns() // 1_000_000)
    offset: int | None = None
    """The same point in the session's partition of `identities`, if that was read."""


class SentMark(Struct, frozen=True):
    """The digest of a thread's rollout up to the end of a turn."""

    digest: int
    since: OpenSince

    def with_log(self, digest: str) -> "SentMark":
        """Return the mark that also covers the lines up to this digest of the thread's log."""
        return SentMark(self.digest ^ int(digest, 16), self.since)


class SentBefore(Struct):
    """The digest of each thread that a session is known to have still."""

    digests: dict[str, int] = {}
    since: OpenSince = field(default_factory=OpenSince)
    may_be_closed: bool = False
    """The session may have been closed since its last record, so the next record must start a new chain."""


class _Turn(Struct):
    id: Any = None
    status: Any = None


class _Params(Struct, rename="camel"):
    turn: _Turn | None = None
    item: Raw = Raw()
    items: Raw = Raw()
    usage: Raw = Raw()
    response_id: Raw = Raw()


class _Position(Struct):
    turn: str = ""
    run: int = 0
    after: str | None = None
    index: int = 0
    response: int = 0
    repeat: int = 0


class _Content(Struct):
    method: str
    params: _Params
    rollout: _Position


def fingerprint(value: bytes) -> int:
    """Hash a rollout message's content and position. A thread's digest is the XOR of these."""
    content = msgspec.json.decode(value, type=_Content)
    params, position = content.params, msgspec.json.encode([content.method, content.rollout])
    hashed = sha256(position)
    for part in (params.item, params.items, params.usage, params.response_id):
        hashed.update(part)
    return int.from_bytes(hashed.digest()[:16])


def ends_a_turn_for_good(value: bytes) -> bool:
    """Return whether a `turn/completed` is final. A reader also calls a turn interrupted when its file just stops."""
    turn = msgspec.json.decode(value, type=_Content).params.turn
    return turn is not None and turn.status != "interrupted"
