"""A session's transcript, from what is stored. It has one turn in memory at a time."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple, cast

from itemfold.blobs.store import Blobs
from itemfold.cache.activity import ActivityLog, text_at
from itemfold.cache.scope import EVERYTHING, Scope, labels_of, shown_epoch
from itemfold.cache.transcript.model import Branch, Transcript, Turn
from itemfold.cache.transcript.recast import StoredItem, recast
from itemfold.cache.transcript.shown import Shown
from itemfold.wire.codex import views
from itemfold.wire.codex.context import is_prompt, text_of, was_wrongly_history
from itemfold.wire.decoding import decode_event
from itemfold.wire.events import MAIN, TimelineStarted, TurnCompleted
from itemfold.wire.jsontext import decode_object

_OWN_ITEMS = """
FROM timelines JOIN places ON places.timeline = timelines.id JOIN items ON items.id = item
WHERE epoch = ? AND position >= 0
"""
_LOOK_AHEAD = 8
Key = str | tuple[str, int]
"""A turn's id. For a run of items outside any turn, their timeline and the first one's row."""


class _Stored(NamedTuple):
    timeline: str
    started_ms: int | None = None
    reverted: bool = False
    ending: TurnCompleted | None = None


class Builder:
    def __init__(
        self,
        database: sqlite3.Connection,
        session: str,
        scope: Scope = EVERYTHING,
        blobs: Blobs | None = None,
        *,
        is_live: bool = False,
    ) -> None:
        """Raises Unknown."""
        self._execute, self._blobs, self._log = database.execute, blobs, ActivityLog(database)
        self._epoch, name = shown_epoch(database, session, scope)
        self._stream = self._log.stream(session, name)
        cursor = f"{name}:{self._stream.next_seq - 1 if self._stream else -1}" if is_live else None
        self.head = Transcript(session, labels_of(database, self._epoch), cursor, [Branch(MAIN), *self._branches()])

    def _branches(self) -> Iterator[Branch]:
        query = "SELECT after_turn, started FROM branches WHERE epoch = ? ORDER BY id"
        named = {MAIN}
        for after_turn, body in self._execute(query, (self._epoch,)):
            if isinstance(event := decode_event("items", body), TimelineStarted):
                named.add(event.timeline)
                yield Branch(event.timeline, event.reason, event.parent, after_turn, event.role, event.name)
        others = self._execute("SELECT name FROM timelines WHERE epoch = ? ORDER BY id", (self._epoch,))
        yield from (Branch(name) for (name,) in others if name not in named)

    def turns(self) -> Iterator[Turn]:
        stored, (items, before) = self._stored_turns(), self._items()
        savings = _savings([turn.ending for turn in stored.values() if turn.ending])
        branches = {branch.timeline for branch in self.head.timelines}
        order: list[Key] = []
        for turn_id in [*_merged(self._log.turns(self._stream) if self._stream else [], list(stored)), None]:
            order += [*before[turn_id], turn_id] if turn_id else before[None]
        for key in order:
            turn_id, known = (key, stored.get(key)) if isinstance(key, str) else (None, _Stored(key[0]))
            if known and known.reverted:
                continue
            turn = self._turn(turn_id, known, items[key], branches)
            turn.echoes, turn.saved_bytes = savings.get(turn_id or "", (0, 0))
            if turn.entries or turn.status:
                yield turn

    def _stored_turns(self) -> dict[str, _Stored]:
        query = "SELECT turn_id, timeline, started_ms, reverted, ending FROM turns WHERE epoch = ? ORDER BY id"
        turns = {}
        for turn_id, timeline, started_ms, reverted, body in self._execute(query, (self._epoch,)):
            ending = cast(TurnCompleted, decode_event("items", body)) if body else None
            turns[turn_id] = _Stored(timeline, started_ms, reverted, ending)
        return turns

    def _items(self) -> tuple[dict[Key, list[int]], dict[str | None, list[Key]]]:
        """Each turn's rows, and the runs of items outside any turn that go before it."""
        items: dict[Key, list[int]] = defaultdict(list)
        before: dict[str | None, list[Key]] = defaultdict(list)
        loose: dict[str, Key] = {}
        query = f"SELECT name, items.id, turn_id {_OWN_ITEMS} ORDER BY timelines.id, position"
        for timeline, row, turn_id in self._execute(query, (self._epoch,)):
            if turn_id and timeline in loose:
                before[turn_id].append(loose.pop(timeline))
            items[turn_id or loose.setdefault(timeline, (timeline, row))].append(row)
        before[None] = list(loose.values())
        return items, before

    def _turn(self, turn_id: str | None, known: _Stored | None, rows: list[int], branches: set[str]) -> Turn:
        turn = Turn(turn_id=turn_id, timeline=MAIN, started_ms=known.started_ms if known else None)
        shown = Shown(turn)
        for event in self._log.of_turn(self._stream, turn_id) if self._stream and turn_id else ():
            event.params = self._whole(event.params, event.blobs)
            shown.take(event)
        turn.timeline = known.timeline if known else shown.thread_id if shown.thread_id in branches else MAIN
        if rows and not (shown.saw_content and shown.saw_start):
            turn.source, turn.entries = "items", recast(self._stored_items(rows))
        else:
            turn.entries = list(shown.entries.values())
        if ending := known and known.ending:
            turn.status, turn.ended_ms, turn.model = ending.status, ending.time_ms, ending.model
            turn.usage, turn.error = ending.usage, ending.error
        return turn

    def _stored_items(self, rows: list[int]) -> Iterator[StoredItem]:
        query = "SELECT body, blobs, item_id, call_id, typed FROM items WHERE id = ?"
        for row in rows:
            body, has_blobs, item_id, call_id, typed = self._execute(query, (row,)).fetchone()
            if not was_wrongly_history(item := decode_object(body)) or typed:
                yield StoredItem(self._whole(item, has_blobs), item_id, call_id, typed)

    def _whole(self, value: Any, has_blobs: object) -> Any:
        return self._blobs.put_back(self.head.session, value, lambda: None) if has_blobs and self._blobs else value


