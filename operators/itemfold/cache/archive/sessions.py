"""Moves a session between loaded and cold in the database."""

import sqlite3
from collections.abc import Iterable
from itertools import chain
from typing import Literal

from itemfold.cache.archive.catalog import Catalog
from itemfold.cache.archive.journal import Journal
from itemfold.cache.archive.objects import Entry, Event, Position, unpack
from itemfold.cache.archive.rows import Batch, SessionRows
from itemfold.cache.scope import Epoch, all_labels_of
from itemfold.cache.store import Store
from itemfold.cache.tombstones import expiry_of, tombstone_of
from itemfold.wire.decoding import Unreadable, decode_event
from itemfold.wire.erasures import erasure_of
from itemfold.wire.events import SessionClosed
from itemfold.wire.session_ids import requested_id


def replay(store: Store, session: str, events: Iterable[Event]) -> bool:
    """Apply a session's events, and return whether one of them was an erasure."""
    has_erased = False
    for topic, partition, body in events:
        try:
            event = decode_event(topic, body)
        except Unreadable:  # It stands for a loss. An empty one is for missed records.
            if topic == "items":
                store.mark_session_lossy(session, None if body else partition)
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
        self.erased: set[str] = set()
        """The sessions whose erasure has not reached the archive."""

    def load(self, session: str, contents: list[bytes]) -> None:
        """Restore a session from its objects, and apply the events that have waited for it."""
        doubts = self.rows.values("epochs", "in_doubt, session, name", session)
        streams = self.rows.values("streams", "session, epoch", session)
        with self.journal.unwatched():
            self.rows.delete(session)
            self.rows.restore(rows_in(contents))
            # These two can happen to a cold session's resident rows.
            query = "UPDATE epochs SET in_doubt = ?1 WHERE session = ?2 AND name = ?3 AND in_doubt < ?1"
            self.database.executemany(query, doubts)
            dropped = set(self.rows.values("streams", "session, epoch", session)).difference(streams)
            self.database.executemany("DELETE FROM streams WHERE session = ? AND epoch = ?", dropped)
        self.catalog.set_cold(session, False)
        if replay(self.store, session, chain(events_in(contents), self.journal.events(session))):
            self.note_removal(session)

    def note_gap(self, start: Position) -> None:
        """Note that the records from this position on were missed, in the transaction that skips them."""
        self.journal.note_gap(start)
        if start.topic == "items":
            self.store.mark_partition_lossy(start.partition)
            for session in self.catalog.awaited():  # The events that wait would otherwise clear the doubt.
                self.journal.append(session, Event("items", start.partition, b""), -1)

    def note_unreadable(self, session: str, partition: int, offset: int) -> None:
        """Note that a session's record of `items` could not be read, in the transaction that skips it."""
        self.store.mark_session_lossy(session)
        self._add_tombstone(tombstone_of(session, "unreadable"))
        if session in self.catalog.awaited():
            self.journal.append(session, Event("items", partition, b"unreadable"), offset)

    def remove(self, epochs: list[Epoch], reason: Literal["erased", "expired"]) -> None:
        """Remove loaded epochs of one conversation, for a reason that no event has given."""
        requested = requested_id(epochs[-1].session)
        expiry = expiry_of(requested, all_labels_of(self.database, epochs))
        self._add_tombstone(expiry if reason == "expired" else tombstone_of(requested, reason))
        for epoch in epochs:
            self.store.remove(epoch.session, [epoch.name])
            self.store.sweep_blobs(SessionClosed(session=epoch.session, reason=reason))
        self.note_removal(requested)

    def _add_tombstone(self, name: str) -> None:
        if self.database.execute("INSERT OR IGNORE INTO tombstones VALUES (?)", (name,)).rowcount:
            self.journal.mark(name, "rows")

    def note_removal(self, session: str) -> None:
        """Drop the copies of a loaded session's text that are kept for the archive, and call for a new snapshot."""
        self.journal.call_for_snapshot(session)
        self.catalog.forget_summaries(session)
        self.erased.add(session)
        self.store.log_has_deleted_text = True

    def evict(self, session: str) -> None:
        self.rows.delete(session, keep_resident=True)
        self.catalog.set_cold(session, True)

    def replace(self, session: str, entry: Entry | None, segment: str) -> None:
        """Give up the database's copy of a session for the archive's, which may be none."""
        if self.rows.has(session):
            with self.journal.unwatched():
                self.rows.delete(session)
            self.store.log_has_deleted_text = True
        if entry:
            self.rows.restore(entry.resident)
        self.record(session, entry, segment, is_cold=True)
        if not (entry and entry.objects):
            replay(self.store, session, self.journal.events(session))

    def record(self, session: str, entry: Entry | None, segment: str, *, is_cold: bool) -> None:
        self.catalog.remove(session)
        if entry:
            self.catalog.add([entry], segment, is_cold=is_cold)


def wholeness(rows: SessionRows, session: str) -> tuple[bool, int, int]:
    """Rank a loaded copy of a session: one with no gap is better, then one with more epochs, then more events."""
    counts = [count for (count,) in rows.values("epochs", "next_items_seq", session) if count]
    return ("sequence_gap",) not in rows.values("flaws", "reason", session), len(counts), sum(counts)
