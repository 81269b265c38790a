"""Runs one search: asks the index for candidates, checks each against its text, and cuts the snippets."""

import heapq
import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter

from msgspec import Struct

from itemfold.cache.scope import Epoch, Scope, label_digests, labels_of
from itemfold.cache.search.index import Candidate, SearchIndex
from itemfold.cache.search.passages import Kind, Passage
from itemfold.cache.search.words import Query, unfolded
from itemfold.wire.jsontext import decode_object, encode

MOST_HITS = 3
_BEFORE, _AFTER = 60, 100
"""How many characters a snippet has on each side of its match."""
_MOST_LOOKED_UP = 5000


class Hit(Struct):
    """An item that has words of the query.

    - `timeline`, `turn_id`: Where the item is.
    - `item_id`: The item's `id` in the transcript. For an item that only the history has, such as a script in code
      mode, it is the `call_id` or `id` there.
    - `kind`: What kind of text matched.
    - `snippet`, `match`: Some of the text, and the part of it that matched.
    """

    timeline: str
    turn_id: str | None
    item_id: str | None
    kind: Kind
    snippet: str
    match: str


class Search:
    def __init__(self, index: SearchIndex, text: str, pending: set[str]) -> None:
        """Prepare a search. The `pending` conversations may be newer than the index."""
        self._index, self._pending, self._query = index, pending, Query(text)

    def count_pending(self, database: sqlite3.Connection, scope: Scope) -> int:
        if scope.session is None and not scope.labels:
            return len(self._pending)
        condition, values = self._may_be_pending(database, scope)
        rows = database.execute(f"SELECT conversation FROM epochs WHERE {condition}", values)
        return len(self._pending.intersection(conversation for (conversation,) in rows))

    def candidates(
        self, database: sqlite3.Connection, scope: Scope, after: tuple[int, str], since_ms: int
    ) -> Iterator[Candidate]:
        """Yield the conversations that may match, newest first. The caller must still check that they are in scope.

        An id or a label matches before its conversation has been indexed.
        """
        indexed = self._index.candidates(self._query.expression(label_digests(scope.labels)), after, since_ms)
        condition, values = self._may_be_pending(database, scope)
        rows = database.execute(
            "SELECT last_ms, session, conversation, (SELECT body FROM labels WHERE epoch = epochs.id) FROM epochs"
            f" WHERE {condition} AND (last_ms, session) < (?, ?) AND last_ms >= ? ORDER BY last_ms DESC, session DESC",
            (*values, *after, since_ms),
        )
        has_label = lru_cache(10_000)(lambda labels: self._query.is_part_of(decode_object(labels).values()))
        named = set()
        merged = heapq.merge(indexed, rows, key=itemgetter(0, 1), reverse=True)
        for last_ms, session, conversation, *unchecked in merged:
            if unchecked:
                is_named = self._query.is_part_of([session]) or (unchecked[0] and has_label(unchecked[0]))
                if not is_named or conversation in named or self._index.has(conversation):
                    continue
                named.add(conversation)
            elif conversation in named:
                continue
            yield last_ms, session, conversation

    def _may_be_pending(self, database: sqlite3.Connection, scope: Scope) -> tuple[str, list[object]]:
        """Return SQL that holds for the pending rows of `epochs` in scope or, if they are many, for all in scope."""
        in_scope, values = scope.condition(database)
        if len(self._pending) > _MOST_LOOKED_UP:
            return in_scope, values
        pending = encode(self._pending).decode()
        return f"{in_scope} AND conversation IN (SELECT value FROM json_each(?))", [*values, pending]

    def hits(self, database: sqlite3.Connection, conversation: str, epochs: list[Epoch]) -> list[Hit] | None:
        """Return the best hits in these epochs of a conversation, or None if neither they nor the names match."""
        allowed = {(epoch.session, epoch.name) for epoch in epochs}
        texts = [each for each in self._index.text_of(conversation) if (each.session, each.name) in allowed]
        # A later epoch may tell the past again, under other ids.
        distinct: dict[str, Passage] = {}
        for passage in (passage for each in texts for passage in each.passages):
            distinct.setdefault(passage.text, passage)
        found, wanted, with_all = [], len(self._query.terms), 0
        # Calls come last: in code mode, the transcript has a command in place of the call that ran it.
        for passage in sorted(distinct.values(), key=lambda passage: passage.kind == "call"):
            if places := self._query.find(passage.text):
                found.append((passage, places))
                if (with_all := with_all + (len(places) == wanted)) == MOST_HITS:
                    break
        if found and len({term for _, places in found for term in places}) == wanted:
            return [_hit(*each) for each in heapq.nlargest(MOST_HITS, found, key=lambda each: len(each[1]))]
        names = [name for each in epochs for name in (each.session, *labels_of(database, each.id).values())]
        return [] if self._query.is_part_of([*names, *(each.first_prompt for each in texts)]) else None


def _hit(passage: Passage, places: dict[str, int]) -> Hit:
    term, text = max(places, key=len), passage.text
    start, last = (unfolded(text, places[term] + offset) for offset in (0, min(len(term), _AFTER) - 1))
    first, end = max(0, start - _BEFORE), last + 1 + _AFTER
    snippet = ("…" if first else "") + " ".join(text[first:end].split()) + ("…" if end < len(text) else "")
    return Hit(passage.timeline, passage.turn_id, passage.item_id, passage.kind, snippet, text[start : last + 1])
