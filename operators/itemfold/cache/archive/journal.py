"""Tracks what the database has that the archive lacks."""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec
from msgspec import Struct

from itemfold.cache.archive.objects import Event, Gap, Manifest, Position
from itemfold.cache.database import PAGE_BYTES

Change = Literal["rows", "doubt", "pin"]
"""A change that no offset stands for, so only this cache's own commit settles it.

`doubt` changed resident rows alone. A `pin` says that this cache may have a better copy than the topics can give.
"""

_MARK = """INSERT INTO archive_marks VALUES ({}, {}, {}, {}, strftime('%s'))
ON CONFLICT (session, topic, partition) DO UPDATE SET offset = max(offset + (partition < 0), excluded.offset)"""
_WATCH = """CREATE TEMP TRIGGER IF NOT EXISTS archive_{name} AFTER {action} WHEN is_watched() AND {condition}
BEGIN {mark}; END"""
_TABLES = "archive_marks", "archive_events"
UNARCHIVED = "SELECT session FROM archive_marks UNION SELECT session FROM archive_events"


class State(Struct):
    base: Manifest = msgspec.field(default_factory=Manifest)
    """The manifest that the local catalog has."""
    gaps: list[Gap] = []
    """The gaps that are in no manifest yet."""
    is_rewinding: bool = False


class Journal:
    """Records each changed session: with a mark if it needs a new snapshot, or else with the events to append."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute, self._is_watching = database.execute, True
        row = self._execute("SELECT body FROM archive_state").fetchone()
        self.state = msgspec.json.decode(row[0], type=State) if row else State()
        database.create_function("is_watched", 0, lambda: self._is_watching)

    def save(self) -> None:
        self._execute("INSERT OR REPLACE INTO archive_state VALUES (1, ?)", (msgspec.json.encode(self.state),))

    def watch(self, tables: Iterable[str]) -> None:
        """Mark the sessions that change without an event."""
        watches = [(name, f"DELETE ON {name}", "1", "rows") for name in tables]
        watches.append(("doubt", "UPDATE OF in_doubt ON epochs", "new.in_doubt > old.in_doubt", "doubt"))
        for name, action, condition, change in watches:
            mark = _MARK.format("requested_id(old.session)", f"'{change}'", -1, 0)
            self._execute(_WATCH.format(name=name, action=action, condition=condition, mark=mark))

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        self._is_watching = False
        try:
            yield
        finally:
            self._is_watching = True

    def mark(self, session: str, topic: Change | str, partition: int = -1, offset: int = 0) -> None:
        self._execute(_MARK.format(*"????"), (session, topic, partition, offset))

    def append(self, session: str, event: Event, offset: int) -> None:
        values = session, event.topic, event.partition, offset, time.time(), PAGE_BYTES, event.body
        self._execute("INSERT INTO archive_events VALUES (NULL, ?, ?, ?, ?, ?, zeroblob(?), ?)", values)

    def events(self, session: str) -> Iterator[Event]:
        query = "SELECT topic, partition, body FROM archive_events WHERE session = ? ORDER BY id"
        return map(Event._make, self._execute(query, (session,)))

    def marks(self, session: str) -> set[str]:
        return {topic for (topic,) in self._execute("SELECT topic FROM archive_marks WHERE session = ?", (session,))}

    def unarchived(self) -> set[str]:
        return {session for (session,) in self._execute(UNARCHIVED)}

    def pinned(self) -> set[str]:
        return {session for (session,) in self._execute("SELECT session FROM archive_marks WHERE topic = 'pin'")}

    def has_events(self, session: str) -> bool:
        query = """SELECT 1 FROM archive_marks WHERE session = ?1 AND partition >= 0
        UNION ALL SELECT 1 FROM archive_events WHERE session = ?1"""
        return self._execute(query, (session,)).fetchone() is not None

    def is_unarchived(self, session: str) -> bool:
        return bool(self.marks(session)) or self.has_events(session)

    def forget(self, session: str) -> None:
        self._execute("DELETE FROM archive_marks WHERE session = ?", (session,))
        self._execute("DELETE FROM archive_events WHERE session = ?", (session,))

    def call_for_snapshot(self, session: str) -> None:
        """Mark a loaded session, and keep only the offsets of its events."""
        query = "SELECT topic, partition, max(offset) FROM archive_events WHERE session = ? GROUP BY 1, 2"
        for position in self._execute(query, (session,)).fetchall():
            self.mark(session, *position)
        self._execute("DELETE FROM archive_events WHERE session = ?", (session,))
        self.mark(session, "rows")

    def settle(self, head: Manifest, session: str | None = None) -> None:
        """Forget the events that a manifest has, of one session or of all."""
        in_gap = {(gap.start.topic, gap.start.partition) for gap in self.state.gaps}
        ends = {
            f"{at.topic} {at.partition}": at.offset for at in head.offsets if (at.topic, at.partition) not in in_gap
        }
        which = "1" if session is None else "session = :session"
        values = {"session": session, "ends": msgspec.json.encode(ends).decode(), "time": head.time}
        is_archived = """offset < json_extract(:ends, '$."' || topic || ' ' || partition || '"')"""
        for table in _TABLES:
            self._execute(f"DELETE FROM {table} WHERE {which} AND {is_archived}", values)
        self._execute(f"UPDATE archive_marks SET since = max(since, :time) WHERE {which} AND partition >= 0", values)

    def settle_own(self, marks: Iterable[tuple[str, str, int]]) -> None:
        """Forget marks that this cache has committed, unless they have been made again since."""
        for mark in marks:
            self._execute("DELETE FROM archive_marks WHERE session = ? AND topic = ? AND offset = ?", mark)

    def has_changes(self) -> bool:
        query = "SELECT 1 FROM archive_marks UNION ALL SELECT 1 FROM archive_events"
        return bool(self._execute(query).fetchone() or self.state.gaps or self.offsets() != self.state.base.offsets)

    def has_backlog(self) -> bool:
        return self._execute("SELECT 1 FROM archive_marks WHERE topic IN ('pin', 'doubt')").fetchone() is not None

    def note_gap(self, start: Position) -> None:
        """Note that records were missed. The offsets that follow may be lower, so earlier ones no longer count."""
        key, on_it = (start.topic, start.partition), "topic = ? AND partition = ?"
        query = " UNION ".join(f"SELECT session FROM {table} WHERE {on_it}" for table in _TABLES)
        for (session,) in self._execute(query, key * 2).fetchall():
            self.mark(session, "rows")
        self._execute(f"DELETE FROM archive_marks WHERE {on_it}", key)
        self._execute(f"UPDATE archive_events SET offset = -1 WHERE {on_it}", key)
        self.state.gaps.append(Gap(start, time.time()))
        self.save()

    def offsets(self) -> list[Position]:
        return [Position(*row) for row in self._execute("SELECT * FROM offsets ORDER BY topic, partition")]

    def lag_seconds(self) -> float:
        query = """SELECT min(since) FROM (SELECT min(since) since FROM archive_marks
        UNION ALL SELECT since FROM archive_events WHERE id = (SELECT min(id) FROM archive_events))"""
        (since,) = self._execute(query).fetchone()
        return 0 if since is None else max(0.0, time.time() - float(since))
