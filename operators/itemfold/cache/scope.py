"""Finds a session's epochs within what a reader may see. Every query that finds a session goes through a scope."""

import math
import sqlite3
from collections.abc import Mapping
from hashlib import sha256
from typing import Literal, NamedTuple

from itemfold.cache.tombstones import expiry_of, stored_tombstones
from itemfold.wire.jsontext import decode_object, encode
from itemfold.wire.session_ids import requested_id

MISSED, UNREADABLE = 1, 2
"""Values of `in_doubt`: records of the epoch's partition were missed, or one of its session could not be read."""
_HAS_BEGUN = """(epochs.ordinal > 0 OR (
    EXISTS (SELECT 1 FROM streams WHERE session = epochs.session AND epoch = epochs.name)
    AND NOT EXISTS (SELECT 1 FROM epochs own WHERE session = epochs.session AND (ordinal > 0 OR id > epochs.id))
))"""
"""An epoch has begun once it is on `items`. A session's first epoch begins with its activity, if that comes sooner."""
_IS_IN_DOUBT = f"""CASE WHEN in_doubt = {MISSED} AND closed NOT NULL THEN EXISTS (
    SELECT 1 FROM (SELECT CAST(body AS TEXT) state FROM archive_state)
    WHERE json_array_length(state, '$.gaps') OR json_array_length(state, '$.base.gaps')
) ELSE in_doubt > 0 END"""
"""A closed epoch gets no next event to end its doubt, so missed records count until the gaps are forgotten."""


class NotFound(Exception):
    """Raised for what does not exist or is out of scope. Nothing tells the two apart."""

    def __init__(self, what: Literal["session", "timeline", "identity", "thread"]) -> None:
        self.what = what


def label_digests(labels: Mapping[str, str]) -> list[bytes]:
    return [sha256(encode(pair)).digest()[:16] for pair in labels.items()]


class Scope(NamedTuple):
    session: str | None = None
    labels: Mapping[str, str] = {}
    expires: float = math.inf
    epoch: str | None = None
    """Narrows it to the conversation that has this epoch."""

    @property
    def bare_id(self) -> str | None:
        """The session id, if there are no labels to say whose conversation is meant."""
        return None if self.labels else self.session

    def condition(self, database: sqlite3.Connection, table: str = "epochs") -> tuple[str, list[object]]:
        """Return SQL that holds for the rows of `epochs` that are in scope, and its values.

        A session id opens one conversation: the latest that has had the id and has the labels. Without labels, it
        opens none once a second owner has asked for the id.
        """
        if self.bare_id and not has_one_owner(database, self.bare_id):
            return "0", []
        in_scope, own = _has_labels(table, self.labels)
        if self.epoch is not None:
            in_scope += f" AND {table}.conversation IN (SELECT conversation FROM epochs chosen WHERE name = ?)"
            own = [*own, self.epoch]
        if self.session is None:
            return in_scope, own
        has_labels, values = _has_labels("named", self.labels)
        latest = f"""SELECT conversation FROM epochs named WHERE session = ? AND {has_labels}
        ORDER BY ordinal DESC, id DESC LIMIT 1"""
        return f"{in_scope} AND {table}.conversation = ({latest})", [*own, self.session, *values]

    def latest(self, database: sqlite3.Connection, labels: Mapping[str, str] = {}) -> tuple[str, list[object]]:
        """Return SQL that holds for one row of `epochs` a conversation: its latest in scope with these labels too."""

        def is_wanted(table: str) -> tuple[str, list[object]]:
            (in_scope, own), (has_labels, given) = self.condition(database, table), _has_labels(table, labels)
            return f"{in_scope} AND {has_labels}", [*own, *given]

        terms, values = is_wanted("epochs")
        later = "SELECT 1 FROM epochs later WHERE conversation = epochs.conversation AND ordinal > epochs.ordinal"
        return f"{terms} AND {_HAS_BEGUN} AND NOT EXISTS ({later} AND {is_wanted('later')[0]})", values * 2


EVERYTHING = Scope()


def _has_labels(table: str, labels: Mapping[str, str]) -> tuple[str, list[object]]:
    term = f"EXISTS (SELECT 1 FROM label_digests WHERE epoch = {table}.id AND digest = ?)"
    return " AND ".join([term] * len(labels)) or "1", [*label_digests(labels)]


class Epoch(NamedTuple):
    """A row of `epochs`."""

    id: int
    name: str
    session: str
    closed: str | None
    ordinal: int
    partition: int | None
    in_doubt: bool
    identities_gap: bool
    follows: str | None
    last_sequences: bytes | None


_EPOCH_COLUMNS = ", ".join(_IS_IN_DOUBT if name == "in_doubt" else name for name in Epoch._fields)


