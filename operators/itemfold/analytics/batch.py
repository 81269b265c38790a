"""Applies a batch of events to the tables' rows. It does no I/O.

`items` and `activity` may interleave in any way, and events may come again after a crash, with the same result.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from itemfold.analytics.columns import COLUMNS, FIRST_EXPORTED, TOKENS
from itemfold.analytics.dollars import price_columns
from itemfold.analytics.headings import name_in, note_item
from itemfold.analytics.masking import Mask
from itemfold.analytics.repeats import Repeats
from itemfold.analytics.table_buffer import Row, TableBuffer
from itemfold.pricing.prices import LIST_PRICES, Prices
from itemfold.wire.codex import methods, views
from itemfold.wire.codex.context import text_of
from itemfold.wire.edits import Cut, Move, edit_of
from itemfold.wire.erasures import Erasure, erasure_of
from itemfold.wire.events import (
    MAIN,
    Activity,
    BarrierReached,
    ItemEvent,
    ItemRevised,
    ItemsRetracted,
    ResponseCompleted,
    ResponseMetered,
    SessionClosed,
    SessionEvent,
    SessionLabelled,
    TurnCompleted,
)
from itemfold.wire.jsontext import encode

HOUR_MS = 3_600_000
_LATEST_MS = 253_402_300_800_000
_CALL_VIEWS = views.TOOLS | views.HOSTED_TOOLS


class ExportOptions(NamedTuple):
    mask: Mask = None
    """Hides secrets in exported text. With None, no text is exported."""
    kept_labels: Collection[str] = ()
    other_folds: Collection[str] = ()
    """Epochs that an earlier fold of the same sessions stored. `refolding` merges those, so a batch leaves them."""
    prices: Prices = LIST_PRICES


def erased_key(key: str) -> str:
    """Return the key under which an erased response is still counted once. No event has it."""
    return sha256(f"erased {key}".encode()).hexdigest()[:32]


def is_about_a_call(event: Activity) -> bool:
    view = event.params.get("item")
    return type(view) is dict and type(view.get("id")) is str and str(view.get("type")) in _CALL_VIEWS


def keys_of(event: SessionEvent) -> Iterable[tuple[str, str]]:
    """Return the tables and keys of the stored rows that an event may need."""
    if isinstance(event, ItemEvent | ResponseCompleted | TurnCompleted) and event.turn_id:
        yield "turns", event.turn_id
    if isinstance(event, ItemEvent):
        if call_id := call_key(event):
            yield "tool_calls", call_id
        if isinstance(event, ItemRevised):
            yield "items", item_key(event.epoch, event.timeline, event.position)
    elif isinstance(event, Activity) and is_about_a_call(event):
        yield "tool_calls", event.params["item"]["id"]


def needs_whole_session(event: SessionEvent, epoch: Row) -> bool:
    """Return whether an event may change any row of a stored epoch, so that all of them must be loaded."""
    begins = event.seq == 0 and not isinstance(event, Activity)
    return begins or isinstance(event, ItemsRetracted | SessionLabelled) or bool(_missed_labels(event, epoch))


def may_be_a_repeat(event: SessionEvent) -> bool:
    """Return whether an event may pair rows with those of an earlier epoch, or change a turn that was so paired."""
    is_injected = isinstance(event, ItemEvent) and not event.turn_id
    return is_injected or isinstance(event, ResponseCompleted | TurnCompleted | ItemsRetracted)


def _missed_labels(event: SessionEvent, epoch: Row) -> dict[str, str]:
    """Return an event's labels if its epoch has none, as when `session.labelled` left the topic unread."""
    return event.labels if isinstance(event, ResponseCompleted | TurnCompleted) and not epoch["labels"] else {}


