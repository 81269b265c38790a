"""Applies events to the database.

The topics are read independently, so what is stored never depends on how they interleave.
"""

import sqlite3
from collections.abc import Iterable

from itemfold.cache.activity import ActivityLog
from itemfold.cache.blob_gc import BlobCollector
from itemfold.cache.blob_references import BlobReferences
from itemfold.cache.database import empty_log
from itemfold.cache.epochs import Epochs
from itemfold.cache.rollouts import RolloutStore
from itemfold.cache.scope import MISSED, UNREADABLE, labels_of, sessions_asking_for
from itemfold.cache.session_summary import SessionSummaries
from itemfold.cache.timelines import Timelines
from itemfold.wire.decoding import CachedTopic
from itemfold.wire.erasures import erasure_of
from itemfold.wire.events import (
    BarrierReached,
    ErasureScope,
    IdentityAssigned,
    ItemsRetracted,
    ResponseMetered,
    SessionClosed,
    SessionEvent,
    SessionLabelled,
    TimelineIncomplete,
    TurnCompleted,
)

_DOUBT = """UPDATE epochs SET in_doubt = max(in_doubt, ?) WHERE (closed IS NULL OR NOT EXISTS (
    SELECT 1 FROM epochs later WHERE conversation = epochs.conversation AND ordinal > epochs.ordinal
))"""
"""A closed conversation can go on too, in a new epoch of which every event may have been lost."""


