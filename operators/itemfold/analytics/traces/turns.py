"""Gathers what `items` and `activity` say of one turn into spans. The two may interleave in any way. It does no I/O."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, field

from itemfold.analytics.batch import call_key, content_of, is_about_a_call, outcome_of, tool_of_item
from itemfold.analytics.masking import Mask
from itemfold.wire.codex import methods, views
from itemfold.wire.codex.context import is_prompt, text_of
from itemfold.wire.codex.tool_outputs import command_output
from itemfold.wire.events import Activity, ItemEvent, ResponseCompleted, SessionEvent, TurnCompleted, Usage
from itemfold.wire.jsontext import encode

METHODS = (methods.TURN_STARTED, methods.TURN_COMPLETED, methods.ITEM_STARTED, methods.ITEM_COMPLETED)
MOST_CHARACTERS, MOST_PARTS = 16_000, 20
"""Limits on a text, and on a span's inputs or outputs. A receiver refuses a request that is too large."""
_LATEST_MS = 2**63 // 10**6
_ARGUMENTS = ("command", "arguments", "changes", "query", "prompt", "path")
_RESULTS = ("aggregatedOutput", "result", "contentItems", "error")

Part = tuple[str, dict[str, str]]
"""A role, and a part of a message as the GenAI conventions have it."""


class Span(Struct, omit_defaults=True):
    operation: Literal["invoke_agent", "chat", "execute_tool"]
    name: str | None = None
    """The model's or the tool's."""
    started: int | None = None
    ended: int | None = None
    status: str | None = None
    """None until it has ended."""
    error: str | None = None
    exit_code: int | None = None
    was_shown: bool = False
    """`activity` has reported the call's end. Its status then takes precedence over what `items` suggests."""
    shown_on: str | None = None
    """The timeline that `activity` gave a call."""
    response_id: str | None = None
    """For a tool call, the id of the response that made it."""
    usage: Usage | None = None
    tier: str | None = None
    priced_at: int | None = None
    inputs: list[Part] = []
    outputs: list[Part] = []


