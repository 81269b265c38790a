"""Deletes the blobs of conversations that were erased, or removed for their age.

An erasure takes all of a session's blobs, and is announced again when a record shows that more were written. A removal
takes only what was written before it, as the session can come back and store the same blobs again.

Neither takes a blob that a stored epoch in the same folder uses, such as that of another owner of the id.
"""

import asyncio
import math
import sqlite3
import time
from collections.abc import Iterator
from typing import NamedTuple

from itemfold.blobs.store import Blobs
from itemfold.cache.blob_references import BlobReferences
from itemfold.cache.scope import sessions_asking_for
from itemfold.observe.logs import log
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.events import SessionClosed
from itemfold.wire.jsontext import decode_object
from itemfold.wire.session_ids import requested_id

SKEW_SECONDS = 3
"""How far the store's clock may be from a publisher's. A sweep waits this long, in case the session comes back."""
RETRY_SECONDS = 30

_SCHEDULE = """
INSERT INTO sweeps VALUES (?, ?, ?, ?) ON CONFLICT (session)
DO UPDATE SET closed_ms = excluded.closed_ms, due = excluded.due, erased = erased OR excluded.erased
"""
_TURNS = """SELECT started_ms, ending, iif(closed IS NULL, NULL, last_ms) FROM turns JOIN epochs ON epochs.id = epoch
WHERE session = ? AND started_ms"""


class _Job(NamedTuple):
    session: str
    closed_ms: int
    due: float
    is_erased: bool


class BlobCollector:
    def __init__(
        self, database: sqlite3.Connection, blobs: Blobs, metrics: CacheMetrics, *, reads_activity: bool = False
    ) -> None:
        self._database, self._blobs, self._metrics = database, blobs, metrics
        self._references, self.reads_activity = BlobReferences(database), reads_activity

    def schedule(self, close: SessionClosed) -> None:
        """Plan a sweep, within the transaction that stores the close."""
        is_erased = close.reason == "erased"
        row = close.session, close.time_ms or time.time() * 1000, time.time() + SKEW_SECONDS, is_erased
        self._database.execute(_SCHEDULE, row)

    async def collect(self) -> None:
        """Do the sweeps that are due. Call this only when the cache has caught up."""
        due = self._database.execute("SELECT * FROM sweeps WHERE due < ? LIMIT 100", (time.time(),)).fetchall()
        for job in map(_Job._make, due):
            try:
                written = await asyncio.to_thread(self._blobs.written, job.session)
                unused, is_final = self._unused(job, written)
                self._metrics.blobs_deleted.inc(await asyncio.to_thread(self._blobs.delete, job.session, unused))
            except OSError as error:
                log.warning("cannot delete blobs", cause=str(error))
                self._metrics.blob_failures.inc()
                self._finish(job, is_final=False)
                return
            self._finish(job, is_final=is_final)

    def _finish(self, job: _Job, *, is_final: bool) -> None:
        action = "DELETE FROM sweeps" if is_final else f"UPDATE sweeps SET due = {time.time() + RETRY_SECONDS}"
        with self._database:
            self._database.execute(f"{action} WHERE session = ? AND due = ?", (job.session, job.due))

    def _unused(self, job: _Job, written: dict[str, float]) -> tuple[list[str], bool]:
        """Return the blobs to delete, and whether every other is settled."""
        others = sessions_asking_for(self._database, requested_id(job.session))
        if job.is_erased:
            before = job.due if others else math.inf
        else:
            before = job.closed_ms / 1000 + (-SKEW_SECONDS if job.session in others else SKEW_SECONDS)
        used = {digest for session in others for digest in self._references.of_stored_epochs(session)}
        own = self._references.of_removed_epochs(job.session)
        candidates = {name: at for name, at in written.items() if at < before and name not in used}
        spans = [span for session in others for span in self._unaccounted_spans(session)] if candidates else []
        unused, is_final = [], True
        for name, at in candidates.items():
            ends = [] if name in own else [end for start, end in spans if start <= at <= end]
            if not ends:
                unused.append(name)
            is_final &= not (job.is_erased and math.inf in ends)
        return unused, is_final

    def _unaccounted_spans(self, session: str) -> Iterator[tuple[float, float]]:
        """Yield the times at which another session may have stored blobs whose references this cache lacks.

        Those of a running turn may be on their way, and some are only on `activity`.
        """
        for started_ms, ending, closed_ms in self._database.execute(_TURNS, (session,)):
            if ending is None and closed_ms is None:
                yield started_ms / 1000 - SKEW_SECONDS, math.inf
            elif not self.reads_activity:
                ended_ms = (decode_object(ending)["time_ms"] if ending else closed_ms) or started_ms
                yield started_ms / 1000 - SKEW_SECONDS, ended_ms / 1000 + SKEW_SECONDS
