"""Adds up what the epochs of a conversation have counted, with each response's tokens and dollars once."""

import sqlite3
from collections import defaultdict

from itemfold.cache.joining import Joiner
from itemfold.cache.scope import Epoch
from itemfold.cache.transcript.model import Spending, TurnSpending
from itemfold.pricing.prices import Prices, moment_of, priced_as
from itemfold.pricing.total import Total
from itemfold.wire.events import MAIN, Usage
from itemfold.wire.jsontext import decoder

_decode_usage = decoder(Usage)
_RESPONSES = """SELECT turn_id, key, time_ms, model, tier, usage, timeline, reverted
FROM responses LEFT JOIN turns USING (epoch, turn_id) WHERE epoch = ? ORDER BY turns.id"""


def echoes_of(database: sqlite3.Connection, epochs: list[Epoch]) -> tuple[int, int]:
    """Return how many echoes a conversation has dropped, and their size."""
    query = "SELECT echoes, saved_bytes FROM epochs WHERE id = ?"
    counts, sizes = zip(*(database.execute(query, (epoch.id,)).fetchone() for epoch in epochs), strict=True)
    return sum(counts), sum(sizes)


def spending_of(database: sqlite3.Connection, epochs: list[Epoch], prices: Prices) -> Spending | None:
    """Add up a conversation's responses, or return None if none has any usage.

    A turn that was stored without its responses' keys has one row, which stands for all of them.
    """
    first_id = Joiner(database, epochs).first_id if len(epochs) > 1 else str
    turns, keys, whole_turns = defaultdict[str, Total](Total), set[str](), set[str]()
    places: dict[str, tuple[str, bool]] = {}
    for epoch in epochs:
        for own_id, key, time_ms, model, tier, body, timeline, reverted in database.execute(_RESPONSES, (epoch.id,)):
            turn_id = first_id(own_id)
            places[turn_id] = places.get(turn_id, (first_id(timeline or MAIN),))[0], bool(reverted)
            if key in keys or turn_id in whole_turns:
                continue
            (keys if key else whole_turns).add(key or turn_id)
            dollars = prices.cost(model, tier, usage := _decode_usage(body), moment_of(time_ms))
            turns[turn_id].add(1, usage, dollars, [priced_as(model, tier)] if dollars is None else [])
    whole, parts = Total(), []
    for turn_id, total in turns.items():
        whole.add(total.responses, total.usage, total.dollars, total.unpriced)
        parts.append(TurnSpending(turn_id, *places[turn_id], total.usage, _dollars(total)))
    return Spending(whole.responses, whole.usage, _dollars(whole), sorted(whole.unpriced), parts) if parts else None


def _dollars(total: Total) -> float | None:
    return None if total.dollars is None else float(total.dollars)
