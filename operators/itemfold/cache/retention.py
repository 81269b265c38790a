"""Removes the conversations that have been silent for longer than `--keep-days`."""

import time
from contextlib import suppress

from itemfold.cache.archive.archive import Archive
from itemfold.cache.archive.objects import Damaged
from itemfold.cache.scope import conversation_of

AT_ONCE = 100
_IS_OLD = "NOT EXISTS (SELECT 1 FROM epochs own WHERE conversation = epochs.conversation AND +last_ms >= :before)"
_OLD = f"SELECT session, conversation FROM epochs WHERE last_ms BETWEEN 1 AND :before AND {_IS_OLD} LIMIT {AT_ONCE}"
_STILL_OLD = f"SELECT id FROM epochs WHERE conversation = :conversation AND {_IS_OLD}"


async def remove_old(archive: Archive, days: float) -> int:
    """Remove some old conversations, and return how many. Call this only when the cache has caught up."""
    database, removed, before = archive.local.database, 0, (time.time() - days * 86400) * 1000
    for session, conversation in database.execute(_OLD, {"before": before}).fetchall():
        with suppress(Damaged, FileNotFoundError):
            async with archive.using(session=session):  # Events that waited for it may show that it is not old.
                if rows := database.execute(_STILL_OLD, {"before": before, "conversation": conversation}).fetchall():
                    with database:
                        archive.local.remove(conversation_of(database, rows[0][0]), "expired")
                    removed += 1
    return removed
