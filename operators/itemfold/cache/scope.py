"""Limits the sessions that a reader may see. Every query that finds a session goes through a scope."""

import math
import sqlite3
from collections.abc import Mapping
from hashlib import sha256
from typing import Literal, NamedTuple

from itemfold.wire.jsontext import decode_object, encode
from itemfold.wire.session_ids import requested_id


class NotFound(Exception):
    """Raised for what does not exist or is out of scope. Nothing tells the two apart."""

    def __init__(self, what: Literal["session", "timeline", "identity"]) -> None:
        self.what = what


def label_digests(labels: Mapping[str, str]) -> list[bytes]:
    return [sha256(encode(pair)).digest()[:16] for pair in labels.items()]


class Scope(NamedTuple):
    session: str | None = None
    labels: Mapping[str, str] = {}
    expires: float = math.inf

    def condition(self) -> tuple[str, list[object]]:
        """Return SQL that holds for the rows of `epochs` that are in scope, and its values."""
        values: list[object] = [*label_digests(self.labels)]
        terms = ["EXISTS (SELECT 1 FROM label_digests WHERE epoch = epochs.id AND digest = ?)"] * len(values)
        if self.session is not None:
            terms, values = [*terms, "epochs.session = ?"], [*values, self.session]
        return " AND ".join(terms) or "1", values


EVERYTHING = Scope()

IS_CURRENT = """epochs.id = (
    SELECT id FROM epochs own WHERE session = epochs.session
    AND (next_items_seq > 0 OR EXISTS (SELECT 1 FROM streams WHERE session = own.session AND epoch = own.name))
    ORDER BY next_items_seq > 0 DESC, id DESC LIMIT 1
)"""
"""Holds for the one row of `epochs` that stands for its session. A first turn can show before it has any item."""


def current_epoch(database: sqlite3.Connection, session: str, scope: Scope) -> tuple[int, str]:
    """Return the row and the name of the epoch that stands for a session, or raise NotFound."""
    in_scope, values = scope.condition()
    query = f"SELECT id, name FROM epochs WHERE session = ? AND {IS_CURRENT} AND {in_scope}"
    if not (row := database.execute(query, (session, *values)).fetchone()):
        raise NotFound("session")
    return row[0], row[1]


def diverted_from(session: str) -> str | None:
    """Return the id that the session asked for, if another owner had it."""
    return None if (requested := requested_id(session)) == session else requested


def sessions_asking_for(database: sqlite3.Connection, requested: str) -> list[str]:
    """Return the open session with this id, and those that were diverted from it."""
    query = "SELECT DISTINCT session FROM epochs WHERE session = ? OR session > ? AND session < ?"
    rows = database.execute(query, (requested, requested + "~", requested + "\x7f"))
    return [session for (session,) in rows if requested in (session, requested_id(session))]


def own_session(database: sqlite3.Connection, requested: str, labels: Mapping[str, str]) -> str:
    """Return the session that the owner of these labels means by an id: that one, or else its only diverted one."""
    if not labels:
        return requested
    in_scope, values = Scope(labels=labels).condition()
    query = f"SELECT 1 FROM epochs WHERE session = ? AND {IS_CURRENT} AND {in_scope}"
    own = [s for s in sessions_asking_for(database, requested) if database.execute(query, (s, *values)).fetchone()]
    return own[0] if len(own) == 1 else requested


def own_scope(database: sqlite3.Connection, scope: Scope) -> Scope:
    """Return the scope with the session that its labels' owner means."""
    return scope._replace(session=own_session(database, scope.session, scope.labels)) if scope.session else scope


def labels_of(database: sqlite3.Connection, epoch: int) -> dict[str, str]:
    row = database.execute("SELECT body FROM labels WHERE epoch = ?", (epoch,)).fetchone()
    return decode_object(row[0]) if row else {}
