"""Runs one search: asks the index for candidates, checks each against its text, and cuts the snippets."""

import heapq
import sqlite3
from collections.abc import Iterator, Sequence

from msgspec import Struct

from itemfold.cache.scope import Epoch, Scope, label_digests, labels_of
from itemfold.cache.search.index import Candidate, SearchIndex
from itemfold.cache.search.passages import Kind, Passage
from itemfold.cache.search.words import Query, unfolded
from itemfold.wire.jsontext import decode_object, encode

MOST_HITS = 3
_BEFORE, _AFTER = 60, 100
"""How many characters a snippet has on each side of its match."""
_PENDING = "FROM json_each(?) CROSS JOIN epochs ON conversation = value"


class Hit(Struct):
    """An item that has words of the query. `match` is a part of `snippet`."""

    timeline: str
    turn_id: str | None
    item_id: str | None
    kind: Kind
    snippet: str
    match: str


class Search:
    def __init__(self, index: SearchIndex, text: str, pending: Sequence[str] = ()) -> None:
        """Prepare a search. The `pending` conversations may be newer than the index."""
        self._index, self._pending = index, encode(pending).decode()
        self.query = Query(text)

    def count_pending(self, database: sqlite3.Connection, scope: Scope) -> int:
        in_scope, values = scope.condition()
        query = f"SELECT count(DISTINCT value) {_PENDING} WHERE {in_scope} AND (last_ms OR next_items_seq)"
        count: int = database.execute(query, (self._pending, *values)).fetchone()[0]
        return count

    def candidates(
        self, database: sqlite3.Connection, scope: Scope, after: tuple[int, str], since_ms: int
    ) -> Iterator[Candidate]:
        """Yield the conversations that may match, newest first. The caller must still check that they are in scope."""
        indexed = self._index.candidates(self.query.expression(label_digests(scope.labels)), after, since_ms)
        in_scope, values = scope.condition()
        rows = database.execute(
            f"SELECT last_ms, session, conversation, (SELECT body FROM labels WHERE epoch = epochs.id) {_PENDING}"
            f" WHERE (last_ms, session) < (?, ?) AND last_ms >= ? AND {in_scope}",
            (self._pending, *after, since_ms, *values),
        )
        # An id or a label matches before its conversation has been indexed.
        named = [
            Candidate(last_ms, session, conversation)
            for last_ms, session, conversation, labels in rows
            if self.query.is_part_of([session, *(decode_object(labels).values() if labels else ())])
        ]
        new = (each for each in sorted(named, reverse=True) if not self._index.has(each.conversation))
        return heapq.merge(indexed, new, reverse=True)

    def hits(self, database: sqlite3.Connection, conversation: str, epochs: list[Epoch]) -> list[Hit] | None:
        """Return the best hits in these epochs of a conversation, or None if neither they nor the names match."""
        allowed = {(epoch.session, epoch.name) for epoch in epochs}
        texts = [each for each in self._index.text_of(conversation) if (each.session, each.name) in allowed]
        # A later epoch may tell the past again, under other ids.
        distinct: dict[str, Passage] = {}
        for passage in (passage for each in texts for passage in each.passages):
            distinct.setdefault(passage.text, passage)
        found = [(passage, places) for passage in distinct.values() if (places := self.query.find(passage.text))]
        if found and len({term for _, places in found for term in places}) == len(self.query.terms):
            # In code mode, the transcript has a command in place of the call that ran it.
            best = heapq.nlargest(MOST_HITS, found, key=lambda each: (len(each[1]), each[0].kind != "call"))
            return [_hit(*each) for each in best]
        names = [name for each in epochs for name in (each.session, *labels_of(database, each.id).values())]
        return [] if self.query.is_part_of([*names, *(each.first_prompt for each in texts)]) else None


def _hit(passage: Passage, places: dict[str, int]) -> Hit:
    term, text = max(places, key=len), passage.text
    start, last = (unfolded(text, places[term] + offset) for offset in (0, min(len(term), _AFTER) - 1))
    first, end = max(0, start - _BEFORE), last + 1 + _AFTER
    snippet = ("…" if first else "") + " ".join(text[first:end].split()) + ("…" if end < len(text) else "")
    return Hit(passage.timeline, passage.turn_id, passage.item_id, passage.kind, snippet, text[start : last + 1])