class Batch:
    """Applies one batch of events to the rows that it has loaded.

    `has_response` says whether an earlier batch stored a response key, and `was_erased` whether one erased an epoch.
    """

    def __init__(
        self,
        options: ExportOptions,
        now_ms: int,
        *,
        has_response: Callable[[str], bool],
        was_erased: Callable[[str], bool],
    ) -> None:
        self.buffers, self.now_ms = {table: TableBuffer(table) for table in COLUMNS}, now_ms
        self.erased_by_label: set[str] = set()
        """Epochs that an erasure matched by labels. `activity` has no labels, so their late calls are found by this."""
        self._options, self._has_response, self._was_erased = options, has_response, was_erased

    def apply(self, events: Sequence[SessionEvent]) -> None:
        for event in events:
            if erasure := erasure_of(event):
                (self._erase_calls if isinstance(event, Activity) else self._erase)(erasure)
            elif isinstance(event, Activity):
                if is_about_a_call(event):
                    self._show_call(event, self._session(event))
                elif (mask := self._options.mask) and (name := name_in(event)) is not None:
                    self._session(event)["name"] = mask(name)
            elif isinstance(event, ResponseMetered):
                if self._is_new_response(event.key):
                    self._keep_usage(
                        _usage_columns(event, self._options.prices) | {"key": event.key, "labels": event.labels}
                    )
            elif not isinstance(event, BarrierReached):
                self._apply(event, self._session(event))

    def _apply(self, event: SessionEvent, session: Row) -> None:
        session["echoes"], session["saved_bytes"] = session.get("echoes") or 0, session.get("saved_bytes") or 0
        if event.seq == 0:
            self.buffers["items"].remove(self._of_epoch("items", event))
            for row in (*self._of_epoch("turns", event), *self._of_epoch("tool_calls", event)):
                row["retracted"] = False
        if isinstance(event, ItemEvent):
            self._add_item(event, session)
        elif isinstance(event, ResponseCompleted):
            self._add_response(event, session)
        elif isinstance(event, TurnCompleted):
            self._end_turn(event, session)
        elif isinstance(event, ItemsRetracted):
            if isinstance(edit := edit_of(event), Move):
                self._move(event, edit)
            elif isinstance(edit, Cut):
                self._retract(event, edit)
        elif isinstance(event, SessionLabelled):
            self._label(event, event.labels)
        elif isinstance(event, SessionClosed):
            session["closed"] = event.reason
        if isinstance(event, TurnCompleted | SessionClosed):
            session["echoes"], session["saved_bytes"] = event.session_echoes, event.session_saved_bytes

    def _session(self, event: SessionEvent) -> Row:
        buffer = self.buffers["sessions"]
        row = buffer.rows.get(event.epoch) or buffer.put(
            {"epoch": event.epoch, "session": event.session, "labels": {}, FIRST_EXPORTED: self.now_ms}
        )
        if labels := _missed_labels(event, row):
            self._label(event, labels)
        if not isinstance(event, SessionClosed):
            _widen(row, "started", min, event)
            _widen(row, "last_activity", max, event)
        return row

    def _label(self, event: SessionEvent, labels: dict[str, str]) -> None:
        for row in (row for table in COLUMNS for row in self._of_epoch(table, event)):
            row["labels"] = labels

    def _row(self, table: str, key: str, session: Row) -> Row:
        buffer = self.buffers[table]
        shared = ("session", "epoch", "labels", FIRST_EXPORTED)
        return buffer.rows.get(key) or buffer.put(
            {buffer.key: key, "retracted": False, **{n: session[n] for n in shared}}
        )

    def _of_epoch(self, table: str, event: SessionEvent) -> list[Row]:
        return [row for row in self.buffers[table].of_session(event.session) if row["epoch"] == event.epoch]

    def _turn(self, turn_id: str, event: ItemEvent | ResponseCompleted | TurnCompleted, session: Row) -> Row:
        row = self._row("turns", turn_id, session)
        row.setdefault("timeline", event.timeline)
        _widen(row, "started", min, event)
        return row

    def _add_item(self, event: ItemEvent, session: Row) -> None:
        if event.timeline == MAIN:
            note_item(session, event.item, event.typed, self._options.mask)
        if event.turn_id:
            self._turn(event.turn_id, event, session)
        if event.position is not None:
            row = self._row("items", item_key(event.epoch, event.timeline, event.position), session)
            for name in ("timeline", "position", "revision", "item_id", "call_id", "turn_id", "response_id", "origin"):
                row[name] = getattr(event, name)
            row |= item_columns(event, self._options.mask)
            _widen(row, "time", min, event)
            if not event.turn_id and self._repeats(session).merge_injected(row):
                return
        if call_id := call_key(event):
            self._note_call(self._row("tool_calls", call_id, session), event)

    def _repeats(self, session: Row) -> Repeats:
        return Repeats(self.buffers, session, self._options.other_folds)

    @staticmethod
    def _note_call(row: Row, event: ItemEvent) -> None:
        kind = str(event.item.get("type"))
        row["turn_id"] = row.get("turn_id") or event.turn_id
        if not kind.endswith("_output"):
            row["tool"] = tool_of_item(event.item)
        if kind.endswith("_output") or not event.call_id:
            row["outcome"] = row.get("outcome") or "answered"
        if event.turn_id and not event.revision:  # An injected call did not run at the time of its event.
            _time_call(row, event, has_ended=kind.endswith("_output"))

    def _show_call(self, event: Activity, session: Row) -> None:
        view = event.params["item"]
        row = self._row("tool_calls", view["id"], session)
        row["turn_id"] = row.get("turn_id") or _text(event.params.get("turnId"))
        row["tool"] = row.get("tool") or views.tool_name(view)
        if has_ended := event.method == methods.ITEM_COMPLETED:
            row["outcome"] = outcome_of(view)
            row["reported_ms"], row["exit_code"] = _number(view.get("durationMs")), _number(view.get("exitCode"))
        _time_call(row, event, has_ended=has_ended)

    def _add_response(self, event: ResponseCompleted, session: Row) -> None:
        self._turn(event.turn_id, event, session)
        if self._is_new_response(key := response_key(event)):
            row = self._row("responses", key, session)
            row |= _usage_columns(event, self._options.prices) | {
                name: getattr(event, name) for name in ("timeline", "turn_id", "response_id")
            }
        else:
            self._repeats(session).note_response(key, event.response_id)

    def _is_new_response(self, key: str) -> bool:
        return not any(
            each in self.buffers["responses"].rows or self._has_response(each) for each in (key, erased_key(key))
        )

    def _end_turn(self, event: TurnCompleted, session: Row) -> None:
        row, error, mask = self._turn(event.turn_id, event, session), event.error, self._options.mask
        row |= {"thread_id": event.thread_id, "status": event.status, "model": event.model}
        totals = [usage.total_tokens for usage in (event.usage, event.earlier_usage) if usage]
        row["total_tokens"] = _number(sum(totals)) if totals else None
        row["error_code"], row["error_message"] = error and error.code, mask and error and mask(error.message or "")
        row["ended"] = None  # A turn whose worker seemed dead can end a second time.
        _widen(row, "ended", min, event)
        row["duration_ms"] = _elapsed(row)
        if (repeats := self._repeats(session)).earlier:
            repeats.merge_turn(row)

    def _take_items(self, event: ItemsRetracted, start: int) -> list[Row]:
        own = self._of_epoch("items", event)
        taken = [row for row in own if row["timeline"] == event.timeline and row["position"] >= start]
        self.buffers["items"].remove(taken)
        return taken

    def _move(self, event: ItemsRetracted, move: Move) -> None:
        timeline, turns = move.target, set(event.turn_ids)
        for row in self._take_items(event, move.start):
            turns |= {row["turn_id"]} if self._is_of_another_epoch(row) else set()
            position = row["position"] + move.shift
            place = item_key(event.epoch, timeline, position)
            self.buffers["items"].put(row | {"place": place, "timeline": timeline, "position": position})
        for row in (row for table in ("turns", "responses") for row in self.buffers[table].of_session(event.session)):
            if row["turn_id"] in turns:
                row["timeline"] = timeline

    def _is_of_another_epoch(self, item: Row) -> bool:
        return bool(self.buffers["turns"].rows.get(item["turn_id"], item)["epoch"] != item["epoch"])

    def _retract(self, event: ItemsRetracted, cut: Cut) -> None:
        gone = self._take_items(event, cut.start)
        turns = set() if event.reason == "replaced" else {*event.turn_ids, *(row["turn_id"] for row in gone)} - {None}
        for row in (row for table in ("turns", "tool_calls") for row in self.buffers[table].of_session(event.session)):
            row["retracted"] |= row["turn_id"] in turns

    def _erase_calls(self, erasure: Erasure) -> None:
        """Erase the rows that come from `activity`. The others go when `items` announces the same erasure."""
        calls, sessions = self.buffers["tool_calls"], self.buffers["sessions"]
        session, epochs = erasure.session, self._covered_epochs(erasure)
        calls.remove([row for row in calls.of_session(session) if row["epoch"] in epochs])
        sessions.remove(
            [row for row in sessions.of_session(session) if row["epoch"] in epochs and row.get("echoes") is None]
        )

    def _covered_epochs(self, erasure: Erasure) -> set[str]:
        rows = [row for buffer in self.buffers.values() for row in buffer.of_session(erasure.session)]
        covered = {row["epoch"] for row in rows if erasure.covers(row["epoch"], row["labels"])}
        others = {row["epoch"] for row in rows} - covered
        return covered | {epoch for epoch in others if epoch in self.erased_by_label or self._was_erased(epoch)}

    def _erase(self, erasure: Erasure) -> None:
        (session, _, only), epochs = erasure, self._covered_epochs(erasure)
        self.erased_by_label |= epochs.difference(only.epochs) if only else set()
        for table, buffer in self.buffers.items():
            buffer.remove(rows := [row for row in buffer.of_session(session) if row["epoch"] in epochs])
            for row in rows if table == "responses" else ():
                self._keep_usage(row)

    def _keep_usage(self, response: Row) -> None:
        """Add what may stay of an erased session's response."""
        row = {name: response[name] for name in ("status", "model", "service_tier", "dollars", "price_list", *TOKENS)}
        row["time"] = response.get("time") and response["time"] // HOUR_MS * HOUR_MS
        row["labels"] = {key: value for key, value in response["labels"].items() if key in self._options.kept_labels}
        self.buffers["responses"].put(row | {"key": erased_key(response["key"]), "session": None, FIRST_EXPORTED: 0})