class Turn(Struct, omit_defaults=True):
    id: str
    own: Span = field(default_factory=lambda: Span("invoke_agent"))
    spans: dict[str, Span] = {}
    """The unsent spans of its model calls and tools, by public id."""
    sent: set[str] = set()
    timeline: str | None = None
    seq: int = -1
    item_ms: int | None = None
    """The time of its latest item, after which the next model call begins."""
    last_ms: int | None = None
    unread: list[Part] = []
    """The messages since the last model call, which are the input of the next."""
    has_activity_ended: bool = False
    repeats: set[str] = set()
    """The responses that another turn had first."""

    def note(self, event: SessionEvent, mask: Mask) -> None:
        """Take an event of this turn. With no `mask`, none of its text is kept."""
        at = event.time_ms if event.time_ms is not None and 0 <= event.time_ms < _LATEST_MS else None
        if isinstance(event, Activity):
            if event.method == methods.TURN_STARTED:
                self.timeline = self.timeline or event.timeline
            self.has_activity_ended |= event.method == methods.TURN_COMPLETED
            if is_about_a_call(event):
                self._show_call(event, at, mask)
        elif isinstance(event, ItemEvent | ResponseCompleted | TurnCompleted) and event.seq > self.seq:
            self.seq, self.timeline = event.seq, event.timeline
            if isinstance(event, ItemEvent):
                self._add_item(event, at, mask)
            elif isinstance(event, ResponseCompleted):
                span = self._model_call(event.response_id, at)
                span.name, span.status = event.model, event.status
                span.usage, span.tier, span.priced_at = event.usage, event.service_tier, at
                span.ended = span.ended or at  # A rollout tells of the end only after some of the tools have run.
            else:
                own = self._span(self.id, "invoke_agent")
                own.name, own.status, own.ended = event.model, event.status or "ended", at
                own.error = event.error.code if event.error else None
        self.own.started, self.last_ms = _pick(min, self.own.started, at), _pick(max, self.last_ms, at)

    def mark_sent(self) -> None:
        """Keep the ids of the spans, and forget the rest."""
        self.sent |= {self.id, *self.spans}
        self.own, self.spans, self.unread = Span("invoke_agent", started=self.own.started), {}, []

    def _span(self, public_id: str, operation: Literal["invoke_agent", "chat", "execute_tool"]) -> Span:
        if public_id in self.sent:  # A span cannot be changed once it is sent.
            return Span(operation)
        return self.own if public_id == self.id else self.spans.setdefault(public_id, Span(operation))

    def _model_call(self, response_id: str, at: int | None) -> Span:
        span = self._span(response_id, "chat")
        if span.started is None:
            span.started, span.inputs, self.unread = _pick(min, self.item_ms, at), self.unread, []
        return span

    def _add_item(self, event: ItemEvent, at: int | None, mask: Mask) -> None:
        item, call_id, kind = event.item, call_key(event), str(event.item.get("type"))
        is_output = kind.endswith("_output")
        parts = (
            [_part(event, _cut(mask(text)))]
            if mask and event.item_class != "context" and (text := content_of(item))
            else []
        )
        if event.revision and not (call_id and is_output):
            return
        if event.response_id and not is_output:
            span = self._model_call(event.response_id, at)
            span.outputs, span.ended = [*span.outputs, *parts][-MOST_PARTS:], at
        else:
            self.unread = [*self.unread, *parts][-MOST_PARTS:]
        own = self._span(self.id, "invoke_agent")
        if event.typed or is_prompt(item):
            own.inputs = [*own.inputs, *parts][:MOST_PARTS]
        elif item.get("role") == "assistant":
            own.outputs = parts
        if call_id and is_output:
            self._answer_call(self._span(call_id, "execute_tool"), item, parts, at)
        elif call_id:
            call = self._span(call_id, "execute_tool")
            call.name, call.response_id, call.inputs = tool_of_item(item), event.response_id, parts
            call.started = _pick(min, call.started, at)
            if not event.call_id:  # A tool that the provider runs has no output, and its item comes when it is over.
                self._answer_call(call, {}, [], at)
        self.item_ms = at

    @staticmethod
    def _answer_call(call: Span, item: dict[str, Any], parts: list[Part], at: int | None) -> None:
        call.outputs = parts or call.outputs
        if not call.was_shown:
            call.exit_code = command_output(text_of(item.get("output"))).exit_code
            call.status, call.ended = "failed" if call.exit_code else "completed", _pick(min, call.ended, at)

    def _show_call(self, event: Activity, at: int | None, mask: Mask) -> None:
        """Take a call as Codex showed it. The commands of a script in code mode appear only in `activity`."""
        view = event.params["item"]
        call = self._span(view["id"], "execute_tool")
        call.shown_on = event.timeline
        call.name, call.started = call.name or views.tool_name(view), _pick(min, call.started, at)
        call.inputs = call.inputs or _shown(view, _ARGUMENTS, "arguments", mask)
        if event.method == methods.ITEM_COMPLETED:
            code, took = view.get("exitCode"), view.get("durationMs")
            call.was_shown, call.status, call.ended = True, outcome_of(view), at
            call.exit_code = code if type(code) is int and abs(code) < 2**63 else None
            call.outputs = call.outputs or _shown(view, _RESULTS, "response", mask)
            if at and type(took) is int and 0 < took < at:
                call.started = _pick(min, call.started, at - took)


def turn_id_of(event: SessionEvent) -> str | None:
    if isinstance(event, Activity) and event.method in METHODS:
        turn = event.params.get("turn")
        found = turn.get("id") if type(turn) is dict else event.params.get("turnId")
        return found if type(found) is str else None
    return event.turn_id if isinstance(event, ItemEvent | ResponseCompleted | TurnCompleted) else None


def _part(event: ItemEvent, text: str) -> Part:
    item, call_id, kind = event.item, call_key(event), str(event.item.get("type"))
    if call_id and kind.endswith("_output"):
        return "tool", {"type": "tool_call_response", "id": call_id, "response": text}
    if call_id:
        return "assistant", {"type": "tool_call", "id": call_id, "name": tool_of_item(item), "arguments": text}
    role = {"user": "user", "developer": "system", "system": "system"}.get(str(item.get("role")), "assistant")
    return role, {"type": "reasoning" if kind == "reasoning" else "text", "content": text}


def _shown(view: dict[str, Any], names: tuple[str, ...], key: str, mask: Mask) -> list[Part]:
    if not (mask and (value := next(filter(None, map(view.get, names)), None))):
        return []
    return [("tool", {key: _cut(mask(text_of(value) or encode(value).decode()))})]


def _cut(text: str) -> str:
    return text if len(text) <= MOST_CHARACTERS else text[:MOST_CHARACTERS] + "…"


def _pick(choose: Callable[[int, int], int], one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else choose(one, other)
