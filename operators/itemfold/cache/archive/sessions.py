"""Moves a session between loaded and cold in the database."""

import sqlite3
from collections.abc import Iterable
from itertools import chain

from itemfold.cache.archive.catalog import Catalog
from itemfold.cache.archive.journal import Journal
from itemfold.cache.archive.objects import Entry, Event, unpack
from itemfold.cache.archive.rows import Batch, SessionRows
from itemfold.cache.scope import sessions_asking_for
from itemfold.cache.store import Store
from itemfold.wire.decoding import Unreadable, decode_event
from itemfold.wire.erasures import erasure_of
from itemfold.wire.session_ids import requested_id


def replay(database: sqlite3.Connection, store: Store, session: str, events: Iterable[Event]) -> bool:
    """Apply a session's events, and return whether one of them was an erasure."""
    has_erased = False
    for topic, partition, body in events:
        try:
            event = decode_event(topic, body)
        except Unreadable:  # An empty one stands for records that were lost there.
            for name in sessions_asking_for(database, session) if topic == "items" else ():
                if database.execute(
                    "SELECT 1 FROM epochs WHERE session = ? AND partition = ?", (name, partition)
                ).fetchone():
                    store.mark_session_lossy(name)
            continue
        store.apply(topic, event, partition)
        has_erased |= bool(erasure_of(event))
    return has_erased


def events_in(contents: list[bytes]) -> Iterable[Event]:
    return chain.from_iterable(unpack(content, Event) for content in contents[1:])


def rows_in(contents: list[bytes]) -> Iterable[Batch]:
    return unpack(contents[0], Batch) if contents[0] else ()


class LocalSessions:
    """The caller owns the transaction."""

    def __init__(self, database: sqlite3.Connection, store: Store) -> None:
        self.database, self.store = database, store
        self.rows, self.catalog, self.journal = SessionRows(database), Catalog(database), Journal(database)
        self.journal.watch(self.rows.roots)
        self.log_has_deleted_text = False
        self.erased: set[str] = set()
        """The sessions whose erasure has not reached the archive."""

    def load(self, session: str, contents: list[bytes]) -> None:
        """Restore a session from its objects, and apply the events that have waited for it."""
        in_doubt = [key for *key, is_so in self.rows.values("epochs", "session, name, in_doubt", session) if is_so]
        streams = self.rows.values("streams", "session, epoch", session)
        with self.journal.unwatched():
            self.rows.delete(session)
            self.rows.restore(rows_in(contents))
            # These two can happen to a cold session's resident rows.
            self.database.executemany("UPDATE epochs SET in_doubt = 1 WHERE session = ? AND name = ?", in_doubt)
            dropped = set(self.rows.values("streams", "session, epoch", session)).difference(streams)
            self.database.executemany("DELETE FROM streams WHERE session = ? AND epoch = ?", dropped)
        self.catalog.set_cold(session, False)
        if replay(self.database, self.store, session, chain(events_in(contents), self.journal.events(session))):
            self.note_removal(session)

    def note_loss(self, partition: int, offset: int = -1, session: str | None = None) -> None:
        """Put a loss of `items` after the events that wait for cold sessions, which would otherwise clear the doubt."""
        for each in self.catalog.awaited():
            if session is None or each == requested_id(session):
                self.journal.append(each, Event("items", partition, b""), offset)

    def note_removal(self, session: str) -> None:
        """Drop the copies of a loaded session's text that are kept for the archive, and call for a new snapshot."""
        self.journal.call_for_snapshot(session)
        self.catalog.forget_summaries(session)
        self.erased.add(session)
        self.log_has_deleted_text = True

    def evict(self, session: str) -> None:
        self.rows.delete(session, keep_resident=True)
        self.catalog.set_cold(session, True)

    def replace(self, session: str, entry: Entry | None, segment: str) -> None:
        """Give up the database's copy of a session for the archive's, which may be none."""
        if self.rows.has(session):
            with self.journal.unwatched():
                self.rows.delete(session)
            self.log_has_deleted_text = True
        if entry:
            self.rows.restore(entry.resident)
        self.record(session, entry, segment, is_cold=True)
        if not (entry and entry.objects):
            replay(self.database, self.store, session, self.journal.events(session))

    def record(self, session: str, entry: Entry | None, segment: str, *, is_cold: bool) -> None:
        self.catalog.remove(session)
        if entry:
            self.catalog.add([entry], segment, is_cold=is_cold)


def wholeness(rows: SessionRows, session: str) -> tuple[bool, int, int]:
    """Rank a loaded copy of a session: one with no gap is better, then one with more epochs, then more events."""
    counts = [count for (count,) in rows.values("epochs", "next_items_seq", session) if count]
    return ("sequence_gap",) not in rows.values("flaws", "reason", session), len(counts), sum(counts)
