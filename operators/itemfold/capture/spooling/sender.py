"""The thread that talks to Kafka for a publisher.

Loading the client costs more than all the rest of a tap's start, so that waits until there is something to do.
"""

import sqlite3
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

from itemfold.capture.owners import Owner
from itemfold.capture.sent import SentBefore, SentMark
from itemfold.capture.spooling.spool import Spool
from itemfold.kafka.connection import Connection

if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable

    from itemfold.capture.spooling.batch_sender import BatchSender


IDLE_SECONDS = 1.0


class Sender:
    """Runs a BatchSender in a thread of its own. No method waits for Kafka."""

    def __init__(self, spool: Spool, connection: Connection, compression: str | None) -> None:
        self._spool, self._connection, self._compression = spool, connection, compression
        self._batches: BatchSender | None = None
        self._task: asyncio.Task[None] | None = None
        self._lock, self._has_work, self._is_stopped = threading.Lock(), threading.Event(), False
        self._early_calls: list[Callable[[], object]] = []
        self._checks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._run, name="itemfold-sender", daemon=True)
        self._thread.start()

    @property
    def is_failing(self) -> bool:
        return self._batches is not None and self._batches.is_failing

    def wake(self, sessions: set[str]) -> None:
        """Have the records of these sessions sent now."""
        if self._task is None:
            self._has_work.set()  # It begins with all that the spool has.
        if batches := self._batches:
            self._call(lambda: batches.wake(sessions))

    def confirm(self, owner: Owner, marks: dict[str, SentMark], last_ms: int | None) -> Future[SentBefore]:
        """Find out whether the owner's session still has what these marks cover, and its record of `last_ms`."""
        outcome = Future[SentBefore]()

        async def check() -> None:
            from itemfold.capture.spooling.closures import confirm_marks

            sent = await confirm_marks(self._connection, owner.session, marks, last_ms)
            if sent.is_closed and last_ms:
                self._spool.end_chain(owner, last_ms)
            outcome.set_result(sent)

        def start() -> None:
            assert self._task
            self._checks.add(task := self._task.get_loop().create_task(check()))
            task.add_done_callback(self._checks.discard)

        self._call(start)
        return outcome

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
        self._call(lambda: self._task and self._task.cancel())
        self._thread.join()

    def _call(self, function: "Callable[[], object]") -> None:
        with self._lock, suppress(RuntimeError):  # The loop has closed.
            if self._task:
                self._task.get_loop().call_soon_threadsafe(function)
            else:
                self._early_calls.append(function)
                self._has_work.set()

    def _run(self) -> None:
        with suppress(OSError, sqlite3.Error):  # The BatchSender reports it, and tries again.
            while not (self._has_work.is_set() or self._spool.waiting_partitions() or self._spool.losses.owners()):
                self._has_work.wait(IDLE_SECONDS)
        if self._is_stopped:
            return
        import asyncio

        import uvloop

        from itemfold.capture.spooling.batch_sender import BatchSender

        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner, suppress(asyncio.CancelledError):
            loop, self._batches = runner.get_loop(), BatchSender(self._spool, self._connection, self._compression)
            with self._lock:
                self._task = loop.create_task(self._batches.run())
                for function in self._early_calls:
                    loop.call_soon(function)
            loop.run_until_complete(self._task)
