"""Keeps the last few seconds of `activity` in memory, so that feeds that keep up get every fragment."""

import time
from collections import deque

from itemfold.wire.erasures import erasure_of
from itemfold.wire.events import SessionEvent
from itemfold.wire.jsontext import encode

SECONDS = 10
MAX_BYTES = 32 * 1024 * 1024


class ActivityBuffer:
    def __init__(self) -> None:
        self._epochs: dict[tuple[str, str], dict[int, bytes]] = {}
        self._order: deque[tuple[float, tuple[str, str], int, int]] = deque()
        self._bytes = 0
        self.lack: str | None = None
        """What the cache lacks to read `activity`, while it does."""

    def add(self, event: SessionEvent) -> None:
        if erasure := erasure_of(event):
            for session, epoch in [key for key in self._epochs if key[0] == event.session]:
                if erasure.only is None or epoch in (event.epoch, *erasure.only.epochs):
                    del self._epochs[session, epoch]
        key, body = (event.session, event.epoch), encode(event)
        self._epochs.setdefault(key, {})[event.seq] = body
        self._order.append((time.monotonic(), key, event.seq, len(body)))
        self._bytes += len(body)

    def trim(self) -> None:
        oldest = time.monotonic() - SECONDS
        while self._order and (self._order[0][0] < oldest or self._bytes > MAX_BYTES):
            _, key, seq, size = self._order.popleft()
            self._bytes -= size
            if (bodies := self._epochs.get(key)) and bodies.pop(seq, None) and not bodies:
                del self._epochs[key]

    def after(self, session: str, epoch: str, seq: int, enough_bytes: int) -> list[tuple[int, bytes]] | None:
        """Return the events that follow this one, or None if some of them may have left the buffer."""
        bodies, found = self._epochs.get((session, epoch), {}), []
        while enough_bytes > 0 and (body := bodies.get(seq + 1)):
            found.append((seq := seq + 1, body))
            enough_bytes -= len(body)
        return found if bodies and (found or next(reversed(bodies)) == seq) else None
