"""Removes the conversations that have been silent for longer than `--keep-days`."""

import sqlite3
import time
from contextlib import suppress

from itemfold.cache.archive.objects import Damaged
from itemfold.cache.archive.residency import Residency
from itemfold.cache.blob_gc import BlobCollector
from itemfold.cache.store import Store
from itemfold.wire.events import SessionClosed
from itemfold.wire.session_ids import requested_id

AT_ONCE = 100
_IS_OLD = "NOT EXISTS (SELECT 1 FROM epochs own WHERE conversation = epochs.conversation AND +last_ms >= :before)"
_OLD = f"SELECT session, conversation FROM epochs WHERE last_ms BETWEEN 1 AND :before AND {_IS_OLD} LIMIT {AT_ONCE}"
_EPOCHS = f"SELECT session, name FROM epochs WHERE conversation = :conversation AND {_IS_OLD}"


async def remove_old(
    database: sqlite3.Connection, store: Store, collector: BlobCollector | None, sessions: Residency, days: float
) -> int:
    """Remove some old conversations, and return how many. Call this only when the cache has caught up."""
    removed, before = 0, (time.time() - days * 86400) * 1000
    for session, conversation in database.execute(_OLD, {"before": before}).fetchall():
        with suppress(Damaged, FileNotFoundError):
            async with sessions.using(session=session):  # Events that waited for it may show that it is not old.
                epochs = database.execute(_EPOCHS, {"before": before, "conversation": conversation}).fetchall()
                with database:
                    for own_session, name in epochs:
                        store.remove(own_session, [name])
                        sessions.note_removal(requested_id(own_session))
                        if collector:
                            collector.schedule(SessionClosed(session=own_session, reason="expired"))
                removed += bool(epochs)
    return removed