def _merged(shown: list[str], stored: list[str]) -> list[str]:
    """The order of `activity`, with each turn that only `items` has after the one that it follows there."""
    following: dict[str | None, list[str]] = {None: []} | {turn_id: [turn_id] for turn_id in shown}
    last = None
    for turn_id in stored:
        if turn_id in following:
            last = turn_id
        else:
            following[last].append(turn_id)
    return [turn_id for run in following.values() for turn_id in run]


def _savings(endings: list[TurnCompleted]) -> dict[str, tuple[int, int]]:
    """The echoes and bytes that were dropped between each turn's end and the one before."""
    savings, echoes, size = {}, 0, 0
    for ending in sorted(endings, key=lambda ending: ending.seq):
        savings[ending.turn_id] = max(ending.session_echoes - echoes, 0), max(ending.session_saved_bytes - size, 0)
        echoes, size = ending.session_echoes, ending.session_saved_bytes
    return savings


def first_prompt(database: sqlite3.Connection, epoch: int) -> str:
    items = f"SELECT body {_OWN_ITEMS} AND name = '{MAIN}' ORDER BY position LIMIT {_LOOK_AHEAD}"
    shown = f"""SELECT body FROM epochs JOIN streams ON streams.session = epochs.session AND streams.epoch = name
    JOIN activity ON stream = streams.id WHERE epochs.id = ? ORDER BY seq LIMIT {_LOOK_AHEAD}"""
    for query in (items, shown):
        with closing(database.execute(query, (epoch,))) as rows:
            for found in (decode_object(body) for (body,) in rows):
                if is_prompt(found):
                    return text_of(found.get("content"))
                if text_at(found, "params", "item", "type") == views.PROMPT:
                    return text_of(found["params"]["item"].get("content"))
    return ""
