"""The sink that goes through the spool to Kafka.

Loading the Kafka client costs as much as all the rest of a tap's start, so that waits until there is work for it.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from itemfold.capture.chains import Outgoing
from itemfold.capture.holding import in_background
from itemfold.capture.owners import OWNERS, Owner
from itemfold.capture.sent import SentBefore
from itemfold.capture.spooling.spool import OPEN_TURNS, Spool, spool_folder
from itemfold.kafka.connection import Connection

if TYPE_CHECKING:
    from itemfold.capture.spooling.batch_sender import BatchSender

log = logging.getLogger("itemfold")

DELIVERY_SECONDS = 2.0
"""How long the end of a turn waits for Kafka."""
POLL_SECONDS, IDLE_SECONDS = 0.005, 1.0
TRUST_MS = 6 * 86_400_000
"""A session that has been idle for longer is sent its whole past. It could expire just after it was seen to be open."""


class KafkaSink:
    """Appends records to the spool, and has a thread of its own send them from there."""

    def __init__(self, connection: Connection, spool_dir: Path | None, max_bytes: int, compression: str | None) -> None:
        _ = connection.ssl_context  # Bad TLS files should fail now, not in the background.
        self._spool = Spool(spool_folder(connection, spool_dir), max_bytes)
        self.open_turns: Path | None = self._spool.folder / OPEN_TURNS
        self.owners: Path | None = None if self._spool.is_in_memory else self._spool.folder / OWNERS
        self._connection, self._has_work, self._is_stopped = connection, threading.Event(), False
        self._sender: BatchSender | None = None
        self._thread = threading.Thread(target=self._send, args=[compression], name="itemfold-sender", daemon=True)
        self._thread.start()

    def _send(self, compression: str | None) -> None:
        with suppress(OSError, sqlite3.Error):  # The sender reports it, and tries again.
            while not (self._has_work.is_set() or self._spool.waiting_partitions() or self._spool.losses.owners()):
                self._has_work.wait(IDLE_SECONDS)
        if not self._is_stopped:
            from itemfold.capture.spooling.batch_sender import BatchSender

            self._sender = BatchSender(self._spool, self._connection, compression)
            self._sender.run(lambda: self._is_stopped)

    def _wake(self, sessions: set[str]) -> None:
        if self._sender:
            self._sender.wake(sessions)
        else:
            self._has_work.set()  # It begins with all that the spool has.

    def is_full(self) -> bool:
        return self._spool.is_full()

    def append(self, batch: list[Outgoing]) -> None:
        self._spool.append(batch)
        self._wake({each.owner.session for each in batch})

    def note_loss(self, owner: Owner) -> None:
        """Note a loss for which not even a marker could be stored."""
        self._spool.losses.note(owner)
        self._wake(set())

    def sent_before(self, owner: Owner, threads: list[str]) -> Future[SentBefore]:
        """Find out how much of these threads' rollouts the owner's session has."""
        queue = self._spool.newest()
        last_ms = queue.last_link_ms(owner)
        is_recent = last_ms and time.time() * 1000 - last_ms < TRUST_MS
        marks = {thread: mark for thread in threads if is_recent and (mark := queue.mark(owner, thread))}

        def confirm() -> SentBefore:
            import itemfold.capture.spooling.batch_sender  # noqa: F401 (Two threads must not load the client at once.)
            from itemfold.capture.spooling.closures import confirm_marks

            if (sent := confirm_marks(self._connection, owner.session, marks, last_ms)).may_be_closed and last_ms:
                with suppress(sqlite3.OperationalError):
                    queue.end_chain(owner, last_ms)
            return sent

        self._wake(set())
        return in_background(SentBefore if self.is_away(owner) else confirm)

    def delivery(self, owner: Owner) -> Callable[[], bool]:
        """Return a test of whether Kafka has the owner's records, or is not worth waiting for any longer."""
        deadline = time.monotonic() + DELIVERY_SECONDS

        def is_over() -> bool:
            if time.monotonic() >= deadline:
                self._spool.note_timeout()
                return True
            return not self._spool.has_unsent(owner) or self.is_away(owner)

        return is_over

    def is_away(self, owner: Owner) -> bool:
        return bool(self._sender and self._sender.is_failing) or self._spool.is_overdue(owner.session)

    def flush(self, seconds: float, *, through_outage: bool = True) -> bool:
        spool, deadline = self._spool, time.monotonic() + seconds
        while ((unsent := spool.unsent_owners()) or spool.losses.has_news) and time.monotonic() < deadline:
            if not (through_outage or spool.is_in_memory) and unsent and all(map(self.is_away, unsent)):
                break
            time.sleep(POLL_SECONDS)
        return not (unsent or spool.losses.has_news)

    def close(self) -> None:
        self._is_stopped = True
        self._has_work.set()
        if self._sender:
            self._sender.stop()
        self._thread.join()
        spool, unsent = self._spool, self._spool.unsent_owners()
        if unsent and spool.is_in_memory:
            log.error("DROPPING %d events that waited in memory", spool.count())
            for owner in unsent:
                if owner.session:
                    spool.losses.note(owner)
        elif unsent:
            advice = "the next tap sends them, and so does `itemfold tap --drain`"
            log.warning("%d events are still in %s: %s", spool.count(), spool.folder, advice)
        spool.close()
