"""Keeps what the list says of a session for the time that it is cold.

A summary depends on which epochs its reader may see, so there is one for each set of them that labels can select.
"""

import sqlite3
from collections.abc import Callable
from itertools import product

import msgspec

from itemfold.cache.scope import Scope, conversation_of, labels_of, sessions_asking_for
from itemfold.wire.session_ids import requested_id

_STORED = """
SELECT body, event_bytes OR EXISTS (SELECT 1 FROM archive_events WHERE session = ?1)
FROM archived JOIN archive_summaries USING (id) WHERE session = ?1 AND is_cold
"""


def summarize(database: sqlite3.Connection, requested: str, summary_of: Callable[[int, Scope], object]) -> bytes:
    """Encode every summary that the list can have of the sessions that asked for an id."""
    summaries, query = {}, "SELECT max(id) FROM epochs WHERE session = ? GROUP BY conversation"
    for session in sessions_asking_for(database, requested):
        for (epoch,) in database.execute(query, (session,)).fetchall():
            labels = {
                each.id: frozenset(labels_of(database, each.id).items()) for each in conversation_of(database, epoch)
            }
            selections = set[frozenset[tuple[str, str]]]()
            for own in set(labels.values()):
                selections |= {own, *(own & other for other in selections)}
            for allowed, wanted in product(selections, repeat=2):
                rows = [row for row, own in labels.items() if allowed | wanted <= own]
                if rows and (key := _key(database, rows[-1], scope := Scope(labels=dict(allowed)))) not in summaries:
                    summaries[key] = summary_of(rows[-1], scope)
    return msgspec.json.encode(summaries)


def cold_summary(database: sqlite3.Connection, session: str, epoch: int, scope: Scope) -> tuple[bytes, bool] | None:
    """Return a cold session's summary, which is empty if it has none, and whether events have come since."""
    if not (row := database.execute(_STORED, (requested_id(session),)).fetchone()):
        return None
    summaries = msgspec.json.decode(row[0] or b"{}", type=dict[str, msgspec.Raw])
    return bytes(summaries.get(_key(database, epoch, scope), b"")), bool(row[1])


def _key(database: sqlite3.Connection, epoch: int, scope: Scope) -> str:
    return " ".join(
        f"{each.name}:{each.ordinal}{'*' * (each.id == epoch)}" for each in conversation_of(database, epoch, scope)
    )
