"""Keeps turns in SQLite, with the offsets, until they are whole and the receiver has taken them."""

import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from msgspec import Struct
from msgspec.msgpack import decode, encode

from itemfold.analytics.batch import erased_key, response_key
from itemfold.analytics.masking import Mask
from itemfold.analytics.traces.turns import METHODS, Turn, turn_id_of
from itemfold.errors import ItemfoldError
from itemfold.wire.erasures import Erasure, erasure_of
from itemfold.wire.events import (
    ResponseCompleted,
    SessionClosed,
    SessionEvent,
    SessionLabelled,
    TimelineStarted,
    TurnCompleted,
)

SETTLE_SECONDS = 5
"""How long a turn that has ended on `items` waits for its end on `activity`."""
QUIET_SECONDS = 24 * 3600
"""After so long without an event, a turn is sent unfinished."""
KEPT_SECONDS = 30 * 24 * 3600
"""How long a sent turn is remembered, for its late spans and its sub-agents."""
_FORMAT = 1
_SCHEMA = f"""
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS offsets (source TEXT PRIMARY KEY, next INTEGER);
CREATE TABLE IF NOT EXISTS epochs (epoch TEXT PRIMARY KEY, session TEXT, touched REAL, body BLOB);
CREATE INDEX IF NOT EXISTS epochs_by_session ON epochs (session);
CREATE INDEX IF NOT EXISTS epochs_by_age ON epochs (touched);
CREATE TABLE IF NOT EXISTS turns (id TEXT PRIMARY KEY, epoch TEXT, timeline TEXT, started INTEGER, due REAL, body BLOB);
CREATE INDEX IF NOT EXISTS turns_by_place ON turns (epoch, timeline, started);
CREATE INDEX IF NOT EXISTS turns_by_due ON turns (due) WHERE due IS NOT NULL;
CREATE TABLE IF NOT EXISTS responses (key BLOB PRIMARY KEY, first_id BLOB) WITHOUT ROWID;
PRAGMA user_version = {_FORMAT};
"""
_RUNNING = "SELECT id FROM turns WHERE epoch = ? AND timeline = ? AND started <= ? ORDER BY started DESC, rowid DESC"
_OLD = "touched < ? AND NOT EXISTS (SELECT 1 FROM turns WHERE turns.epoch = epochs.epoch AND due IS NOT NULL)"


class Epoch(Struct):
    session: str | None
    """None once it is erased."""
    labels: dict[str, str] = {}
    agents: dict[str, tuple[str, str | None]] = {}
    """Each sub-agent's parent and name, by its timeline."""


class DueTurn(NamedTuple):
    turn: Turn
    epoch: Epoch
    ancestors: list[str]
    """For a sub-agent, the turn in which it worked, and so on up to the one that began the trace."""


@contextmanager
def open_outbox(folder: Path | None, mask: Mask) -> Iterator["Outbox"]:
    """Open the outbox in a state directory or, for files, one that leaves nothing behind."""
    if folder:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / "traces.db").touch(0o600)
    try:
        with (
            FileLock(folder / "traces.lock", timeout=0, fallback_to_soft=False) if folder else nullcontext(),
            closing(sqlite3.connect(folder / "traces.db" if folder else "", check_same_thread=False)) as database,
        ):
            if database.execute("PRAGMA user_version").fetchone()[0] > _FORMAT:
                raise ItemfoldError(f"a later release of itemfold has written {folder}. Upgrade itemfold")
            database.executescript(_SCHEMA)
            yield Outbox(database, mask, is_live=bool(folder))
    except Timeout:
        raise ItemfoldError(f"another export is using {folder}. Give each its own --state-dir") from None
    except sqlite3.Error as error:
        raise ItemfoldError(f"cannot keep the traces in {folder or 'a temporary file'}: {error}") from None


