"""Builds a turn from its `activity`."""

from typing import Any

from itemfold.cache.activity import text_at
from itemfold.cache.transcript.model import Entry, Request, Turn
from itemfold.wire.codex import methods, views
from itemfold.wire.events import Activity

_MOST_PARTS = 1000
_IN_A_BACKFILL = (views.COMPACTION, views.COMMAND, views.EDIT, views.MCP_CALL)
_OPEN = ("waiting", "answered", None)
_REFUSED_MCP_CALL = ("user rejected", "user cancelled")


class TurnBuilder:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._entries: dict[str, Entry] = {}
        self._deltas: dict[str, dict[tuple[str, int | None], list[str]]] = {}
        """The deltas by item, field and part. They are joined once, as adding each to the text would copy all of it."""
        self._asked: dict[object, tuple[Entry, Request]] = {}
        self.thread_id: str | None = None
        self.timeline: str | None = None
        self.saw_start = self.saw_end = False
        self.saw_content = False
        """Whether the turn was seen live. A backfill has views only of compactions and of what scripts ran."""

    def take(self, event: Activity) -> None:
        method, params, turn = event.method, event.params, self._turn
        self.thread_id = self.thread_id or text_at(params, "threadId")
        self.timeline = self.timeline or event.timeline
        if method == methods.TURN_STARTED:
            self.saw_start, turn.started_ms, turn.status = True, event.time_ms, "inProgress"
        elif method == methods.TURN_COMPLETED:
            self._end(event)
        elif method == methods.PLAN_UPDATED:
            turn.plan = params.get("plan")
        elif method in (methods.ITEM_STARTED, methods.ITEM_COMPLETED) and type(params.get("item")) is dict:
            self._take_view(params["item"], str(event.seq), done=method == methods.ITEM_COMPLETED)
        elif method == methods.REQUEST_RESOLVED:
            self._take_answer(params.get("requestId"))
        elif event.request_id is not None:
            self._take_request(event.request_id, method, params)
        elif (field := views.STREAMED_FIELDS.get(method)) and (item_id := text_at(params, "itemId")):
            self._take_delta(item_id, views.view_named_by(method), *field, params)
        if methods.is_fragment(method) and (entry := self._entries.get(text_at(params, "itemId") or "")):
            _note_progress(entry, method)

    def entries(self) -> list[Entry]:
        """Return the entries, each with all that has streamed into it."""
        while self._deltas:
            item_id, fields = self._deltas.popitem()
            for (field, index), deltas in fields.items():
                _append(self._entries[item_id].item, field, index, "".join(deltas))
        return list(self._entries.values())

    def _entry(self, item_id: str, view_type: str) -> Entry:
        self.saw_content = True
        return self._entries.setdefault(item_id, Entry({"type": view_type, "id": item_id}, id=item_id))

    def _take_view(self, view: dict[str, Any], unnamed: str, *, done: bool) -> None:
        item_id = text_at(view, "id") or f"activity-{unnamed}"
        entry = self._entries.setdefault(item_id, Entry(view, id=item_id))
        if done or not entry.done:
            entry.item, entry.done = view, done
            self._deltas.pop(item_id, None)
        self.saw_content |= done and view.get("type") not in _IN_A_BACKFILL
        refused = (text_at(view, "error", "message") or "").startswith(_REFUSED_MCP_CALL)
        for request in (each for each in entry.requests if done and each.outcome in _OPEN):
            if not _is_approval(request):
                request.outcome = "answered" if self._turn.ended_ms is None else request.outcome
            elif request is entry.requests[-1] and (refused or view.get("status") == "declined"):
                request.outcome = "declined"
            elif request.outcome == "answered" or view.get("status") != "failed" or _has_run(view):
                request.outcome = "accepted"
            else:
                request.outcome = None

    def _take_request(self, request_id: int, method: str, params: dict[str, Any]) -> None:
        item_id = text_at(params, "callId") or text_at(params, "itemId") or str(request_id)
        entry = self._entry(item_id, views.view_named_by(method))
        if method == methods.TOOL_CALL:
            entry.item = {name: params.get(name) for name in ("tool", "arguments")} | entry.item
        else:
            entry.requests.append(request := Request(request_id, method, params))
            self._asked[request_id] = entry, request

    def _take_answer(self, request_id: object) -> None:
        if type(request_id) is int and request_id in self._asked:
            entry, request = self._asked[request_id]
            request.outcome = "answered" if request.outcome == "waiting" else request.outcome
            entry.done |= entry.item.get("type") not in views.TOOLS  # A question has no result but its answer.

    def _take_delta(
        self, item_id: str, view_type: str, field: str, index_name: str | None, params: dict[str, Any]
    ) -> None:
        index = params.get(index_name, 0) if index_name else None
        is_valid = index_name is None or (type(index) is int and 0 <= index < _MOST_PARTS)
        if not self._entry(item_id, view_type).done and is_valid:
            self._deltas.setdefault(item_id, {}).setdefault((field, index), []).append(text_at(params, "delta") or "")

    def _end(self, event: Activity) -> None:
        self.saw_end = True
        self._turn.status, self._turn.ended_ms = text_at(event.params, "turn", "status"), event.time_ms


def _is_approval(request: Request) -> bool:
    return request.method in methods.APPROVALS or (
        request.method == methods.ELICITATION and text_at(request.params, "_meta", "codex_approval_kind") is not None
    )


def _has_run(view: dict[str, Any]) -> bool:
    return view.get("exitCode") is not None or view.get("result") is not None


def _note_progress(entry: Entry, method: str) -> None:
    """Take a command's output or a tool's progress for the sign that its approval was given."""
    for request in entry.requests if method.endswith(("/outputDelta", "/progress")) else ():
        if _is_approval(request) and request.outcome in _OPEN:
            request.outcome = "accepted"


def _append(item: dict[str, Any], field: str, index: int | None, text: str) -> None:
    if index is None:
        item[field] = (text_at(item, field) or "") + text
    else:
        parts = [str(part) for part in item[field]] if type(item.get(field)) is list else []
        item[field] = parts = parts + [""] * (index + 1 - len(parts))
        parts[index] += text
