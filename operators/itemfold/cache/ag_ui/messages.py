"""Turns a transcript's entries into AG-UI's messages."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from itemfold.cache.activity import text_at
from itemfold.cache.transcript.model import Entry, Turn
from itemfold.wire.codex import views
from itemfold.wire.codex.context import text_of
from itemfold.wire.jsontext import encode

LONGEST_RESULT = 1_000_000
"""In characters. A result is one event, and the official client refuses one of 10 MiB."""
_ARGUMENTS = ("command", "cwd", "changes", "query", "path", "prompt", "revisedPrompt")


class Message(Struct, frozen=True):
    """A message, or a tool's call with its result. The `text` of a call is its arguments, and grows while `is_open`.

    `name` is a tool's, or an activity's type. `details` are an activity's content, or a result's metadata.
    """

    id: str
    role: Literal["user", "assistant", "reasoning", "tool", "activity"]
    text: str = ""
    is_open: bool = False
    name: str = ""
    result: str | None = None
    details: dict[str, Any] = {}

    def in_snapshot(self) -> list[dict[str, Any]]:
        if self.role == "activity":
            return [{"id": self.id, "role": self.role, "activityType": self.name, "content": self.details}]
        if self.role != "tool":
            return [{"id": self.id, "role": self.role, "content": self.text}]
        call = {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.text}}
        results = [] if self.result is None else [{"id": self.result_id, **self.as_result()}]
        return [{"id": self.id, "role": "assistant", "toolCalls": [call]}, *results]

    @property
    def result_id(self) -> str:
        return f"{self.id}:result"

    def as_result(self) -> dict[str, Any]:
        return {"role": "tool", "toolCallId": self.id, "content": self.result, "metadata": self.details}


def messages_of(turn: Turn) -> Iterator[Message]:
    for entry in turn.entries:
        if (message := _message(entry)).text or message.name:  # Most reasoning has no summary.
            yield message
        for request in entry.requests:
            asked = {"requestId": request.request_id, "callId": entry.id, "method": request.method}
            details = asked | {"params": request.params, "outcome": request.outcome}
            yield Message(f"{entry.id}:{request.request_id}", "activity", name="request", details=details)
    if turn.plan:
        yield Message(f"{turn.id}:plan", "activity", name=views.TODO_LIST, details={"plan": turn.plan})
    if error := turn.error:
        yield Message(
            f"{turn.id}:error", "activity", name="error", details={"code": error.code, "message": error.message}
        )


def _message(entry: Entry) -> Message:
    view, kind, is_open = entry.item, str(entry.item.get("type")), entry.status in ("running", "waiting")
    if kind == views.PROMPT:
        return Message(entry.id, "user", _text(view.get("content")), is_open)
    if kind in (views.ANSWER, "plan"):
        return Message(entry.id, "assistant", _text(view.get("text")), is_open)
    if kind == "reasoning":
        return Message(entry.id, "reasoning", _text(view.get("summary")) or _text(view.get("content")), is_open)
    details = {"status": entry.status} | ({"timelines": entry.timelines} if entry.timelines else {})
    if kind not in views.TOOLS | views.HOSTED_TOOLS:
        return Message(entry.id, "activity", name=kind, details=view | details)
    name = views.tool_name(view)
    if is_open and kind in views.HOSTED_TOOLS:  # Its arguments come with its end.
        return Message(entry.id, "tool", is_open=True, name=name)
    if is_open:
        return Message(entry.id, "tool", _arguments(view), name=name)
    exit_code = {} if view.get("exitCode") is None else {"exitCode": view["exitCode"]}
    return Message(entry.id, "tool", _arguments(view), name=name, result=_result(view), details=details | exit_code)


def _arguments(view: dict[str, Any]) -> str:
    if (given := view.get("arguments")) is None:
        given = {name: view[name] for name in _ARGUMENTS if view.get(name) is not None}
    return encode(given if type(given) is dict else {"input": given}).decode()


def _result(view: dict[str, Any]) -> str:
    mcp = view["result"].get("content") if type(view.get("result")) is dict else None
    outputs = view.get("aggregatedOutput"), view.get("output"), view.get("contentItems"), mcp
    text = next(filter(None, map(_text, outputs)), text_at(view, "error", "message") or "")
    return text if len(text) <= LONGEST_RESULT else f"{text[:LONGEST_RESULT]}\n[cut: the transcript has the rest]"


def _text(parts: Any) -> str:
    """Return a string, or join a list's parts. One that is no text, such as an image, is only named."""
    if type(parts) is not list:
        return text_of(parts)
    texts = (part if type(part) is str else text_at(part, "text") for part in parts)
    named = (f"[{text_at(part, 'type')}]" if text is None else text for part, text in zip(parts, texts, strict=True))
    return "\n\n".join(filter(None, named))