class Outbox:
    methods: Collection[str] = METHODS

    def __init__(self, database: sqlite3.Connection, mask: Mask, *, is_live: bool) -> None:
        self._database, self._execute, self._mask, self._is_live = database, database.execute, mask, is_live

    def offset(self, source: str) -> int | None:
        return next((n for (n,) in self._execute("SELECT next FROM offsets WHERE source = ?", (source,))), None)

    def commit(self, events: Iterable[SessionEvent], offsets: dict[str, int]) -> None:
        with self._database:
            run = list[SessionEvent]()
            for event in events:
                run.append(event)
                if (erasure := erasure_of(event)) or isinstance(event, SessionClosed):
                    self._add(run)
                    run.clear()
                    query = "UPDATE turns SET due = min(due, ?) WHERE epoch = ?"
                    self._execute(query, (time.time() + SETTLE_SECONDS, event.epoch))
                if erasure:
                    self._erase(erasure)
            self._add(run)
            self._database.executemany("REPLACE INTO offsets VALUES (?, ?)", offsets.items())
            old = (time.time() - KEPT_SECONDS,)
            self._execute(f"DELETE FROM turns WHERE epoch IN (SELECT epoch FROM epochs WHERE {_OLD})", old)
            self._execute(f"DELETE FROM epochs WHERE {_OLD}", old)

    def due(self, by: float) -> Iterator[DueTurn]:
        """Yield the turns that are due by this time. A turn that has ended on both topics is always due."""
        query = "SELECT id, epoch FROM turns WHERE due <= ? ORDER BY started"
        for turn_id, name in self._execute(query, (by,)).fetchall():
            turn, epoch, ancestors = self._turn(turn_id), self._epoch(name, None), list[str]()
            child = turn
            while agent := epoch.agents.get(child.timeline or ""):
                found = self._execute(_RUNNING, (name, agent[0], child.own.started)).fetchone()
                if not found or found[0] in (turn_id, *ancestors):
                    break
                ancestors.append(found[0])
                child = self._turn(found[0])
            self._drop_borrowed_calls(name, turn)
            yield DueTurn(turn, epoch, ancestors)

    def _drop_borrowed_calls(self, epoch: str, turn: Turn) -> None:
        """Leave an inline reviewer's calls to its own turn. `activity` shows them in the turn that asked for it."""
        for call_id, call in list(turn.spans.items()):
            if call.shown_on not in (None, turn.timeline):
                found = self._execute(_RUNNING, (epoch, call.shown_on, call.started)).fetchone()
                if found and call_id in {*(other := self._turn(found[0])).spans, *other.sent}:
                    del turn.spans[call_id]

    def count(self, by: float = float("inf")) -> int:
        """Count the turns that are due by this time, or all that have something to send."""
        return int(self._execute("SELECT count(*) FROM turns WHERE due <= ?", (by,)).fetchone()[0])

    def mark_sent(self, turns: Iterable[Turn]) -> None:
        with self._database:
            for turn in turns:
                turn.mark_sent()
                self._execute("UPDATE turns SET due = NULL, body = ? WHERE id = ?", (encode(turn), turn.id))

    def _add(self, events: list[SessionEvent]) -> None:
        epochs, turns, load_turn = dict[str, Epoch](), dict[str, str](), cache(self._turn)
        for event in events:
            turn_id = turn_id_of(event)
            if not (turn_id or isinstance(event, SessionLabelled | TimelineStarted)):
                continue
            epoch = epochs[event.epoch] = epochs.get(event.epoch) or self._epoch(event.epoch, event.session)
            if epoch.session is None:
                continue
            if isinstance(event, SessionLabelled | ResponseCompleted | TurnCompleted):
                epoch.labels |= event.labels
            elif isinstance(event, TimelineStarted) and event.reason == "sub_agent" and event.parent:
                epoch.agents[event.timeline] = event.parent, event.role or event.name
            if turn_id:
                turns[turn_id] = event.epoch
                (turn := load_turn(turn_id)).note(event, self._mask)
                if isinstance(event, ResponseCompleted) and self._is_repeat(event):
                    turn.repeats.add(event.response_id)
        for name, epoch in epochs.items():
            self._save(name, epoch)
        for turn_id, name in turns.items():
            turn = load_turn(turn_id)
            row = turn_id, name, turn.timeline, turn.own.started, self._due_at(turn), encode(turn)
            self._execute("REPLACE INTO turns VALUES (?, ?, ?, ?, ?, ?)", row)

    def _due_at(self, turn: Turn) -> float | None:
        now, was_sent = time.time(), turn.id in turn.sent
        if was_sent and not turn.spans:
            return None
        if all(span.status for span in turn.spans.values()) if was_sent else turn.own.status:
            return 0 if turn.has_activity_ended and not was_sent else now + SETTLE_SECONDS
        return (now if self._is_live else (turn.last_ms or 0) / 1000) + QUIET_SECONDS

    def _is_repeat(self, event: ResponseCompleted) -> bool:
        """Return whether a response has come before under another id, as when a closed session goes on."""
        key, own = bytes.fromhex(erased_key(response_key(event))), sha256(event.response_id.encode()).digest()[:8]
        self._execute("INSERT OR IGNORE INTO responses VALUES (?, ?)", (key, own))
        return bool(self._execute("SELECT first_id != ? FROM responses WHERE key = ?", (own, key)).fetchone()[0])

    def _erase(self, erasure: Erasure) -> None:
        """Delete what waits, and remember the epochs, as the other topic may have more of them."""
        for name, body in self._execute(
            "SELECT epoch, body FROM epochs WHERE session = ?", (erasure.session,)
        ).fetchall():
            if erasure.covers(name, decode(body, type=Epoch).labels):
                self._execute("DELETE FROM turns WHERE epoch = ?", (name,))
                self._save(name, Epoch(None))

    def _save(self, name: str, epoch: Epoch) -> None:
        self._execute("REPLACE INTO epochs VALUES (?, ?, ?, ?)", (name, epoch.session, time.time(), encode(epoch)))

    def _epoch(self, name: str, session: str | None) -> Epoch:
        row = self._execute("SELECT body FROM epochs WHERE epoch = ?", (name,)).fetchone()
        return decode(row[0], type=Epoch) if row else Epoch(session)

    def _turn(self, turn_id: str) -> Turn:
        row = self._execute("SELECT body FROM turns WHERE id = ?", (turn_id,)).fetchone()
        return decode(row[0], type=Turn) if row else Turn(turn_id)
