"""Choosing a thread's log in the tree of its session's chunks, and putting its lines together."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.json import decode

from itemfold.wire.chunks import START, keyed, long_strings, texts_in, unpack
from itemfold.wire.codex.log import Log, LogLine
from itemfold.wire.jsontext import decode_object, encode

_IN_EPOCHS = "epoch IN (SELECT value FROM json_each(?1))"
_BODIES = f"""
SELECT body, blobs FROM items WHERE id IN (
    SELECT item FROM timelines JOIN places ON timeline = timelines.id WHERE {_IN_EPOCHS}
    UNION SELECT result FROM timelines JOIN compactions ON timeline = timelines.id WHERE {_IN_EPOCHS}
) UNION ALL SELECT body, blobs FROM rollout_texts WHERE {_IN_EPOCHS}
"""


class StoredChunk(NamedTuple):
    row: int
    thread: str
    after: str
    digest: str
    turn: str | None


class Chunks:
    """The chunks of one conversation."""

    def __init__(self, database: sqlite3.Connection, epochs: list[int], resolve: Callable[[Any], Any]) -> None:
        """`resolve` puts blobs in place of their references."""
        self._execute, self._epochs, self._resolve = database.execute, encode(epochs).decode(), resolve
        query = f"SELECT id, thread, after, digest, turn FROM rollout_chunks WHERE {_IN_EPOCHS} ORDER BY id DESC"
        following = defaultdict(list)
        for chunk in map(StoredChunk._make, self._execute(query, (self._epochs,))):
            following[chunk.after].append(chunk)
        self._linked = following.pop(START, [])
        """Those that an unbroken chain leads to, each after one that it can follow."""
        self._ending_at: dict[str, StoredChunk] = {}
        for chunk in self._linked:
            self._ending_at.setdefault(chunk.digest, chunk)
            self._linked += following.pop(chunk.digest, ())

    def log_of(self, thread: str, ranks: Mapping[str | None, int], gone: Container[str | None]) -> list[StoredChunk]:
        """Return the chain that gets furthest in the thread's history, and does not end in a turn that is `gone`.

        `ranks` numbers the history's turns. Of two writers' chains that get as far, the later to arrive is taken.
        """
        rank_at = {START: 0}
        for chunk in self._linked:
            rank_at.setdefault(chunk.digest, ranks.get(chunk.turn, rank_at[chunk.after]))
        own = [chunk for chunk in self._linked if chunk.thread == thread and chunk.turn not in gone]
        continued = {chunk.after for chunk in own}
        ends = (chunk for chunk in own if chunk.digest not in continued)
        chain = [last] if (last := max(ends, key=lambda end: (rank_at[end.digest], end.row), default=None)) else []
        while chain and chain[-1].after != START:
            chain.append(self._ending_at[chain[-1].after])
        return chain[::-1]

    def lines(self, chain: list[StoredChunk]) -> Iterator[LogLine]:
        """Yield the chain's lines, as far as they come out as they were sent."""
        log = Log()
        for chunk in chain:
            body, blobs = self._execute("SELECT body, blobs FROM rollout_chunks WHERE id = ?", (chunk.row,)).fetchone()
            try:
                packed = self._resolve(decode(body)) if blobs else decode(body)
                lines = [log.add(unpack(line, self._texts)) for line in packed]
            except KeyError:
                return
            if log.digest != chunk.digest:
                return
            yield from filter(None, lines)

    @cached_property
    def _texts(self) -> dict[str, bytes]:
        texts: dict[str, bytes] = {}
        for body, blobs in self._execute(_BODIES, (self._epochs,)):
            if blobs:
                texts |= keyed(texts_in(self._resolve(decode_object(b'{"items":%b}' % body))))
            else:
                texts |= keyed(body[start:end] for start, end in long_strings(body))
        return texts
