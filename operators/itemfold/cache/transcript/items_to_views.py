"""Turns items into the views that Codex would have shown, for turns that have no `activity`."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from itemfold.cache.transcript.model import Entry
from itemfold.wire.codex import views
from itemfold.wire.codex.context import is_prompt, text_of
from itemfold.wire.jsontext import BadRecord, parse

_SHELLS = ("exec_command", "shell", "shell_command", "local_shell_call")


class StoredItem(NamedTuple):
    item: dict[str, Any]
    item_id: str
    call_id: str | None
    typed: bool


def items_to_views(items: Iterable[StoredItem], *, is_part: bool = False) -> list[Entry]:
    """Return the items' views. In a part of a turn, an output whose call is in another part stands alone."""
    entries, calls = [], dict[str | None, Entry]()
    for item, item_id, call_id, typed in items:
        if str(item.get("type")).endswith("_output"):
            if is_part and call_id not in calls:
                entries.append(calls.setdefault(call_id, Entry({"id": item_id} | _call("earlier call", None))))
            if call := calls.get(call_id):
                _answer(call, text_of(item.get("output")))
        elif view := _view(item, typed):
            entries.append(Entry({"id": call_id or item_id} | view, done=call_id is None))
            if call_id:
                calls[call_id] = entries[-1]
    return entries


def _view(item: dict[str, Any], typed: bool) -> dict[str, Any] | None:
    kind = str(item.get("type"))
    if typed or is_prompt(item):
        parts = item["content"] if type(item.get("content")) is list else [{"text": item.get("content")}]
        return {"type": views.PROMPT, "content": [_input(part) for part in parts if type(part) is dict]}
    if item.get("role") == "assistant" or kind == "agent_message":
        return {"type": views.ANSWER, "text": text_of(item.get("content"))}
    if kind == "reasoning" and type(item.get("summary")) is list:
        return {"type": "reasoning", "summary": [text_of([part]) for part in item["summary"]]}
    return _call(str(item.get("name") or kind), _arguments(item)) if kind.endswith("_call") else None


def _input(part: dict[str, Any]) -> dict[str, Any]:
    if "image_url" in part:
        return {"type": "image", "url": part["image_url"]}
    return {"type": "text", "text": text_of([part])}


def _arguments(call: dict[str, Any]) -> Any:
    if type(arguments := call.get("arguments")) is str:
        with suppress(BadRecord):
            return parse(arguments.encode())
    return call.get("input", call.get("action")) if arguments is None else arguments


def _call(tool: str, arguments: Any) -> dict[str, Any]:
    named = arguments if type(arguments) is dict else {}
    if tool in _SHELLS and (command := named.get("cmd") or named.get("command")):
        return {"type": views.COMMAND, "command": shlex.join(map(str, command)) if type(command) is list else command}
    if tool == "apply_patch":
        return {"type": "fileChange", "changes": [{"diff": named.get("input", arguments)}]}
    if tool == "web_search_call":
        return {"type": "webSearch", "query": named.get("query"), "action": arguments}
    return {"type": views.DYNAMIC_CALL, "tool": tool, "arguments": arguments}


def _answer(call: Entry, text: str) -> None:
    call.done, view = True, call.item
    if view["type"] == views.COMMAND:
        view["aggregatedOutput"] = view.get("aggregatedOutput", "") + text
    else:
        view.setdefault("contentItems", []).append({"type": "inputText", "text": text})