class Store:
    """Writes events. The caller owns the transaction."""

    def __init__(self, database: sqlite3.Connection, collector: BlobCollector | None = None) -> None:
        self._database, self._collector = database, collector
        self._execute = database.execute
        self._epochs, self._timelines = Epochs(database), Timelines(database)
        self._summaries, self._activity = SessionSummaries(database), ActivityLog(database)
        self._references, self._rollouts = BlobReferences(database), RolloutStore(database)
        self.log_has_deleted_text = False

    def apply(self, topic: CachedTopic, event: SessionEvent, partition: int | None = None) -> None:
        if isinstance(event, ResponseMetered):
            return
        if isinstance(event, BarrierReached):
            self._rollouts.note_barrier(event)
            return
        self._references.note(event)
        if topic == "activity":
            self._add_activity(event)
        elif isinstance(event, SessionClosed) and event.reason == "erased":
            self._erase(topic, event)
        elif self._is_dropped(topic, event):
            return
        elif topic == "identities":
            self._add_identity(self._epochs.row_for(event.session, event.epoch), event)
        else:
            self._add_to_history(self._epochs.row_for(event.session, event.epoch), event, partition)

    def mark_partition_lossy(self, partition: int) -> None:
        """Mark every session of a partition as possibly incomplete, because records of `items` were missed there."""
        self._execute(f"{_DOUBT} AND partition = ?", (MISSED, partition))

    def mark_session_lossy(self, requested: str, missed_on: int | None = None) -> None:
        """Mark all that asked for an id, after an unreadable record or for records missed on one partition.

        A closed conversation can go on under any of their names.
        """
        for session in sessions_asking_for(self._database, requested):
            values = UNREADABLE if missed_on is None else MISSED, session, missed_on
            self._execute(f"{_DOUBT} AND session = ? AND partition IS coalesce(?, partition)", values)

    def erase_deleted_text(self) -> None:
        """Clear any deleted text from the write-ahead log, at the cost of a checkpoint.

        Call this between transactions.
        """
        if self.log_has_deleted_text:
            self.log_has_deleted_text = not empty_log(self._database)

    def forget_orphans(self) -> None:
        self.log_has_deleted_text |= self._activity.forget_orphans()
        self._references.forget_removed()

    def _add_activity(self, event: SessionEvent) -> None:
        if erasure := erasure_of(event):
            only = erasure.only
            for epoch in (None,) if only is None else (event.epoch, *self._epochs_in(only, event.session)):
                self._activity.forget(event.session, epoch)
            self.log_has_deleted_text = True
        else:
            self._activity.add(event)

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
        if event.kind == "thread":
            self._epochs.regroup(event.session)

    def _add_to_history(self, epoch: int, event: SessionEvent, partition: int | None) -> None:
        if not self._advance(epoch, event, partition):
            return
        if isinstance(event, TurnCompleted):
            self._execute("INSERT OR IGNORE INTO completed_turns VALUES (?, ?)", (epoch, event.turn_id))
        elif isinstance(event, ItemsRetracted):
            self.log_has_deleted_text = True
        elif isinstance(event, SessionClosed):
            self._epochs.close(epoch, event)
        elif isinstance(event, TimelineIncomplete) and event.reason == "records_missing":
            self._execute("UPDATE epochs SET follows = ? WHERE id = ?", (event.follows or None, epoch))
        labels = event.labels if isinstance(event, SessionLabelled | TurnCompleted) else {}
        has_gained_labels = labels and labels != labels_of(self._database, epoch)
        self._summaries.apply(epoch, event)
        self._rollouts.apply(epoch, event)
        self._timelines.apply(epoch, event)
        if has_gained_labels:
            self._epochs.note_labels(epoch, event.session, labels)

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
            self._epochs.begin(epoch, event.session)
        if seq > expected:
            self._timelines.mark_gap(epoch)
        time_ms = None if isinstance(event, SessionClosed) else event.time_ms  # An expiry is no activity.
        self._execute(
            "UPDATE epochs SET next_items_seq = ?, in_doubt = 0, partition = ?, last_ms = max(last_ms, ?) WHERE id = ?",
            (seq + 1, partition, time_ms or 0, epoch),
        )
        return True

    def _is_dropped(self, topic: CachedTopic, event: SessionEvent) -> bool:
        """Return whether the other topic has erased the event's epoch. That is remembered until the epoch's close."""
        verb = "DELETE" if isinstance(event, SessionClosed) else "SELECT 1"
        query = f"{verb} FROM closing WHERE session = ? AND epoch = ? AND topic = ?"
        cursor = self._execute(query, (event.session, event.epoch, topic))
        return cursor.rowcount > 0 or cursor.fetchone() is not None

    def _erase(self, topic: CachedTopic, event: SessionClosed) -> None:
        """Delete the epochs that an erasure covers, as far as this topic can tell which they are."""
        session, only = event.session, event.only
        if not self._is_dropped(topic, event):
            other = "identities" if topic == "items" else "items"
            self._execute("INSERT OR IGNORE INTO closing VALUES (?, ?, ?)", (session, event.epoch, other))
        if topic == "items":
            self.sweep_blobs(event)
        if not isinstance(only, ErasureScope):
            self._execute(f"DELETE FROM epochs WHERE session = ? AND next_{topic}_seq > 0", (session,))
            self._activity.forget(session, None)
            only = ErasureScope({}, [])
        unnamed = self._epochs_in(only, session).difference(only.epochs) if topic == "items" else set()
        for epoch in unnamed:  # `identities` has no labels, so its announcement will not cover these.
            self._execute("INSERT OR IGNORE INTO closing VALUES (?, ?, 'identities')", (session, epoch))
        self.remove(session, {event.epoch, *only.epochs, *unnamed})

    def remove(self, session: str, epochs: Iterable[str]) -> None:
        """Delete epochs of a session, with all that is stored of them."""
        for epoch in epochs:
            self._execute("DELETE FROM epochs WHERE session = ? AND name = ?", (session, epoch))
            self._activity.forget(session, epoch)
        self.log_has_deleted_text = True

    def sweep_blobs(self, close: SessionClosed) -> None:
        if self._collector:
            self._collector.schedule(close)

    def _epochs_in(self, only: ErasureScope, session: str) -> set[str]:
        rows = self._execute("SELECT id, name FROM epochs WHERE session = ?", (session,)).fetchall()
        return {*only.epochs, *(name for row, name in rows if only.covers(name, labels_of(self._database, row)))}
