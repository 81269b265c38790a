"""Builds the turns of one epoch from what is stored, with one turn in memory at a time."""

import math
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, cast

from msgspec.structs import astuple

from itemfold.blobs.store import Blobs
from itemfold.cache.activity import ActivityLog
from itemfold.cache.migrations import is_stored_context
from itemfold.cache.scope import Epoch
from itemfold.cache.transcript.entries import merged
from itemfold.cache.transcript.items_to_views import StoredItem, items_to_views
from itemfold.cache.transcript.model import SUPERSEDED, Branch, Entry, Gap, Turn
from itemfold.cache.transcript.turn_builder import TurnBuilder
from itemfold.wire.codex import views
from itemfold.wire.decoding import decode_event
from itemfold.wire.events import MAIN, TimelineStarted, TurnCompleted, Usage
from itemfold.wire.jsontext import decode_object

_OWN_ITEMS = """
SELECT name, position, items.id, turn_id, coalesce(call_id, item_id), length(body)
FROM timelines JOIN places ON places.timeline = timelines.id JOIN items ON items.id = item
WHERE epoch = ? AND position >= 0 ORDER BY timelines.id, position
"""
SILENT_MS = 30 * 60 * 1000
SILENT_LIVE_MS = 24 * 60 * 60 * 1000
"""After this long without an event, a turn is taken for cut off. One that is shown live may be waiting for a person."""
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
    entry_id: str
    size: int


class _Part(NamedTuple):
    """A turn's items on one timeline. The timeline is None for a turn that only `activity` has."""

    turn_id: str | None
    timeline: str | None
    rows: list[_Row]
    is_split: bool = False


class _Mark(NamedTuple):
    place: Gap
    turn_id: str
    compaction: str


class Plan(NamedTuple):
    """A turn that is still to be built."""

    turn_id: str | None
    timeline: str
    build: Callable[[], Turn]
    entry_ids: list[str]
    """Those of its items' entries, in order."""
    gaps: list[Gap]
    may_run: bool
    stamp: object