def item_key(epoch: str, timeline: str, position: int | None) -> str:
    return f"{epoch}/{timeline}/{position}"


def item_columns(event: ItemEvent, mask: Mask) -> Row:
    item = event.item
    described = {"type": _text(item.get("type")), "role": _text(item.get("role")), "bytes": len(encode(item))}
    return described | {"text": mask and mask(content_of(item))}


def _usage_columns(event: ResponseCompleted | ResponseMetered, prices: Prices) -> Row:
    row = {name: getattr(event, name) for name in ("status", "model", "service_tier")}
    _widen(row, "time", min, event)
    row |= {name: event.usage and _number(getattr(event.usage, name)) for name in TOKENS}
    return row | price_columns(row, prices)


def response_key(event: ResponseCompleted) -> str:
    return event.key or event.response_id


def call_key(event: ItemEvent) -> str | None:
    """Return the key of the item's call, if it is part of one. A tool that the provider runs has no call id."""
    return event.call_id or (event.item_id if str(event.item.get("type")).endswith("_call") else None)


def _widen(row: Row, column: str, choose: Callable[[int, int], int], event: SessionEvent) -> None:
    if (time_ms := event.time_ms) is not None and 0 <= time_ms < _LATEST_MS:
        row[column] = time_ms if row.get(column) is None else choose(row[column], time_ms)


def _time_call(row: Row, event: SessionEvent, *, has_ended: bool) -> None:
    _widen(row, "ended" if has_ended else "started", min, event)
    row["duration_ms"] = _elapsed(row) if row.get("reported_ms") is None else row["reported_ms"]


def _elapsed(row: Row) -> int | None:
    return None if None in (row.get("started"), row.get("ended")) else max(int(row["ended"] - row["started"]), 0)


def tool_of_item(call: dict[str, Any]) -> str:
    return _text(call.get("name")) or str(call.get("type")).removesuffix("_call")


def outcome_of(view: dict[str, Any]) -> str:
    return "failed" if view.get("success") is False else _text(view.get("status")) or "completed"


def content_of(item: dict[str, Any]) -> str:
    parts = (item.get(name) for name in ("content", "summary", "arguments", "input", "output", "action"))
    return "\n".join(filter(None, (encode(part).decode() if type(part) is dict else text_of(part) for part in parts)))


def _text(value: Any) -> str | None:
    return value if type(value) is str else None


def _number(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 2**63 else None
