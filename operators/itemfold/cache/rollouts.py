"""Stores rollouts' chunks, the texts that they may refer to and no timeline keeps, and taps' barriers."""

import sqlite3

from itemfold.cache.database import PAGE_BYTES
from itemfold.wire.events import BarrierReached, ItemEvent, ItemRevised, ItemsRetracted, RolloutRecorded, SessionEvent
from itemfold.wire.jsontext import encode

BARRIERS_KEPT = 100_000

_KEEP_PLACED = """
INSERT INTO rollout_texts SELECT NULL, epoch, blobs, padding, body
FROM timelines JOIN places ON places.timeline = timelines.id JOIN items ON items.id = item
WHERE epoch = ?1 AND name = ?2 AND position BETWEEN ?3 AND ?4 AND EXISTS (SELECT 1 FROM rollout_chunks WHERE epoch = ?1)
"""
_KEEP_COMPACTED = """
INSERT INTO rollout_texts SELECT NULL, epoch, blobs, padding, body
FROM timelines JOIN compactions ON compactions.timeline = timelines.id JOIN items ON items.id = result
WHERE epoch = ?1 AND timelines.name = ?2 AND position >= ?3 AND EXISTS (SELECT 1 FROM rollout_chunks WHERE epoch = ?1)
"""


class RolloutStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def apply(self, epoch: int, event: SessionEvent) -> None:
        """Store what a restore needs of an event. Call this before the event changes its timeline."""
        match event:
            case RolloutRecorded():
                chain = event.provider_thread_id, event.after, event.digest, event.provider_turn_id
                query = "INSERT OR REPLACE INTO rollout_chunks VALUES (NULL, ?, ?, ?, ?, ?, ?, zeroblob(?), ?)"
                self._execute(query, (epoch, *chain, bool(event.blobs), PAGE_BYTES, encode(event.lines)))
            case ItemEvent(position=None):
                query = "INSERT INTO rollout_texts VALUES (NULL, ?, ?, zeroblob(?), ?)"
                self._execute(query, (epoch, bool(event.blobs), PAGE_BYTES, encode(event.item)))
            case ItemRevised():
                self._execute(_KEEP_PLACED, (epoch, event.timeline, event.position, event.position))
            case ItemsRetracted() if not event.moved_to:  # A rollout keeps the lines of a turn that is rolled back.
                self._execute(_KEEP_PLACED, (epoch, event.timeline, event.position, 2**62))
                self._execute(_KEEP_COMPACTED, (epoch, event.timeline, event.position))

    def note_barrier(self, event: BarrierReached) -> None:
        row = self._execute("INSERT OR REPLACE INTO barriers VALUES (NULL, ?)", (event.epoch,)).lastrowid or 0
        self._execute("DELETE FROM barriers WHERE id <= ?", (row - BARRIERS_KEPT,))


def has_barrier(database: sqlite3.Connection, name: str) -> bool:
    return database.execute("SELECT 1 FROM barriers WHERE name = ?", (name,)).fetchone() is not None
