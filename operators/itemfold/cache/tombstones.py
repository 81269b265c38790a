"""Names the rows of `tombstones`, which say what became of a session id whose conversation is not stored.

They hold only digests. The archive takes each for a session with one row, so they reach every replica and new cache.
"""

import sqlite3
from collections.abc import Mapping
from hashlib import sha256
from typing import Literal

from itemfold.wire.session_ids import owner_digest

Fate = Literal["erased", "expired", "unreadable"]


def tombstone_of(session: str, fate: Fate) -> str:
    return f"{fate} {sha256(session.encode()).hexdigest()[:32]}"


def expiry_of(session: str, labels: Mapping[str, str]) -> str:
    """Name the tombstone which says that `--keep-days` removed this owner's conversation."""
    return f"{tombstone_of(session, 'expired')} {owner_digest(session, labels)}"


def stored_tombstones(database: sqlite3.Connection, session: str, fate: Fate) -> set[str]:
    query = "SELECT session FROM tombstones WHERE session BETWEEN ?1 AND ?1 || '~'"
    return {name for (name,) in database.execute(query, (tombstone_of(session, fate),))}
