"""The sink that goes through the spool to Kafka."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from itemfold.capture.chains import Outgoing
from itemfold.capture.owners import OWNERS, Owner
from itemfold.capture.sent import SentBefore
from itemfold.capture.spooling.sender import Sender
from itemfold.capture.spooling.spool import OPEN_TURNS, Spool, spool_folder
from itemfold.kafka.connection import Connection

log = logging.getLogger("itemfold")

DELIVERY_SECONDS = 2.0
"""How long the end of a turn waits for Kafka."""
POLL_SECONDS = 0.005


class KafkaSink:
    """Appends records to the spool, and has the sender take them from there."""

    def __init__(self, connection: Connection, spool_dir: Path | None, max_bytes: int, compression: str | None) -> None:
        _ = connection.ssl_context  # Bad TLS files should fail now, not in the background.
        self._spool = Spool(spool_folder(connection, spool_dir), max_bytes)
        self._sender = Sender(self._spool, connection, compression)
        self.open_turns: Path | None = self._spool.folder / OPEN_TURNS
        self.owners: Path | None = None if self._spool.is_in_memory else self._spool.folder / OWNERS

    def is_full(self) -> bool:
        return self._spool.is_full()

    def append(self, batch: list[Outgoing]) -> None:
        self._spool.append(batch)
        self._sender.wake({each.owner.session for each in batch})

    def note_loss(self, owner: Owner) -> None:
        """Note a loss for which not even a marker could be stored."""
        self._spool.losses.note(owner)
        self._sender.wake(set())

    def sent_before(self, owner: Owner, threads: list[str]) -> Future[SentBefore]:
        """Find out how much of these threads' rollouts the owner's session has."""
        marks = {thread: mark for thread in threads if (mark := self._spool.mark(owner, thread))}
        if not self._is_away(owner):
            return self._sender.confirm(owner, marks, self._spool.last_link_ms(owner))
        nothing = Future[SentBefore]()
        nothing.set_result(SentBefore())
        return nothing

    def delivery(self, owner: Owner) -> Callable[[], bool]:
        """Return a test of whether Kafka has the owner's records, or is not worth waiting for any longer."""
        deadline = time.monotonic() + DELIVERY_SECONDS

        def is_over() -> bool:
            if time.monotonic() >= deadline:
                self._spool.note_timeout()
                return True
            return not self._spool.has_unsent(owner) or self._is_away(owner)

        return is_over

    def _is_away(self, owner: Owner) -> bool:
        return self._sender.is_failing or self._spool.is_overdue(owner.session)

    def flush(self, seconds: float, *, through_outage: bool = True) -> bool:
        spool, deadline = self._spool, time.monotonic() + seconds
        while ((unsent := spool.unsent_owners()) or spool.losses.has_news) and time.monotonic() < deadline:
            if not (through_outage or spool.is_in_memory) and unsent and all(map(self._is_away, unsent)):
                break
            time.sleep(POLL_SECONDS)
        return not (unsent or spool.losses.has_news)

    def close(self) -> None:
        self._sender.stop()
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
