"""Builds a turn from its `activity`. The inspector's live.js does the same with the feed."""

from typing import Any

from itemfold.cache.activity import text_at
from itemfold.cache.transcript.model import Entry, Request, Turn
from itemfold.wire.codex import methods, views
from itemfold.wire.events import Activity

_MOST_PARTS = 1000


class TurnBuilder:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._entries: dict[str, Entry] = {}
        self._deltas: dict[str, dict[tuple[str, int | None], list[str]]] = {}
        """By item, field and part. They are joined once, since adding each to the text would copy all of it."""
        self.thread_id: str | None = None
        self.saw_start = False
        self.saw_content = False
        """A backfill shows compactions and some starts, and nothing that anybody said."""

    def take(self, event: Activity) -> None:
        method, params, turn = event.method, event.params, self._turn
        self.thread_id = self.thread_id or text_at(params, "threadId")
        if method == methods.TURN_STARTED:
            self.saw_start, turn.started_ms, turn.status = True, event.time_ms, "inProgress"
        elif method == methods.TURN_COMPLETED:
            self._end(event)
        elif method == methods.PLAN_UPDATED:
            turn.plan = params.get("plan")
        elif method in (methods.ITEM_STARTED, methods.ITEM_COMPLETED) and type(params.get("item")) is dict:
            self._take_view(params["item"], str(event.seq), done=method == methods.ITEM_COMPLETED)
        elif event.request_id is not None:
            self._take_request(event.request_id, method, params)
        elif (field := views.STREAMED_FIELDS.get(method)) and (item_id := text_at(params, "itemId")):
            self._take_delta(item_id, views.view_named_by(method), *field, params)

    def entries(self) -> list[Entry]:
        """Return the entries, each with all that has streamed into it."""
        while self._deltas:
            item_id, fields = self._deltas.popitem()
            for (field, index), deltas in fields.items():
                _append(self._entries[item_id].item, field, index, "".join(deltas))
        return list(self._entries.values())

    def _entry(self, item_id: str, view_type: str) -> Entry:
        self.saw_content = True
        return self._entries.setdefault(item_id, Entry({"type": view_type, "id": item_id}))

    def _take_view(self, view: dict[str, Any], unnamed: str, *, done: bool) -> None:
        entry = self._entries.setdefault(item_id := text_at(view, "id") or unnamed, Entry(view))
        if done or not entry.done:
            entry.item, entry.done = view, done
            self._deltas.pop(item_id, None)
        self.saw_content |= done and view.get("type") != views.COMPACTION
        for request in entry.requests if done else ():
            if request.method in methods.APPROVALS and request.outcome != "accepted":
                request.outcome = "declined" if view.get("status") == "declined" else "accepted"
            elif request.outcome == "waiting":
                request.outcome = None

    def _take_request(self, request_id: int, method: str, params: dict[str, Any]) -> None:
        item_id = text_at(params, "callId") or text_at(params, "itemId") or str(request_id)
        entry = self._entry(item_id, views.view_named_by(method))
        if method == methods.TOOL_CALL:
            entry.item = {name: params.get(name) for name in ("tool", "arguments")} | entry.item
        else:
            entry.requests.append(Request(request_id, method, params))

    def _take_delta(
        self, item_id: str, view_type: str, field: str, index_name: str | None, params: dict[str, Any]
    ) -> None:
        index = params.get(index_name, 0) if index_name else None
        is_valid = index_name is None or (type(index) is int and 0 <= index < _MOST_PARTS)
        if not self._entry(item_id, view_type).done and is_valid:
            self._deltas.setdefault(item_id, {}).setdefault((field, index), []).append(text_at(params, "delta") or "")

    def _end(self, event: Activity) -> None:
        self._turn.status, self._turn.ended_ms = text_at(event.params, "turn", "status"), event.time_ms
        for request in (request for entry in self._entries.values() for request in entry.requests):
            if request.outcome == "waiting":
                request.outcome = None


def _append(item: dict[str, Any], field: str, index: int | None, text: str) -> None:
    if index is None:
        item[field] = (text_at(item, field) or "") + text
    else:
        parts = [str(part) for part in item[field]] if type(item.get(field)) is list else []
        item[field] = parts = parts + [""] * (index + 1 - len(parts))
        parts[index] += text