class EpochTranscript:
    """The turns of one epoch, less the rows of `items` that are `repeats`."""

    def __init__(
        self,
        database: sqlite3.Connection,
        epoch: Epoch,
        blobs: Blobs | None,
        repeats: Container[int],
        *,
        is_live: bool,
        is_last: bool,
    ) -> None:
        self._execute, self._blobs, self._log = database.execute, blobs, ActivityLog(database)
        self._epoch, self._session, self._repeats = epoch.id, epoch.session, repeats
        self._stream = self._log.stream(epoch.session, epoch.name)
        self.cursor = f"{epoch.name}:{self._stream.next_seq - 1 if self._stream else -1}"
        self.timelines = [Branch(MAIN), *self._branches()]
        self._has_lost_writer = any(branch.reason == "superseded" for branch in self.timelines)
        self._is_live, self._is_open = is_live, is_last and not epoch.closed
        (last_ms,) = self._execute("SELECT last_ms FROM epochs WHERE id = ?", (epoch.id,)).fetchone()
        self._silent_ms = time.time() * 1000 - last_ms if last_ms or not is_live else 0
        query = "SELECT reason, timeline, after, file, line, turn_id, compaction FROM marks WHERE epoch = ? ORDER BY id"
        self._marks = [_Mark(Gap(*row[:5]), *row[5:]) for row in self._execute(query, (epoch.id,))]
        self.gaps = [mark.place for mark in self._marks if not mark.compaction]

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

    def planned(self) -> Iterator[Plan]:
        """Yield the turns in order, unbuilt. A turn that only `activity` has is built, to find its timeline."""
        stored, (items, before) = self._stored_turns(), self._items()
        savings = _savings([turn.ending for turn in stored.values() if turn.ending])
        streamed = self._log.turns(self._stream) if self._stream else {}
        order: list[Key] = []
        for turn_id in [*_merged(list(streamed), list(stored)), None]:
            order += [*before[turn_id], turn_id] if turn_id else before[None]
        parts = [part for key in order for part in self._parts(key, stored, items[key])]
        marks = self._place_marks(parts)

        def build(part: _Part, compactions: list[_Mark]) -> Turn:
            known = stored.get(part.turn_id or "")
            if known and known.timeline != part.timeline:
                turn = self._part_left_behind(part, known)
            else:
                turn = self._turn(part, known, items[part.turn_id or ""])
                turn.echoes, turn.saved_bytes = savings.get(part.turn_id or "", (0, 0))
            self._add_compactions(turn, part, compactions)
            return turn

        planned = []
        for part in _in_history_order(parts) if self._has_lost_writer else parts:
            own, known = marks[id(part)], stored.get(part.turn_id or "")
            builder: Callable[[], Turn] = partial(build, part, [mark for mark in own if mark.compaction])
            if (timeline := part.timeline) is None:
                turn = (builder := cache(builder))()
                has_started = any(branch.timeline == turn.timeline for branch in self.timelines)
                if not (has_started and (turn.entries or turn.status)):
                    continue
                timeline = turn.timeline
            planned.append((part, timeline, builder, own, known))
        latest = {timeline: part for part, timeline, *_ in planned if part.turn_id}
        for part, timeline, builder, own, known in planned:
            last_seq, count = streamed.get(part.turn_id or "", (None, 0))
            # A turn with a single event on `activity` came from a backfill, so it waits for no person.
            patience = SILENT_LIVE_MS if self._is_live and count > 1 else SILENT_MS
            ending = known.ending.seq if known and known.ending else None
            may_run = self._is_open and ending is None and latest.get(timeline) is part and self._silent_ms < patience
            stamp = last_seq, len(part.rows), sum(row.size for row in part.rows), ending, may_run, len(own)
            gaps = [mark.place for mark in own if not mark.compaction]
            yield Plan(part.turn_id, timeline, builder, [row.entry_id for row in part.rows], gaps, may_run, stamp)

    def _place_marks(self, parts: list[_Part]) -> dict[int, list[_Mark]]:
        """Return the marks by the identity of the part that has their item or, failing that, their turn."""
        marks: dict[int, list[_Mark]] = defaultdict(list)
        if self._marks:
            owners = {name: part for part in parts for name in (part.turn_id, *(row.entry_id for row in part.rows))}
            query = "SELECT compactions.name FROM timelines JOIN compactions ON timeline = timelines.id WHERE epoch = ?"
            standing = {"", *(name for (name,) in self._execute(query, (self._epoch,)))}
            for mark in (mark for mark in self._marks if mark.compaction in standing):
                marks[id(owners.get(mark.place.after or "") or owners.get(mark.turn_id))].append(mark)
        return marks

    def _add_compactions(self, turn: Turn, part: _Part, marks: list[_Mark]) -> None:
        """Add the compactions that have no view, as a remote one in a rollout."""
        shown = sum(entry.item.get("type") == views.COMPACTION for entry in turn.entries) if marks else 0
        for name, after in [*{mark.compaction: mark.place.after for mark in marks}.items()][shown:]:
            reached = max((index for index, row in enumerate(part.rows) if row.entry_id == after), default=-1)
            later = {row.entry_id for row in part.rows[reached + 1 :]}
            index = next((index for index, entry in enumerate(turn.entries) if entry.id in later), len(turn.entries))
            turn.entries.insert(index, Entry({"type": views.COMPACTION, "id": name}, done=True, id=name))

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
        for timeline, position, row, turn_id, *more in self._execute(_OWN_ITEMS, (self._epoch,)):
            if turn_id and timeline in loose:
                before[turn_id].append(loose.pop(timeline))
            items[turn_id or loose.setdefault(timeline, (timeline, row))].append(_Row(timeline, position, row, *more))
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

    def _turn(self, part: _Part, known: _Stored | None, all_rows: list[_Row]) -> Turn:
        turn = Turn(turn_id=part.turn_id, timeline=MAIN, started_ms=known.started_ms if known else None)
        live = TurnBuilder(turn)
        for event in self._log.of_turn(self._stream, part.turn_id) if self._stream and part.turn_id else ():
            event.params = self._with_blobs(event.params, event.blobs)
            live.take(event)
        is_branch = part.timeline is None and any(branch.timeline == live.thread_id for branch in self.timelines)
        turn.timeline = part.timeline or live.timeline or (live.thread_id if is_branch else None) or MAIN
        turn.ending = live.saw_start and live.saw_end != bool(known and known.ending)
        shown = live.entries()
        is_part = part.is_split or self._has_lost_writer or bool(self._repeats)
        made, rank = items_to_views(self._stored_items(part.rows), is_part=is_part), cache(self._rank)
        if part.is_split:  # `activity` does not say where the turn changed timelines.
            kept = {row.entry_id for row in all_rows}
            unfinished = [each for each in shown if not each.done and each.id not in kept]
            turn.source, turn.entries = "items", made + unfinished
        elif part.rows and not (live.saw_content and live.saw_start):
            ended = {entry.id: entry for entry in shown if entry.done or entry.requests}
            # A turn that an earlier epoch has too has its views there.
            extra = [] if all(row.item in self._repeats for row in part.rows) else [*ended.values()]
            turn.source, turn.entries = "items", merged([ended.get(entry.id, entry) for entry in made], extra, rank)
        else:
            turn.entries = merged(shown, made, rank)
        if ending := known and known.ending:
            turn.status, turn.ended_ms, turn.model = ending.status, ending.time_ms, ending.model
            turn.usage, turn.error = _whole_usage(ending), ending.error
        return turn

    def _rank(self, public_id: str) -> float:
        """Return where an id comes among all, which were assigned in the order in which things happened."""
        row = self._execute("SELECT rowid FROM identities WHERE public_id = ?", (public_id,)).fetchone()
        return row[0] if row else math.inf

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
