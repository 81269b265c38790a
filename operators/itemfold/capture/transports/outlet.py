"""Passing lines on in order within each thread, while one thread's lines wait for its rollout or for Kafka."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from itemfold.capture.holding import POLL_SECONDS, IsReady
from itemfold.capture.traffic import Message, RequestId
from itemfold.wire.codex.rollouts import UNREADABLE

REMEMBERED_REQUESTS = 1024
NO_THREAD = ""

Extra = TypeVar("Extra")
ThreadOf = Callable[[bytes], str | None]
"""Names a line's thread. None means that it could be any, so that the line overtakes nothing."""


class _Named(Struct):
    id: Any = None


class _About(Struct, rename="camel"):
    thread_id: str | None = None
    turn_id: Any = None
    thread: _Named | None = None
    turn: _Named | None = None


def about(part: Raw) -> tuple[str | None, object]:
    """Return the thread and the turn that a message's params or result name."""
    with suppress(*UNREADABLE):
        named = msgspec.json.decode(part, type=_About)
        thread = named.thread_id or (named.thread and named.thread.id)
        return thread if type(thread) is str else None, named.turn_id or (named.turn and named.turn.id)
    return None, None


def _decoded(line: bytes) -> Message:
    with suppress(*UNREADABLE):
        return msgspec.json.decode(line, type=Message)
    return Message()


class ThreadNames:
    """Says which thread each line of one connection is about. A reply is about that of its request."""

    def __init__(self) -> None:
        self._requests: dict[RequestId | None, str] = {}

    def note_request(self, line: bytes) -> None:
        if (request := _decoded(line)).method and request.id is not None:
            self._requests.pop(request.id, None)
            self._requests[request.id] = about(request.params)[0] or NO_THREAD
            if len(self._requests) > REMEMBERED_REQUESTS:
                del self._requests[next(iter(self._requests))]

    def of_client_line(self, line: bytes) -> str:
        return about(_decoded(line).params)[0] or NO_THREAD

    def of_server_line(self, line: bytes) -> str | None:
        message = _decoded(line)
        if message.method:
            return about(message.params)[0]
        return about(message.result)[0] or self._requests.get(message.id)


class Outlet(Generic[Extra]):
    """Keeps the lines of one direction that may not be passed on yet."""

    def __init__(self, thread_of: ThreadOf) -> None:
        self._thread_of, self._next_poll = thread_of, 0.0
        self._held: list[tuple[str | None, bytes, Extra, IsReady | None]] = []
        self._threads: set[str | None] = set()
        self.is_holding = False

    def holds(self, line: bytes, extra: Extra, is_ready: IsReady | None) -> bool:
        """Keep the line if it has to wait, or if an earlier one of its thread does. Return whether it was kept."""
        if not (is_ready or self._held):
            return False
        thread = self._thread_of(line)
        if must_wait := bool(is_ready) or self._is_behind(thread):
            self._held.append((thread, line, extra, is_ready))
            self._threads.add(thread)
            self.is_holding = True
        return must_wait

    def due(self) -> list[tuple[bytes, Extra]]:
        """Return the lines that may go now, in their order."""
        if not self._held or time.monotonic() < self._next_poll:
            return []
        held, self._held, self._threads, due = self._held, [], set(), []
        for entry in held:
            thread, line, extra, is_ready = entry
            if self._is_behind(thread) or (is_ready and not is_ready()):
                self._held.append(entry)
                self._threads.add(thread)
            else:
                due.append((line, extra))
        self._next_poll, self.is_holding = time.monotonic() + POLL_SECONDS / 2, bool(self._held)
        return due

    def _is_behind(self, thread: str | None) -> bool:
        return bool(self._held) if thread is None else thread != NO_THREAD and thread in self._threads
