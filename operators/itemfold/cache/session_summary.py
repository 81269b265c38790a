"""Stores what `items` says of a session beside its histories: its labels, totals, turns, branches and gaps."""

import sqlite3

from itemfold.cache.database import PAGE_BYTES
from itemfold.cache.scope import label_digests
from itemfold.wire.events import (
    ItemAdded,
    ItemEvent,
    ItemsRetracted,
    ResponseCompleted,
    SessionEvent,
    SessionLabelled,
    Source,
    TimelineCompacted,
    TimelineFilled,
    TimelineIncomplete,
    TimelineStarted,
    TurnCompleted,
)
from itemfold.wire.jsontext import encode

_MOST = 2**53
_TURNS_BETWEEN = """
SELECT DISTINCT turn_id FROM timelines JOIN places ON places.timeline = timelines.id JOIN items ON items.id = item
WHERE epoch = ? AND name = ? AND position BETWEEN ? AND ? AND turn_id IS NOT NULL
"""
_ITEM_BEFORE = """
SELECT coalesce(call_id, item_id), turn_id FROM timelines JOIN places ON places.timeline = timelines.id
JOIN items ON items.id = item WHERE epoch = ? AND name = ? AND position >= 0 AND position < ?
ORDER BY position DESC LIMIT 1
"""
# Only where a writer has lost a timeline can one turn be on two.
_HAS_LOST_WRITER = """EXISTS (SELECT 1 FROM branches WHERE epoch = ?1 AND instr(started, '"reason":"superseded"'))"""
_GO_ON_ELSEWHERE = f"""
UPDATE turns SET timeline = ?3, reverted = 0 WHERE epoch = ?1 AND turn_id = ?2 AND timeline != ?3 AND {_HAS_LOST_WRITER}
"""
_REVERT = (
    f"UPDATE turns SET reverted = 1 WHERE epoch = ?1 AND turn_id = ?2 AND (timeline = ?3 OR NOT {_HAS_LOST_WRITER})"
)


class LocatedGap(TimelineIncomplete, tag="timeline.incomplete", kw_only=True):
    """A gap with the file and line that caused it, as a command that reads files knows them. No topic has one."""

    source: Source


class SessionSummaries:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def apply(self, epoch: int, event: SessionEvent) -> None:
        """Update the session's summary. Call this before the event changes its timeline."""
        if isinstance(event, ItemEvent | ResponseCompleted | TurnCompleted) and event.turn_id:
            self._note_turn(epoch, event.turn_id, event.timeline, event.time_ms)
            if isinstance(event, ItemAdded | TurnCompleted):
                self._execute(_GO_ON_ELSEWHERE, (epoch, event.turn_id, event.timeline))
        match event:
            case ResponseCompleted() if event.usage:
                about = event.key or event.response_id, event.time_ms, event.model, event.service_tier
                response = epoch, event.turn_id, *about, encode(event.usage).decode()
                self._execute("INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", response)
            case TimelineIncomplete() | TimelineCompacted():
                self._mark(epoch, event)
            case TimelineFilled():
                query = "DELETE FROM marks WHERE epoch = ? AND timeline = ? AND reason = ?"
                self._execute(query, (epoch, event.timeline, event.reason))
            case TurnCompleted():
                self._end_turn(epoch, event)
            case ItemsRetracted(moved_to=str(target)):
                self._move(epoch, event, target)
            case ItemsRetracted() if event.reason != "replaced":
                self._revert(epoch, event)
            case TimelineStarted():
                last = (event.parent_position or 0) - 1
                after = self._turns_between(epoch, event.parent, last, last) if last >= 0 else []
                values = epoch, next(iter(after), None), PAGE_BYTES, encode(event)
                self._execute("INSERT INTO branches VALUES (NULL, ?, ?, zeroblob(?), ?)", values)
            case SessionLabelled():
                self._label(epoch, event.labels)

    def start_over(self, epoch: int) -> None:
        for table in ("turns", "branches", "responses", "marks"):
            self._execute(f"DELETE FROM {table} WHERE epoch = ?", (epoch,))

    def _mark(self, epoch: int, event: TimelineIncomplete | TimelineCompacted) -> None:
        """Note the place of a gap or a compaction: after the item before it, unless that is of another turn."""
        end = event.position if isinstance(event, TimelineCompacted) else _MOST
        after, turn_id = self._execute(_ITEM_BEFORE, (epoch, event.timeline, end)).fetchone() or (None, None)
        if event.turn_id not in (None, turn_id):
            after, turn_id = None, event.turn_id
        source = event.source if isinstance(event, LocatedGap) else Source()
        what = ("", event.compaction_id) if isinstance(event, TimelineCompacted) else (event.reason, "")
        values = epoch, event.timeline, turn_id or "", after or "", *what, source.file, source.line
        self._execute("INSERT OR IGNORE INTO marks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", values)

    def _note_turn(self, epoch: int, turn_id: str, timeline: str, time_ms: int | None) -> None:
        query = "INSERT OR IGNORE INTO turns (epoch, turn_id, timeline, started_ms) VALUES (?, ?, ?, ?)"
        self._execute(query, (epoch, turn_id, timeline, time_ms))

    def _end_turn(self, epoch: int, event: TurnCompleted) -> None:
        query = "UPDATE turns SET padding = zeroblob(?), ending = ? WHERE epoch = ? AND turn_id = ?"
        self._execute(query, (PAGE_BYTES, encode(event), epoch, event.turn_id))
        totals = (min(abs(total), _MOST) for total in (event.session_echoes, event.session_saved_bytes))
        self._execute("UPDATE epochs SET echoes = ?, saved_bytes = ? WHERE id = ?", (*totals, epoch))
        if event.labels:  # Their announcement may have left the topic before this cache began.
            self._label(epoch, event.labels)

    def _revert(self, epoch: int, event: ItemsRetracted) -> None:
        """Mark the turns that were taken back."""
        for turn_id in event.turn_ids:
            self._note_turn(epoch, turn_id, event.timeline, None)
            self._execute(_REVERT, (epoch, turn_id, event.timeline))

    def _move(self, epoch: int, event: ItemsRetracted, target: str) -> None:
        """Move turns to another timeline. A turn that has gone on elsewhere stays there."""
        query = "UPDATE turns SET timeline = ? WHERE epoch = ? AND turn_id = ? AND timeline = ?"
        for turn_id in [*event.turn_ids, *self._turns_between(epoch, event.timeline, event.position, _MOST)]:
            self._note_turn(epoch, turn_id, event.timeline, None)
            self._execute(query, (target, epoch, turn_id, event.timeline))

    def _turns_between(self, epoch: int, timeline: str | None, first: int, last: int) -> list[str]:
        return [turn_id for (turn_id,) in self._execute(_TURNS_BETWEEN, (epoch, timeline, first, last))]

    def _label(self, epoch: int, labels: dict[str, str]) -> None:
        query = "INSERT OR IGNORE INTO label_digests VALUES (?, ?)"
        if sum(self._execute(query, (epoch, digest)).rowcount for digest in label_digests(labels)):
            self._execute(
                "INSERT OR REPLACE INTO labels VALUES (?, zeroblob(?), ?)", (epoch, PAGE_BYTES, encode(labels))
            )