def conversation(database: sqlite3.Connection, session: str, scope: Scope = EVERYTHING) -> list[Epoch]:
    """Return the epochs in scope, oldest first, of the latest conversation in scope that has had this id."""
    in_scope, values = scope.condition(database)
    query = f"SELECT id FROM epochs WHERE session = ? AND {in_scope} AND {_HAS_BEGUN} ORDER BY ordinal DESC LIMIT 1"
    row = database.execute(query, (session, *values)).fetchone()
    return conversation_of(database, row[0], scope) if row else []


def conversation_of(database: sqlite3.Connection, epoch: int, scope: Scope = EVERYTHING) -> list[Epoch]:
    """Return the epochs in scope, oldest first, of the conversation that has this row of `epochs`."""
    in_scope, values = scope.condition(database)
    query = f"""SELECT {_EPOCH_COLUMNS} FROM epochs
    WHERE conversation = (SELECT conversation FROM epochs WHERE id = ?) AND {in_scope} ORDER BY ordinal"""
    return list(map(Epoch._make, database.execute(query, (epoch, *values))))


def version_of(database: sqlite3.Connection, epochs: list[Epoch]) -> list[object]:
    """Return a value that changes whenever a history of these epochs may. It is the same on every replica."""
    query = "SELECT next_items_seq, next_identities_seq FROM epochs WHERE id = ?"
    stored = [(e.name, e.closed, e.in_doubt, *database.execute(query, (e.id,)).fetchone()) for e in epochs]
    return [*stored, goes_on_elsewhere(database, epochs)]


def goes_on_elsewhere(database: sqlite3.Connection, epochs: list[Epoch]) -> bool:
    """Return whether the conversation has a later epoch than these, which is out of their reader's scope."""
    return conversation_of(database, epochs[-1].id)[-1].id != epochs[-1].id


def require_conversation(database: sqlite3.Connection, session: str, scope: Scope) -> list[Epoch]:
    """Return what `conversation` does, or raise NotFound."""
    if not (epochs := conversation(database, session, scope)):
        raise NotFound("session")
    return epochs


def diverted_from(session: str) -> str | None:
    """Return the id that the session asked for, if another owner had it."""
    return None if (requested := requested_id(session)) == session else requested


def sessions_asking_for(database: sqlite3.Connection, requested: str) -> list[str]:
    """Return the stored session with this id, and those that were diverted from it."""
    query = "SELECT DISTINCT session FROM epochs WHERE session = ? OR session > ? AND session < ?"
    rows = database.execute(query, (requested, requested + "~", requested + "\x7f"))
    return [session for (session,) in rows if requested in (session, requested_id(session))]


def is_shared(database: sqlite3.Connection, session: str) -> bool:
    """Return whether conversations of several owners are stored under an id, or one was diverted from it."""
    query = "SELECT count(DISTINCT conversation) > 1 FROM epochs WHERE session = ? AND ordinal > 0"
    has_diverted = any(each != session for each in sessions_asking_for(database, session))
    return has_diverted or bool(database.execute(query, (session,)).fetchone()[0])


def has_one_owner(database: sqlite3.Connection, session: str) -> bool:
    """Return whether nobody but the owner of an id's stored conversation is known to have asked for the id.

    The operator refuses an owner who was erased, so whatever is stored under an erased id is another's.
    """
    if is_shared(database, session) or stored_tombstones(database, session, "erased"):
        return False
    if not (expired := stored_tombstones(database, session, "expired")):
        return True
    epochs = [epoch for epoch in conversation(database, session) if epoch.ordinal]  # Only those have their labels.
    return bool(epochs) and expired == {expiry_of(session, all_labels_of(database, epochs))}


def own_session(database: sqlite3.Connection, requested: str, labels: Mapping[str, str]) -> str:
    """Return the session in which the owner of these labels last went on with an id, which may be a diverted one."""
    asking = sessions_asking_for(database, requested) if labels else []
    own = {epochs[-1].session for each in asking if (epochs := conversation(database, each, Scope(labels=labels)))}
    return own.pop() if len(own) == 1 else requested


def own_scope(database: sqlite3.Connection, scope: Scope) -> Scope:
    """Return the scope with the session that its labels' owner means."""
    return scope._replace(session=own_session(database, scope.session, scope.labels)) if scope.session else scope


def labels_of(database: sqlite3.Connection, epoch: int) -> dict[str, str]:
    row = database.execute("SELECT body FROM labels WHERE epoch = ?", (epoch,)).fetchone()
    return decode_object(row[0]) if row else {}


def all_labels_of(database: sqlite3.Connection, epochs: list[Epoch]) -> dict[str, str]:
    return {key: value for epoch in epochs for key, value in labels_of(database, epoch.id).items()}
