"""Applying events to the database.

The topics are read independently, so what is stored never depends on how they interleave.
"""

import sqlite3
from collections.abc import Iterable

from itemfold.cache.activity import ActivityLog, erasure_scope
from itemfold.cache.blob_gc import BlobCollector
from itemfold.cache.blob_references import BlobReferences
from itemfold.cache.database import empty_log
from itemfold.cache.scope import labels_of
from itemfold.cache.session_summary import SessionSummaries
from itemfold.cache.timelines import Timelines
from itemfold.wire.decoding import CachedTopic
from itemfold.wire.events import (
    CLOSED_METHOD,
    MAIN,
    Activity,
    ErasureScope,
    IdentityAssigned,
    ItemsRetracted,
    ResponseMetered,
    SessionClosed,
    SessionEvent,
    TurnCompleted,
)


class Store:
    """Writes events. The caller owns the transaction."""

    def __init__(self, database: sqlite3.Connection, collector: BlobCollector | None = None) -> None:
        self._database, self._collector = database, collector
        self._execute = database.execute
        self._timelines, self._summaries, self._activity = (
            Timelines(database),
            SessionSummaries(database),
            ActivityLog(database),
        )
        self._references = BlobReferences(database)
        self._log_has_deleted_text = False

    def apply(self, topic: CachedTopic, event: SessionEvent, partition: int | None = None) -> None:
        if isinstance(event, ResponseMetered):
            return
        self._references.note(event)
        if topic == "activity":
            self._add_activity(event)
        elif isinstance(event, SessionClosed):
            self._close(topic, event)
        elif self._is_closing(topic, event):
            return
        elif topic == "identities":
            self._add_identity(self._epoch(event), event)
        else:
            self._add_to_history(self._epoch(event), event, partition)

    def mark_partition_lossy(self, partition: int) -> None:
        """Mark every session of a partition as possibly incomplete, because records of `items` were lost there."""
        self._execute("UPDATE epochs SET in_doubt = 1 WHERE partition = ?", (partition,))

    def mark_session_lossy(self, session: str) -> None:
        self._execute("UPDATE epochs SET in_doubt = 1 WHERE session = ?", (session,))

    def erase_deleted_text(self) -> None:
        """Clear any deleted text from the write-ahead log, at the cost of a checkpoint.

        Call this between transactions.
        """
        if self._log_has_deleted_text:
            self._log_has_deleted_text = not empty_log(self._database)

    def forget_orphans(self) -> None:
        self._log_has_deleted_text |= self._activity.forget_orphans()
        self._references.forget_closed()

    def _add_activity(self, event: SessionEvent) -> None:
        if isinstance(event, Activity) and event.method == CLOSED_METHOD:
            only = erasure_scope(event)
            for epoch in (None,) if only is None else (event.epoch, *self._epochs_in(only, event.session)):
                self._activity.forget(event.session, epoch)
            self._log_has_deleted_text = True
        else:
            self._activity.add(event)

    def _epoch(self, event: SessionEvent) -> int:
        key = (event.session, event.epoch)
        row = self._execute("SELECT id FROM epochs WHERE session = ? AND name = ?", key).fetchone()
        epoch = row[0] if row else self._execute("INSERT INTO epochs (session, name) VALUES (?, ?)", key).lastrowid
        assert epoch is not None
        return epoch

    def _add_identity(self, epoch: int, event: SessionEvent) -> None:
        self._execute(
            "UPDATE epochs SET identities_gap = identities_gap OR :seq > next_identities_seq,"
            " next_identities_seq = max(next_identities_seq, :seq + 1) WHERE id = :epoch",
            {"seq": event.seq, "epoch": epoch},
        )
        if not isinstance(event, IdentityAssigned):
            return
        self._execute(
            "INSERT OR REPLACE INTO identities VALUES (?, ?, ?, ?, ?, ?)",
            (event.public_id, epoch, event.kind, event.provider_id, event.provider_thread_id, event.provider_turn_id),
        )

    def _add_to_history(self, epoch: int, event: SessionEvent, partition: int | None) -> None:
        if not self._advance(epoch, event, partition):
            return
        if isinstance(event, TurnCompleted):
            self._execute("INSERT OR IGNORE INTO completed_turns VALUES (?, ?)", (epoch, event.turn_id))
        elif isinstance(event, ItemsRetracted):
            self._log_has_deleted_text = True
            if event.reason == "replaced" and event.timeline == MAIN:
                self._forget_other_epochs(event)
        self._summaries.apply(epoch, event)
        self._timelines.apply(epoch, event)

    def _advance(self, epoch: int, event: SessionEvent, partition: int | None) -> bool:
        """Count an event of `items`, and note any gap before it. False if it has been applied already."""
        seq = event.seq
        expected, in_doubt = self._execute(
            "SELECT next_items_seq, in_doubt FROM epochs WHERE id = ?", (epoch,)
        ).fetchone()
        if in_doubt and seq == 0:  # The same input is being folded again, into new topics.
            self._execute("DELETE FROM timelines WHERE epoch = ?", (epoch,))
            self._execute("DELETE FROM completed_turns WHERE epoch = ?", (epoch,))
            self._summaries.start_over(epoch)
            expected = 0
        if seq < expected:
            return False
        if expected == 0:
            self._timelines.start_main(epoch)
        if seq > expected:
            self._timelines.mark_gap(epoch)
        self._execute(
            "UPDATE epochs SET next_items_seq = ?, in_doubt = 0, partition = ?, last_ms = max(last_ms, ?) WHERE id = ?",
            (seq + 1, partition, event.time_ms or 0, epoch),
        )
        return True

    def _is_closing(self, topic: CachedTopic, event: SessionEvent) -> bool:
        query = "SELECT 1 FROM closing WHERE session = ? AND epoch = ? AND topic = ?"
        return self._execute(query, (event.session, event.epoch, topic)).fetchone() is not None

    def _close(self, topic: CachedTopic, event: SessionClosed) -> None:
        """Delete an epoch when the first topic closes it. The other topic's events are dropped until it closes too."""
        key = (event.session, event.epoch)
        awaited = self._execute("DELETE FROM closing WHERE session = ? AND epoch = ? AND topic = ?", (*key, topic))
        if not awaited.rowcount:
            other = "identities" if topic == "items" else "items"
            self._execute("INSERT OR IGNORE INTO closing VALUES (?, ?, ?)", (*key, other))
            self._execute("DELETE FROM epochs WHERE session = ? AND name = ?", key)
            self._activity.forget(*key)
        if topic == "items" and self._collector:
            self._collector.schedule(event)
        self._log_has_deleted_text = True
        if isinstance(event.only, ErasureScope):
            if topic == "items":
                self._erase_by_labels(event.session, event.only)
            self._erase_epochs(event.session, event.only.epochs)
            return
        if topic == "items":
            self._forget_other_epochs(event)
        elif event.reason == "erased":
            self._execute("DELETE FROM epochs WHERE session = ? AND next_identities_seq > 0", (event.session,))
        if event.reason == "erased":
            self._activity.forget(event.session, None)

    def _erase_by_labels(self, session: str, only: ErasureScope) -> None:
        """Erase the owner's epochs that the announcement does not name. `identities` cannot tell which those are."""
        unnamed = self._epochs_in(only, session).difference(only.epochs)
        for epoch in unnamed:
            self._execute("INSERT OR IGNORE INTO closing VALUES (?, ?, 'identities')", (session, epoch))
        self._erase_epochs(session, unnamed)

    def _erase_epochs(self, session: str, epochs: Iterable[str]) -> None:
        for epoch in epochs:
            self._execute("DELETE FROM epochs WHERE session = ? AND name = ?", (session, epoch))
            self._activity.forget(session, epoch)

    def _epochs_in(self, only: ErasureScope, session: str) -> set[str]:
        rows = self._execute("SELECT id, name FROM epochs WHERE session = ?", (session,)).fetchall()
        return {*only.epochs, *(name for row, name in rows if only.covers(name, labels_of(self._database, row)))}

    def _forget_other_epochs(self, event: SessionEvent) -> None:
        """Delete epochs whose end never came. One with no items yet is a later one, seen early on `identities`."""
        self._execute(
            "DELETE FROM epochs WHERE session = ? AND name != ? AND next_items_seq > 0", (event.session, event.epoch)
        )
