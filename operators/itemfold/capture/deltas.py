"""Joining an item's consecutive deltas, which are most of a server's messages and which no history needs."""

from collections.abc import Callable

import msgspec
from msgspec import Raw, Struct

from itemfold.capture.owners import Owner
from itemfold.capture.traffic import Selected
from itemfold.wire.codex.rollouts import UNREADABLE

JOIN_SECONDS = 0.125
MAX_JOINED_BYTES = 2048
"""The operator folds a delta of up to this size the short way."""
_METHOD_WITHIN = 96


class _Delta(Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    method: str
    params: dict[str, Raw]
    emitted_at_ms: Raw = Raw()
    jsonrpc: Raw = Raw()


class _Run(Struct):
    owner: Owner
    thread: str
    line: bytes
    first: _Delta
    texts: list[bytes]
    """As JSON, without their quotes."""
    size: int


_decode = msgspec.json.Decoder(_Delta).decode


class DeltaJoiner:
    """Keeps a run of deltas for each thread, and gives it to `publish` as one when it ends."""

    def __init__(
        self, owner_of: Callable[[str], Owner | None], publish: Callable[[Owner, Selected], object], limit: int
    ) -> None:
        self._owner_of, self._publish, self._limit = owner_of, publish, min(limit, MAX_JOINED_BYTES)
        self._runs: dict[bytes, _Run] = {}

    def take(self, line: bytes) -> bool:
        """Keep a server's line if it is a text delta of a known thread, and return whether it was."""
        if len(line) > self._limit or line.find(b'elta"', 0, _METHOD_WITHIN) < 0:
            return False
        try:
            delta = _decode(line)
            text, key = bytes(delta.params["delta"]), bytes(delta.params["threadId"])
            if not text.startswith(b'"'):
                return False
            delta.params["delta"], run = Raw(), self._runs.get(key)
            is_same = run and (run.first.method, run.first.params) == (delta.method, delta.params)
            if run and is_same and run.size + len(text) <= self._limit:
                run.texts.append(text[1:-1])
                run.size += len(text) - 2
                return True
            thread = msgspec.json.decode(key, type=str)
        except (*UNREADABLE, KeyError):
            return False
        owner = self._owner_of(thread)
        if owner is None or not (delta.method.startswith("item/") and delta.method.endswith(("/delta", "Delta"))):
            return False
        if run:
            self._end(key)
        self._runs[key] = _Run(owner, thread, line, delta, [text[1:-1]], len(line))
        return True

    def flush(self, session: str | None = None) -> None:
        """End the runs of one session, or of all."""
        for key in [key for key, run in self._runs.items() if session in (None, run.owner.session)]:
            self._end(key)

    def _end(self, key: bytes) -> None:
        run = self._runs.pop(key)
        run.first.params["delta"] = Raw(b'"' + b"".join(run.texts) + b'"')
        value = msgspec.json.encode(run.first) if len(run.texts) > 1 else run.line.strip()
        self._publish(run.owner, Selected("server", value, run.first.method, run.thread))
