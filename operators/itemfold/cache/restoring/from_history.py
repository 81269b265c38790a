"""Making rollout lines of the items that a thread's recorded lines lack."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, NamedTuple

from itemfold.cache.repairs import HistoryItem
from itemfold.core.item.digest import Content
from itemfold.wire.codex import context, new_lines
from itemfold.wire.codex.log import LogLine
from itemfold.wire.codex.new_lines import Payload
from itemfold.wire.codex.rollouts import start_ms
from itemfold.wire.jsontext import decode_object, encode


class StoredTurn(NamedTuple):
    is_standing: bool
    started_ms: int | None
    has_ended: bool
    """Its server ended it. One that was cut off is left open, as Codex would have left it."""
    is_in_open_epoch: bool


def missing_from(log: list[LogLine], history: list[HistoryItem]) -> list[HistoryItem]:
    """Return the history's items after the last one that the log has."""
    turns = {entry.turn for entry in history} - {None}
    last = next((line.turn for line in reversed(log) if line.turn in turns), None)
    lines = log[next((n for n, line in enumerate(log) if line.turn == last), 0) :]
    items = [decode_object(bytes(line.line.payload)) for line in lines if line.line.type == "response_item"]
    contents, ids = Counter(map(_content_of, items)), Counter(item.get("id") for item in items if item.get("id"))
    known = next((n for n, entry in enumerate(history) if entry.turn == last), 0) if last else 0
    for count, entry in enumerate(history[known:], known + 1):
        content, provider_id = _content_of(entry.item), entry.item.get("id")
        if contents[content] > 0 or ids[provider_id] > 0:
            contents[content] -= 1
            ids[provider_id] -= 1
            known = count
    return history[known:]


def _content_of(item: dict[str, Any]) -> object:
    return (item.get("type"), item["call_id"]) if type(item.get("call_id")) is str else Content(item).encoded()


class LineMaker:
    """Writes what follows a log, in that log's layout. For an empty log it begins with a header."""

    def __init__(self, thread: str, log: list[LogLine], turns: Mapping[str | None, StoredTurn]) -> None:
        self._thread, self._log, self._turns = thread, log, turns
        self._is_paginated = not log or b'"ordinal"' in log[0].text[:200]
        self._ordinal = log[-1].line.ordinal + 1 if log else 0
        first_ms = min((turn.started_ms for turn in turns.values() if turn.started_ms), default=0)
        self._time = log[-1].line.timestamp if log else _time(start_ms(thread) or first_ms)

    def lines(self, items: list[HistoryItem], compactions: Mapping[int, list[dict[str, Any]]]) -> Iterator[bytes]:
        """`compactions` has replacement histories, by how many of the items come before each."""
        if not self._log:
            yield self._line(new_lines.header(self._thread, self._time))
        content = (line.line.type for line in reversed(self._log) if line.line.type in ("compacted", "response_item"))
        if 0 in compactions and next(content, None) != "compacted":
            yield self._line(new_lines.compacted(compactions[0]))
        has_turns = any(line.turn for line in self._log)
        # A turn of another thread was injected into this one, or inherited by it.
        by_turn = groupby(enumerate(items, 1), lambda pair: pair[1].turn if pair[1].thread == self._thread else None)
        for turn_id, numbered in by_turn:
            turn = self._turns.get(turn_id) if turn_id else None
            self._time = max(self._time, _time(turn.started_ms or 0)) if turn else self._time
            if turn_id and not (self._log and self._log[-1].turn == turn_id):
                yield self._line(new_lines.turn_started(turn_id))
            if turn_id or not has_turns:
                yield self._line(new_lines.abridged())
            has_turns |= bool(turn_id)
            for count, entry in numbered:
                yield from map(self._line, self._payloads(entry.item, turn_id, count))
                if count in compactions:
                    yield self._line(new_lines.compacted(compactions[count]))
            if turn_id and turn and turn.has_ended:
                yield self._line(new_lines.turn_completed(turn_id))

    def _payloads(self, item: dict[str, Any], turn_id: str | None, number: int) -> Iterator[Payload]:
        yield "response_item", item
        if turn_id and (item.get("role") == "assistant" or (item.get("role") == "user" and context.is_prompt(item))):
            view_id = item.get("id") or f"{turn_id}-{number}"
            yield new_lines.view(item, self._thread, turn_id, view_id if self._is_paginated else None)

    def _line(self, payload: Payload) -> bytes:
        ordinal, self._ordinal = {"ordinal": self._ordinal} if self._is_paginated else {}, self._ordinal + 1
        return encode({"timestamp": self._time, **ordinal, "type": payload[0], "payload": payload[1]})


def _time(ms: int) -> datetime:
    return datetime.fromtimestamp(min(max(ms, 0), 2**45) / 1000, UTC)
