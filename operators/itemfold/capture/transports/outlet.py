"""Passing lines on in order within each thread, while one thread's lines wait for its rollout or for Kafka."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from itemfold.capture.holding import POLL_SECONDS, IsReady

NO_THREAD = ""

Extra = TypeVar("Extra")
ThreadOf = Callable[[bytes], str | None]
"""Names a line's thread. None means that it could be any, so that the line overtakes nothing."""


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
