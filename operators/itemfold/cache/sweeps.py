"""Deleting the blobs of sessions that have closed.

A closed session can come back and store the same blobs again, and a new cache reads old closes. So a close takes only
what was written before it. An erasure takes all, and is announced again when a record shows that more were written.
"""

import asyncio
import math
import sqlite3
import time

from itemfold.blobs.store import Blobs
from itemfold.observe.logs import log
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.events import SessionClosed

SKEW_SECONDS = 3
"""Between the store's clock and a publisher's. A sweep also waits this long, to see if the session comes back."""
RETRY_SECONDS = 30


class Sweeps:
    def __init__(self, database: sqlite3.Connection, blobs: Blobs, metrics: CacheMetrics) -> None:
        self._database, self._blobs, self._metrics = database, blobs, metrics

    def schedule(self, close: SessionClosed) -> None:
        """Within the transaction that stores the close."""
        is_erased = close.reason == "erased"
        row = close.session, close.time_ms or time.time() * 1000, time.time() + SKEW_SECONDS, is_erased
        self._database.execute("INSERT OR REPLACE INTO sweeps VALUES (?, ?, ?, ?)", row)

    async def sweep(self) -> None:
        """Call this only when the cache has caught up."""
        execute = self._database.execute
        for session, closed_ms, due, is_erased in execute(
            "SELECT * FROM sweeps WHERE due < ? LIMIT 100", (time.time(),)
        ).fetchall():
            is_back = execute("SELECT 1 FROM epochs WHERE session = ?", (session,)).fetchone()
            before = closed_ms / 1000 + (-SKEW_SECONDS if is_back else math.inf if is_erased else SKEW_SECONDS)
            try:
                self._metrics.blobs_deleted.inc(await asyncio.to_thread(self._blobs.delete, session, before))
            except OSError as error:
                log.warning("cannot delete blobs", cause=str(error))
                self._metrics.blob_failures.inc()
                with self._database:
                    execute("UPDATE sweeps SET due = ? WHERE session = ?", (time.time() + RETRY_SECONDS, session))
                return
            with self._database:
                execute("DELETE FROM sweeps WHERE session = ? AND due = ?", (session, due))
