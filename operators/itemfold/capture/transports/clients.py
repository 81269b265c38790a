"""Shows several clients of one server to the pipeline as if they were one.

Their request ids overlap, so each gets a prefix. Every subscriber hears a thread's events, so only one is listened to.
"""

import time
from collections import defaultdict, deque

import msgspec
from msgspec.json import encode

from itemfold.capture.holding import IsReady
from itemfold.capture.pipeline import Pipeline
from itemfold.wire.codex import methods
from itemfold.wire.codex.envelopes import Envelope, RequestId, envelope_of, subject_of
from itemfold.wire.records import Direction

SOURCE_SECONDS = 2.0
_TO_EVERYONE = (methods.THREAD_STARTED, methods.THREAD_CLOSED)


class Clients:
    """Passes each client's lines to the pipeline, from one event loop."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._asked: dict[tuple[int, RequestId | None], tuple[str, str | None]] = {}
        self._source: dict[str, int] = {}
        """The client through which each thread is observed."""
        self._running: set[str] = set()
        self._ended: defaultdict[str, deque[tuple[object, int]]] = defaultdict(lambda: deque(maxlen=4))
        """Each thread's latest turns, with the client that showed them. Another client's copies can come late."""

    def source_of(self, thread: str) -> int | None:
        return self._source.get(thread)

    def is_needed(self, client: int) -> bool:
        """Return whether a running turn is observed through this client."""
        return any(self._source.get(thread) == client for thread in self._running)

    def offer(self, client: int, direction: Direction, line: bytes) -> IsReady | None:
        """Offer a line of this client's connection. Raises OwnerError for a request that must not reach the server."""
        message = envelope_of(line)
        if direction == "client" and message.method and message.id is not None:
            is_ready = self._pipeline.offer("client", _as_own(client, message))
            self._asked[client, message.id] = message.method, (thread := subject_of(message).named_thread)
            if thread and message.method == methods.START_TURN:
                self._running.add(thread)
            return is_ready
        if direction == "server" and message.method and not self._is_news(client, message):
            return self._behind_source(message) if message.method == methods.TURN_COMPLETED else None
        if direction == "server" and not message.method and message.id is not None:
            self._note_reply(client, message)
            line = _as_own(client, message)
        return self._pipeline.offer(direction, line)

    def _behind_source(self, end: Envelope) -> IsReady | None:
        """Make another subscriber's copy of a turn's end wait for the one that is published."""
        subject, deadline = subject_of(end), time.monotonic() + SOURCE_SECONDS
        thread, turn = subject.named_thread or "", subject.named_turn

        def is_ready() -> bool:
            has_ended = any(turn == ended for ended, _ in self._ended.get(thread, ()))
            return (has_ended or time.monotonic() > deadline) and self._pipeline.is_settled(thread)

        return is_ready

    def _note_reply(self, client: int, reply: Envelope) -> None:
        method, thread = self._asked.pop((client, reply.id), (None, None))
        if method in methods.THREAD_OPENERS and (opened := subject_of(reply).named_thread):
            self._source.setdefault(opened, client)
        elif thread and method == methods.START_TURN and reply.error:
            self._running.discard(thread)
        elif thread and method == methods.UNSUBSCRIBE and self._source.get(thread) == client:
            self._release(thread)

    def _is_news(self, client: int, message: Envelope) -> bool:
        subject = subject_of(message)
        thread, turn = subject.named_thread, subject.named_turn
        if thread is None:
            return False
        if message.method == methods.THREAD_DELETED:  # Hearing it twice does no harm, and it may have no source.
            return True
        if message.method in _TO_EVERYONE:
            return self._source.get(thread) == client
        is_published = methods.is_published(message.method or "", has_id=message.id is not None)
        if not is_published or self._source.setdefault(thread, client) != client:
            return False
        if any(turn == ended and client != source for ended, source in self._ended.get(thread, ())):
            return False
        if message.method == methods.TURN_STARTED:
            self._running.add(thread)
        elif message.method == methods.TURN_COMPLETED:
            self._running.discard(thread)
            self._ended[thread].append((turn, client))
        return True

    def leave(self, client: int) -> None:
        self._asked = {key: asked for key, asked in self._asked.items() if key[0] != client}
        for thread in [thread for thread, source in self._source.items() if source == client]:
            self._release(thread)

    def _release(self, thread: str) -> None:
        del self._source[thread]
        if thread in self._running:
            self._running.remove(thread)
            self._pipeline.mark_unobserved(thread)


def _as_own(client: int, message: Envelope) -> bytes:
    return encode(msgspec.structs.replace(message, id=f"{client}:{message.id!r}"))
