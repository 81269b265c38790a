"""Applies each event of `items` to its stored timeline."""

import sqlite3
from functools import partial

import msgspec

from itemfold.cache.database import PAGE_BYTES
from itemfold.cache.forks import Forks
from itemfold.wire.edits import BEFORE_ALL, Cut, Gap, Move, Put, edit_of
from itemfold.wire.events import (
    MAIN,
    ItemEvent,
    ItemsRetracted,
    SessionEvent,
    TimelineCompacted,
    TimelineFilled,
    TimelineIncomplete,
    TimelineStarted,
)

_ADD_ITEM = """INSERT INTO items (item_id, call_id, response_id, turn_id, typed, blobs, padding, body)
VALUES (?, ?, ?, ?, ?, ?, zeroblob(?), ?)"""
_ADD_COMPACTION = "INSERT INTO compactions VALUES (NULL, ?, ?, ?, ?)"


class Timelines:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute
        self._forks = Forks(database)

    def apply(self, epoch: int, event: SessionEvent) -> None:
        edit, find = edit_of(event), partial(self._find_or_recover, epoch)
        match event:
            case ItemEvent() if isinstance(edit, Put):
                self._put(find(edit.timeline), event)
            case ItemsRetracted() if isinstance(edit, Move):
                self._move(find(edit.timeline), find(edit.target), edit, event.undone_compactions)
            case ItemsRetracted() if isinstance(edit, Cut):
                self._cut(find(edit.timeline), edit.start, event.undone_compactions)
            case ItemsRetracted() if isinstance(edit, Gap):
                for name in edit.timelines:
                    self._mark(find(name), edit.reason)
            case TimelineIncomplete():
                self._mark(find(event.timeline), event.reason)
            case TimelineFilled():
                query = "DELETE FROM flaws WHERE timeline = ? AND reason = ? AND NOT inherited"
                self._execute(query, (find(event.timeline), event.reason))
            case TimelineCompacted():
                self._compact(find(event.timeline), event)
            case TimelineStarted() if self._find(epoch, event.timeline) is None:
                timeline = self._create(epoch, event.timeline)
                if edit:
                    self._inherit(timeline, self._find(epoch, event.parent), event.parent_position)
                    self._undo(timeline, event.undone_compactions)

    def start_main(self, epoch: int) -> None:
        self._create(epoch, MAIN)

    def mark_gap(self, epoch: int) -> None:
        """Mark every timeline of the epoch incomplete, since the missing events may have been of any of them."""
        self._execute(
            "INSERT OR IGNORE INTO flaws SELECT id, 'sequence_gap', 0 FROM timelines WHERE epoch = ?", (epoch,)
        )

    def _find(self, epoch: int, name: str | None) -> int | None:
        row = self._execute("SELECT id FROM timelines WHERE epoch = ? AND name = ?", (epoch, name)).fetchone()
        return row[0] if row else None

    def _create(self, epoch: int, name: str) -> int:
        timeline = self._execute("INSERT INTO timelines (epoch, name) VALUES (?, ?)", (epoch, name)).lastrowid
        assert timeline is not None
        return timeline

    def _find_or_recover(self, epoch: int, name: str) -> int:
        timeline = self._find(epoch, name)
        if timeline is None:  # Its start was in a gap.
            timeline = self._create(epoch, name)
            self._mark(timeline, "sequence_gap")
        return timeline

    def _mark(self, timeline: int, reason: str) -> None:
        self._execute("INSERT OR IGNORE INTO flaws VALUES (?, ?, 0)", (timeline, reason))

    def _put(self, timeline: int, event: ItemEvent) -> None:
        key = (timeline, event.position)
        self._forks.before_change(timeline, event.position or 0)
        self._execute("DELETE FROM places WHERE timeline = ? AND position = ?", key)
        item = self._store(event.item, event.item_id, bool(event.blobs), event)
        self._execute("INSERT INTO places VALUES (?, ?, ?)", (*key, item))

    def _store(self, body: object, name: str, has_blobs: bool, event: ItemEvent | None = None) -> int | None:
        """Add a row to `items`, for an item's event or for a compaction's result."""
        about = (event.call_id, event.response_id, event.turn_id, event.typed) if event else (None, None, None, False)
        return self._execute(_ADD_ITEM, (name, *about, has_blobs, PAGE_BYTES, msgspec.json.encode(body))).lastrowid

    def _compact(self, timeline: int, event: TimelineCompacted) -> None:
        self._undo(timeline, [event.compaction_id])
        has_blobs = any(part.blobs for part in event.items or ())
        result = None if event.items is None else self._store(event.items, event.compaction_id, has_blobs)
        self._execute(_ADD_COMPACTION, (timeline, event.compaction_id, event.position, result))

    def _undo(self, timeline: int, compactions: list[str]) -> None:
        for name in compactions:
            self._execute("DELETE FROM compactions WHERE timeline = ? AND name = ?", (timeline, name))

    def _cut(self, timeline: int, start: int, undone: list[str]) -> None:
        if start == BEFORE_ALL:
            self._forks.before_replacement(timeline)
            self._execute("DELETE FROM flaws WHERE timeline = ?", (timeline,))
            self._execute("UPDATE timelines SET replaced = 1 WHERE id = ?", (timeline,))
        self._forks.before_change(timeline, start)
        self._execute("DELETE FROM places WHERE timeline = ? AND position >= ?", (timeline, start))
        self._execute("DELETE FROM compactions WHERE timeline = ? AND position > ?", (timeline, start))
        self._undo(timeline, undone)

    def _move(self, source: int, target: int, move: Move, compactions: list[str]) -> None:
        """Move the source's items from a position on, and its compactions among them, to the end of the target."""
        start, shift = move.start, move.shift
        self._forks.before_change(source, start)
        self._forks.before_change(target, start + shift)
        self._execute("DELETE FROM places WHERE timeline = ? AND position >= ?", (target, start + shift))
        query = "UPDATE places SET timeline = ?, position = position + ? WHERE timeline = ? AND position >= ?"
        self._execute(query, (target, shift, source, start))
        query = "SELECT name, position, result FROM compactions WHERE timeline = ? ORDER BY id"
        for name, position, result in self._execute(query, (source,)).fetchall():
            if position > start or name in compactions:
                self._undo(target, [name])
                self._execute(_ADD_COMPACTION, (target, name, position + shift, result))
                self._undo(source, [name])

    def _inherit(self, fork: int, parent: int | None, cut: int | None) -> None:
        """Give a fork its parent's history up to the cut. Nothing that the parent does later can reach the fork."""
        self._execute(
            "INSERT INTO compactions SELECT NULL, :fork, name, position - :cut, result FROM compactions"
            " WHERE timeline = :parent AND position <= :cut ORDER BY id",
            {"fork": fork, "parent": parent, "cut": cut},
        )
        self._execute("INSERT INTO flaws SELECT ?, reason, 1 FROM flaws WHERE timeline = ?", (fork, parent))
        if parent is None or cut is None or not self._forks.add(fork, parent, cut):
            self._mark(fork, "unknown_fork_point")
