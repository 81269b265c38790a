"""Records which blobs each epoch refers to, so that owners who share a session id's folder keep their own."""

import sqlite3

from itemfold.blobs.store import digests_in
from itemfold.wire.events import SessionEvent, TimelineCompacted
from itemfold.wire.jsontext import encode

_IS_STORED = "EXISTS (SELECT 1 FROM epochs WHERE session = blob_references.session AND name = epoch)"


class BlobReferences:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def note(self, event: SessionEvent) -> None:
        parts = event.items or () if isinstance(event, TimelineCompacted) else (event,)
        if any(getattr(part, "blobs", False) for part in parts):
            for digest in digests_in(encode(event)):
                values = event.session, event.epoch, digest
                self._execute("INSERT OR IGNORE INTO blob_references VALUES (?, ?, ?)", values)

    def of_stored_epochs(self, session: str) -> set[str]:
        return self._digests(session, _IS_STORED)

    def of_removed_epochs(self, session: str) -> set[str]:
        return self._digests(session, f"NOT {_IS_STORED}")

    def forget_removed(self) -> None:
        """Forget removed epochs' references, unless a sweep still needs them. Call this only when caught up."""
        self._execute(
            f"DELETE FROM blob_references WHERE NOT {_IS_STORED} AND session NOT IN (SELECT session FROM sweeps)"
        )

    def _digests(self, session: str, condition: str) -> set[str]:
        rows = self._execute(f"SELECT digest FROM blob_references WHERE session = ? AND {condition}", (session,))
        return {digest for (digest,) in rows}
