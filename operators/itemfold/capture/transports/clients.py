"""Several clients of one server, shown to a publisher as if they were one.

Their request ids overlap, so each gets a prefix. Every subscriber hears a thread's events, so only one is listened to.
"""

import threading
import time
from collections import defaultdict, deque
from contextlib import suppress

import msgspec
from msgspec.json import encode

from itemfold.capture.holding import IsReady
from itemfold.capture.publisher import Publisher
from itemfold.capture.traffic import THREAD_OPENERS, Message, RequestId
from itemfold.capture.transports.outlet import about
from itemfold.wire.codex import methods
from itemfold.wire.codex.rollouts import UNREADABLE

SOURCE_SECONDS = 2.0
_TO_EVERYONE = (methods.THREAD_STARTED, methods.THREAD_CLOSED)


class Clients:
    """Passes each client's lines to the publisher. It is safe for threads, and a client is any number of its own."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher, self._lock = publisher, threading.Lock()
        self._asked: dict[tuple[int, RequestId], tuple[str, str | None]] = {}
        self._source: dict[str, int] = {}
        """The client through which each thread is observed."""
        self._running: set[str] = set()
        self._ended: defaultdict[str, deque[tuple[object, int]]] = defaultdict(lambda: deque(maxlen=4))
        """A thread's latest turns, and through whom they were observed. Its next source may still be reading those."""

    def source_of(self, thread: str) -> int | None:
        return self._source.get(thread)

    def is_needed(self, client: int) -> bool:
        """Return whether a running turn is observed through this client."""
        with self._lock:
            return any(self._source.get(thread) == client for thread in self._running)

    def from_client(self, client: int, line: bytes) -> IsReady | None:
        """Offer a client's line. Raises OwnerError for a request that must not reach the server."""
        message = Message()
        with suppress(*UNREADABLE):
            message = msgspec.json.decode(line, type=Message)
        with self._lock:
            if not message.method or message.id is None:
                return self._publisher.offer("client", line)
            is_ready = self._publisher.offer("client", _as_own(client, message))
            thread, _ = about(message.params)
            self._asked[client, message.id] = message.method, thread
            if thread and message.method == methods.START_TURN:
                self._running.add(thread)
            return is_ready

    def from_server(self, client: int, line: bytes) -> IsReady | None:
        with self._lock:
            with suppress(*UNREADABLE):
                message = msgspec.json.decode(line, type=Message)
                if message.method is None:
                    self._note_reply(client, message)
                    line = _as_own(client, message)
                elif not self._is_news(client, message):
                    return self._behind_source(message) if message.method == methods.TURN_COMPLETED else None
            return self._publisher.offer("server", line)

    def _behind_source(self, end: Message) -> IsReady | None:
        """Make another subscriber's copy of a turn's end wait for the one that is published."""
        (thread, turn), deadline = about(end.params), time.monotonic() + SOURCE_SECONDS

        def is_ready() -> bool:
            has_ended = any(turn == ended for ended, _ in self._ended.get(thread or "", ()))
            return (has_ended or time.monotonic() > deadline) and self._publisher.is_settled(thread or "")

        return is_ready

    def _note_reply(self, client: int, reply: Message) -> None:
        method, thread = self._asked.pop((client, reply.id), (None, None)) if reply.id is not None else (None, None)
        if method in THREAD_OPENERS and (opened := about(reply.result)[0]):
            self._source.setdefault(opened, client)
        elif thread and method == methods.START_TURN and reply.error:
            self._running.discard(thread)
        elif thread and method == methods.UNSUBSCRIBE and self._source.get(thread) == client:
            self._release(thread)

    def _is_news(self, client: int, message: Message) -> bool:
        thread, turn = about(message.params)
        if thread is None:
            return False
        if message.method == methods.THREAD_DELETED:  # Hearing it twice does no harm, and it may have no source.
            return True
        if message.method in _TO_EVERYONE:
            return self._source.get(thread) == client
        is_published = message.method in methods.NOTIFICATIONS or methods.is_activity(
            message.method or "", has_id=message.id is not None
        )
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
        with self._lock:
            self._asked = {key: asked for key, asked in self._asked.items() if key[0] != client}
            for thread in [thread for thread, source in self._source.items() if source == client]:
                self._release(thread)

    def _release(self, thread: str) -> None:
        del self._source[thread]
        if thread in self._running:
            self._running.remove(thread)
            self._publisher.mark_unobserved(thread)


def _as_own(client: int, message: Message) -> bytes:
    return encode(msgspec.structs.replace(message, id=f"{client}:{message.id!r}"))
