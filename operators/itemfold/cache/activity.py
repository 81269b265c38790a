"""Stores each session's `activity`, less the fragments that later events replace, for transcripts and feeds."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from itemfold.cache.database import PAGE_BYTES
from itemfold.wire.codex import methods
from itemfold.wire.events import Activity, SessionEvent
from itemfold.wire.jsontext import decoder, encode

ORPHAN_SECONDS = 60
_decode = decoder(Activity)


class Stream(NamedTuple):
    id: int
    next_seq: int
    whole_from: int


def text_at(params: Any, *path: str) -> str | None:
    for key in path:
        params = params.get(key) if type(params) is dict else None
    return params if type(params) is str else None


class ActivityLog:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def stream(self, session: str, epoch: str) -> Stream | None:
        query = "SELECT id, next_seq, whole_from FROM streams WHERE session = ? AND epoch = ?"
        row = self._execute(query, (session, epoch)).fetchone()
        return Stream(*row) if row else None

    def add(self, event: SessionEvent) -> None:
        key = event.session, event.epoch
        if (stream := self.stream(*key)) is None:
            stream = Stream(self._execute("INSERT INTO streams VALUES (NULL, ?, ?, 0, 0, 0)", key).lastrowid or 0, 0, 0)
        if event.seq < stream.next_seq:
            return
        whole_from = stream.whole_from if event.seq == stream.next_seq else event.seq
        query = "UPDATE streams SET next_seq = ?, whole_from = ?, stored_at = ? WHERE id = ?"
        self._execute(query, (event.seq + 1, whole_from, time.time(), stream.id))
        if isinstance(event, Activity):
            self._keep(stream.id, event)

    def _keep(self, stream: int, event: Activity) -> None:
        method, params = event.method, event.params
        turn_id, part_of, replaced = text_at(params, "turnId") or text_at(params, "turn", "id"), None, None
        if methods.is_fragment(method):
            part_of = text_at(params, "itemId")
        else:
            if method in methods.SAID_AGAIN_WHOLE:
                part_of = replaced = f"{method} {turn_id}"
            elif method == methods.ITEM_COMPLETED:
                replaced = text_at(params, "item", "id")
            self._execute("DELETE FROM activity WHERE stream = ? AND part_of = ?", (stream, replaced))
            query = "UPDATE epochs SET last_ms = max(last_ms, ?) WHERE session = ? AND name = ?"
            self._execute(query, (event.time_ms or 0, event.session, event.epoch))
        values = stream, event.seq, turn_id, part_of, PAGE_BYTES, encode(event)
        self._execute("INSERT INTO activity VALUES (?, ?, ?, ?, zeroblob(?), ?)", values)

    def forget(self, session: str, epoch: str | None) -> None:
        """Delete the activity of one epoch, or of all the session's epochs."""
        self._execute("DELETE FROM streams WHERE session = ? AND epoch = coalesce(?, epoch)", (session, epoch))

    def forget_orphans(self) -> bool:
        """Delete activity whose epoch is gone, as after an erasure by labels. Call this only when caught up."""
        query = """DELETE FROM streams WHERE stored_at < ?
        AND NOT EXISTS (SELECT 1 FROM epochs WHERE session = streams.session AND name = streams.epoch)"""
        return self._execute(query, (time.time() - ORPHAN_SECONDS,)).rowcount > 0

    def turns(self, stream: Stream) -> dict[str, tuple[int, int]]:
        """Return the turns in order, each with the seq of its last event and the number of its events."""
        query = """SELECT turn_id, max(seq), count(*) FROM activity WHERE stream = ? AND turn_id NOT NULL
        GROUP BY turn_id ORDER BY min(seq)"""
        return {row[0]: row[1:] for row in self._execute(query, (stream.id,))}

    def of_turn(self, stream: Stream, turn_id: str) -> Iterator[Activity]:
        query = "SELECT body FROM activity WHERE stream = ? AND turn_id = ? ORDER BY seq"
        return (_decode(body) for (body,) in self._execute(query, (stream.id, turn_id)))

    def after(self, stream: Stream, seq: int, enough_bytes: int) -> list[tuple[int, bytes]]:
        found, query = [], "SELECT seq, body FROM activity WHERE stream = ? AND seq > ? ORDER BY seq"
        with closing(self._execute(query, (stream.id, seq))) as rows:
            for row in rows:
                found.append(row)
                if (enough_bytes := enough_bytes - len(row[1])) <= 0:
                    break
        return found
