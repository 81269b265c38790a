"""Adds up what the epochs of a conversation have counted, with each response's tokens once."""

import sqlite3
from typing import NamedTuple

from itemfold.cache.joining import Joiner
from itemfold.cache.scope import Epoch


class Totals(NamedTuple):
    tokens: int
    echoes: int
    saved_bytes: int


def totals_of(database: sqlite3.Connection, epochs: list[Epoch]) -> Totals:
    query = "SELECT tokens, echoes, saved_bytes FROM epochs WHERE id = ?"
    rows = [database.execute(query, (epoch.id,)).fetchone() for epoch in epochs]
    tokens, echoes, saved_bytes = map(sum, zip(*rows, strict=True))
    return Totals(tokens - (_repeated_tokens(database, epochs) if len(epochs) > 1 else 0), echoes, saved_bytes)


def _repeated_tokens(database: sqlite3.Connection, epochs: list[Epoch]) -> int:
    """Add up the responses that an earlier epoch has too. A turn that was stored without keys stands for all of its."""
    joiner, counted, repeated = Joiner(database, epochs), set[str](), 0
    for epoch in epochs:
        rows = database.execute("SELECT turn_id, key, tokens FROM responses WHERE epoch = ?", (epoch.id,)).fetchall()
        repeated += sum(tokens for turn, key, tokens in rows if key in counted or joiner.first_id(turn) in counted)
        counted.update(key or joiner.first_id(turn) for turn, key, _ in rows)
    return repeated
