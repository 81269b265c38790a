"""Builds the turns of one epoch from what is stored, with one turn in memory at a time."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, cast

from msgspec.structs import astuple

from itemfold.blobs.store import Blobs
from itemfold.cache.activity import ActivityLog, text_at
from itemfold.cache.migrations import is_stored_context
from itemfold.cache.scope import Epoch
from itemfold.cache.transcript.items_to_views import StoredItem, items_to_views
from itemfold.cache.transcript.model import SUPERSEDED, Branch, Turn
from itemfold.cache.transcript.turn_builder import TurnBuilder
from itemfold.wire.codex import views
from itemfold.wire.codex.context import is_prompt, text_of
from itemfold.wire.decoding import decode_event
from itemfold.wire.events import MAIN, TimelineStarted, TurnCompleted, Usage
from itemfold.wire.jsontext import decode_object

_OWN_ITEMS = """
FROM timelines JOIN places ON places.timeline = timelines.id JOIN items ON items.id = item
WHERE epoch = ? AND position >= 0
"""
_LOOK_AHEAD = 8
PREVIEW_CHARACTERS = 160
Key = str | tuple[str, int]
"""A turn's id. For a run of items outside any turn, their timeline and the first one's row."""


class _Stored(NamedTuple):
    timeline: str
    started_ms: int | None = None
    reverted: bool = False
    ending: TurnCompleted | None = None


class _Row(NamedTuple):
    timeline: str
    position: int
    item: int


class _Part(NamedTuple):
    """A turn's items on one timeline. The timeline is None for a turn that only `activity` has."""

    turn_id: str | None
    timeline: str | None
    rows: list[_Row]
    is_split: bool = False


class Plan(NamedTuple):
    """A turn that is still to be built."""

    turn_id: str | None
    timeline: str
    build: Callable[[], Turn]


