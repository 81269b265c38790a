"""Turns items into the views that Codex would have shown of them."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from itemfold.cache.transcript.model import Entry
from itemfold.wire.codex import views
from itemfold.wire.codex.context import is_prompt, text_of
from itemfold.wire.codex.patches import changes_in_command, changes_in_patch
from itemfold.wire.codex.tool_outputs import CommandOutput, command_output
from itemfold.wire.codex.user_messages import IMAGE_WRAPPER, objective_in, typed_command_in
from itemfold.wire.jsontext import BadRecord, parse

_SHELLS = ("exec_command", "shell", "shell_command", "local_shell_call", "container.exec")
_AGENT_TOOLS = (
    "spawn_agent",
    "send_input",
    "send_message",
    "followup_task",
    "resume_agent",
    "wait_agent",
    "close_agent",
)
_STDIN = "write_stdin"


class StoredItem(NamedTuple):
    item: dict[str, Any]
    item_id: str
    call_id: str | None
    typed: bool


def items_to_views(items: Iterable[StoredItem], *, is_part: bool = False) -> list[Entry]:
    """Return the items' views. In a part of a turn, an output whose call is in another part stands alone."""
    entries, calls, processes = [], dict[str | None, Entry](), dict[int, Entry]()
    for item, item_id, call_id, typed in items:
        if str(item.get("type")).endswith("_output"):
            if is_part and call_id not in calls:
                entries.append(
                    calls.setdefault(call_id, Entry({"id": item_id} | _call("earlier call", None), id=item_id))
                )
            if call := calls.get(call_id):
                _answer(call, item.get("output"), processes)
        elif view := _view(item, typed):
            entry = Entry({"id": call_id or item_id} | view, done=call_id is None, id=call_id or item_id)
            if is_poll(view) and (command := _addressee(view, processes)):
                entry = command
            else:
                entries.append(entry)
            if call_id:
                calls[call_id] = entry
    return entries


def is_poll(view: dict[str, Any]) -> bool:
    """Return whether a call only asks for more of a running command's output."""
    return view.get("tool") == _STDIN and type(view.get("arguments")) is dict and not view["arguments"].get("chars")


def _addressee(view: dict[str, Any], processes: dict[int, Entry]) -> Entry | None:
    process = view["arguments"].get("session_id") if type(view.get("arguments")) is dict else None
    return processes.get(process) if type(process) is int else None


def _view(item: dict[str, Any], typed: bool) -> dict[str, Any] | None:
    kind = str(item.get("type"))
    if typed or is_prompt(item):
        parts = item["content"] if type(item.get("content")) is list else [{"text": item.get("content")}]
        inputs = (_input(part) for part in parts if type(part) is dict)
        return {"type": views.PROMPT, "content": [p for p in inputs if not IMAGE_WRAPPER.fullmatch(p.get("text", ""))]}
    if item.get("role") == "user":
        return _note(text_of(item.get("content")))
    if item.get("role") == "assistant" or kind == "agent_message":
        return {"type": views.ANSWER, "text": text_of(item.get("content"))}
    if kind == "reasoning" and type(item.get("summary")) is list:
        return {"type": "reasoning", "summary": [text_of([part]) for part in item["summary"]]}
    if kind == "image_generation_call":
        return {"type": "imageGeneration", "revisedPrompt": item.get("revised_prompt"), "result": item.get("result")}
    return _call(str(item.get("name") or kind), _arguments(item)) if kind.endswith("_call") else None


def _note(text: str) -> dict[str, Any] | None:
    if typed := typed_command_in(text):
        view = {"type": views.COMMAND, "command": typed[0], "source": views.TYPED}
        _add_output(view, command_output(typed[1]))
        return view
    return {"type": views.GOAL, "objective": objective} if (objective := objective_in(text)) else None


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
        return _command(command)
    if tool == "apply_patch" and (changes := changes_in_patch(text_of(named.get("input", arguments)))):
        return {"type": views.EDIT, "changes": changes}
    if tool == "web_search_call":
        return {"type": "webSearch", "query": named.get("query") or named.get("url"), "action": arguments}
    if tool == "update_plan" and type(named.get("plan")) is list:
        return {"type": views.TODO_LIST, "plan": named["plan"], "explanation": named.get("explanation")}
    if tool == "view_image" and "path" in named:
        return {"type": "imageView", "path": named["path"]}
    if tool in _AGENT_TOOLS:
        return {"type": views.AGENT_CALL, "tool": tool, "prompt": named.get("message"), "arguments": arguments}
    return {"type": views.DYNAMIC_CALL, "tool": tool, "arguments": arguments}


def _command(command: Any) -> dict[str, Any]:
    words = [str(word) for word in command] if type(command) is list else None
    match words:
        case [_, "-c" | "-lc", script]:
            pass
        case _:
            script = " ".join(words) if words else str(command)
    if changes := changes_in_command(script):
        return {"type": views.EDIT, "changes": changes}
    return {"type": views.COMMAND, "command": shlex.join(words) if words else script}


def _answer(call: Entry, output: Any, processes: dict[int, Entry]) -> None:
    call.done, view = True, call.item
    if view["type"] in (views.COMMAND, views.EDIT):
        _add_output(view, result := command_output(text_of(output)))
        if result.process is not None:
            call.done, processes[result.process] = False, call
        return
    if view.get("tool") == _STDIN:
        output = (result := command_output(text_of(output))).text
        if (command := _addressee(view, processes)) and result.exit_code is not None:
            command.done = True
            _add_output(command.item, result._replace(text=""))
    elif view["type"] == views.TODO_LIST:
        return
    for part in output if type(output) is list else [{"text": output}]:
        image = part.get("image_url") if type(part) is dict else None
        content = {"type": "inputImage", "imageUrl": image} if image else {"type": "inputText", "text": text_of([part])}
        view.setdefault("contentItems", []).append(content)


def _add_output(view: dict[str, Any], result: CommandOutput) -> None:
    field = "output" if view["type"] == views.EDIT else "aggregatedOutput"
    view[field], view["status"] = view.get(field, "") + result.text, result.status or "inProgress"
    if result.exit_code is not None:
        view["exitCode"] = result.exit_code