class EpochTranscript:
    """The turns of one epoch, less the rows of `items` that are `repeats`."""

    def __init__(
        self, database: sqlite3.Connection, epoch: Epoch, blobs: Blobs | None = None, repeats: Container[int] = ()
    ) -> None:
        self._execute, self._blobs, self._log = database.execute, blobs, ActivityLog(database)
        self._epoch, self._session, self._repeats = epoch.id, epoch.session, repeats
        self._stream = self._log.stream(epoch.session, epoch.name)
        self.cursor = f"{epoch.name}:{self._stream.next_seq - 1 if self._stream else -1}"
        self.timelines = [Branch(MAIN), *self._branches()]
        self._has_lost_writer = any(branch.reason == "superseded" for branch in self.timelines)

    def _branches(self) -> Iterator[Branch]:
        query = "SELECT after_turn, started FROM branches WHERE epoch = ? ORDER BY id"
        named = {MAIN}
        for after_turn, body in self._execute(query, (self._epoch,)):
            if isinstance(event := decode_event("items", body), TimelineStarted):
                named.add(event.timeline)
                why = SUPERSEDED if event.reason == "superseded" else None
                yield Branch(event.timeline, event.reason, event.parent, after_turn, event.role, event.name, why)
        others = self._execute("SELECT name FROM timelines WHERE epoch = ? ORDER BY id", (self._epoch,))
        yield from (Branch(name) for (name,) in others if name not in named)

    def turns(self) -> Iterator[Turn]:
        return (turn for plan in self.planned() if (turn := plan.build()).entries or turn.status)

    def planned(self) -> Iterator[Plan]:
        """Yield the turns in order, without building any."""
        stored, (items, before) = self._stored_turns(), self._items()
        savings = _savings([turn.ending for turn in stored.values() if turn.ending])
        branches = {branch.timeline for branch in self.timelines}
        order: list[Key] = []
        for turn_id in [*_merged(self._log.turns(self._stream) if self._stream else [], list(stored)), None]:
            order += [*before[turn_id], turn_id] if turn_id else before[None]
        parts = [part for key in order for part in self._parts(key, stored, items[key])]

        def build(part: _Part) -> Turn:
            known = stored.get(part.turn_id or "")
            if known and known.timeline != part.timeline:
                return self._part_left_behind(part, known)
            turn = self._turn(part, known, branches, items[part.turn_id or ""])
            turn.echoes, turn.saved_bytes = savings.get(part.turn_id or "", (0, 0))
            return turn

        for part in _in_history_order(parts) if self._has_lost_writer else parts:
            yield Plan(part.turn_id, part.timeline or MAIN, partial(build, part))

    def _parts(self, key: Key, stored: dict[str, _Stored], rows: list[_Row]) -> Iterator[_Part]:
        """Yield what a turn left on timelines that its writer lost, and then the rest of it."""
        if not isinstance(key, str):
            yield _Part(None, key[0], rows)
        elif (known := stored.get(key)) is None:
            yield _Part(key, None, rows)
        else:
            by_timeline: dict[str, list[_Row]] = defaultdict(list)
            for row in rows:
                by_timeline[row.timeline if self._has_lost_writer else known.timeline].append(row)
            own = by_timeline.pop(known.timeline, [])
            yield from (_Part(key, timeline, left, is_split=True) for timeline, left in by_timeline.items())
            if not known.reverted:
                yield _Part(key, known.timeline, own, is_split=bool(by_timeline))

    def _stored_turns(self) -> dict[str, _Stored]:
        query = "SELECT turn_id, timeline, started_ms, reverted, ending FROM turns WHERE epoch = ? ORDER BY id"
        turns = {}
        for turn_id, timeline, started_ms, reverted, body in self._execute(query, (self._epoch,)):
            ending = cast(TurnCompleted, decode_event("items", body)) if body else None
            turns[turn_id] = _Stored(timeline, started_ms, reverted, ending)
        return turns

    def _items(self) -> tuple[dict[Key, list[_Row]], dict[str | None, list[Key]]]:
        """Return each turn's rows, and the runs of items outside any turn that go before it."""
        items: dict[Key, list[_Row]] = defaultdict(list)
        before: dict[str | None, list[Key]] = defaultdict(list)
        loose: dict[str, Key] = {}
        query = f"SELECT name, position, items.id, turn_id {_OWN_ITEMS} ORDER BY timelines.id, position"
        for timeline, position, row, turn_id in self._execute(query, (self._epoch,)):
            if turn_id and timeline in loose:
                before[turn_id].append(loose.pop(timeline))
            items[turn_id or loose.setdefault(timeline, (timeline, row))].append(_Row(timeline, position, row))
        before[None] = list(loose.values())
        return items, before

    def _part_left_behind(self, part: _Part, known: _Stored) -> Turn:
        return Turn(
            turn_id=part.turn_id,
            timeline=part.timeline or MAIN,
            source="items",
            status="interrupted",
            started_ms=known.started_ms,
            entries=items_to_views(self._stored_items(part.rows), is_part=True),
        )

    def _turn(self, part: _Part, known: _Stored | None, branches: set[str], all_rows: list[_Row]) -> Turn:
        turn = Turn(turn_id=part.turn_id, timeline=MAIN, started_ms=known.started_ms if known else None)
        live = TurnBuilder(turn)
        for event in self._log.of_turn(self._stream, part.turn_id) if self._stream and part.turn_id else ():
            event.params = self._with_blobs(event.params, event.blobs)
            live.take(event)
        turn.timeline, turn.entries = (
            part.timeline or (live.thread_id if live.thread_id in branches else MAIN),
            live.entries(),
        )
        if part.is_split:  # `activity` does not say where the turn changed timelines.
            kept = {name for item in self._stored_items(all_rows) for name in (item.item_id, item.call_id)}
            streaming = [entry for entry in turn.entries if not entry.done and text_at(entry.item, "id") not in kept]
            turn.source, turn.entries = "items", items_to_views(self._stored_items(part.rows), is_part=True) + streaming
        elif part.rows and not (live.saw_content and live.saw_start):
            turn.source, turn.entries = (
                "items",
                items_to_views(self._stored_items(part.rows), is_part=self._has_lost_writer or bool(self._repeats)),
            )
        if ending := known and known.ending:
            turn.status, turn.ended_ms, turn.model = ending.status, ending.time_ms, ending.model
            turn.usage, turn.error = _whole_usage(ending), ending.error
        return turn

    def _stored_items(self, rows: list[_Row]) -> Iterator[StoredItem]:
        query = "SELECT body, blobs, item_id, call_id, typed FROM items WHERE id = ?"
        for row in (row for row in rows if row.item not in self._repeats):
            body, has_blobs, item_id, call_id, typed = self._execute(query, (row.item,)).fetchone()
            if not is_stored_context(item := decode_object(body), typed):
                yield StoredItem(self._with_blobs(item, has_blobs), item_id, call_id, typed)

    def _with_blobs(self, value: Any, has_blobs: object) -> Any:
        return self._blobs.resolve(self._session, value, lambda: None) if has_blobs and self._blobs else value


def _merged(streamed: list[str], stored: list[str]) -> list[str]:
    """Return the order of `activity`, with each turn that only `items` has after the one that it follows there."""
    following: dict[str | None, list[str]] = {None: []} | {turn_id: [turn_id] for turn_id in streamed}
    last = None
    for turn_id in stored:
        if turn_id in following:
            last = turn_id
        else:
            following[last].append(turn_id)
    return [turn_id for run in following.values() for turn_id in run]


def _in_history_order(parts: list[_Part]) -> list[_Part]:
    """Sort each timeline's parts by their first items, since a move puts an earlier turn after later ones."""
    positioned: dict[str | None, list[tuple[int, _Part]]] = defaultdict(list)
    for part in parts:
        own = positioned[part.timeline]
        own.append((part.rows[0].position if part.rows else own[-1][0] if own else -1, part))
    queues = {timeline: iter(sorted(own, key=lambda pair: pair[0])) for timeline, own in positioned.items()}
    return [next(queues[part.timeline])[1] for part in parts]


def _whole_usage(ending: TurnCompleted) -> Usage | None:
    if not isinstance(earlier := ending.earlier_usage, Usage):
        return ending.usage
    return Usage(*map(sum, zip(astuple(earlier), astuple(ending.usage or Usage()), strict=True)))


def _savings(endings: list[TurnCompleted]) -> dict[str, tuple[int, int]]:
    """Return the echoes and bytes that were dropped between each turn's end and the one before."""
    savings, echoes, size = {}, 0, 0
    for ending in sorted(endings, key=lambda ending: ending.seq):
        savings[ending.turn_id] = max(ending.session_echoes - echoes, 0), max(ending.session_saved_bytes - size, 0)
        echoes, size = ending.session_echoes, ending.session_saved_bytes
    return savings


def first_prompt(database: sqlite3.Connection, epoch: int) -> str:
    items = f"SELECT body {_OWN_ITEMS} AND name = '{MAIN}' ORDER BY position LIMIT {_LOOK_AHEAD}"
    activity = f"""SELECT body FROM epochs JOIN streams ON streams.session = epochs.session AND streams.epoch = name
    JOIN activity ON stream = streams.id WHERE epochs.id = ? ORDER BY seq LIMIT {_LOOK_AHEAD}"""
    for query in (items, activity):
        with closing(database.execute(query, (epoch,))) as rows:
            for found in (decode_object(body) for (body,) in rows):
                if is_prompt(found):
                    return text_of(found.get("content"))
                if text_at(found, "params", "item", "type") == views.PROMPT:
                    return text_of(found["params"]["item"].get("content"))
    return ""
