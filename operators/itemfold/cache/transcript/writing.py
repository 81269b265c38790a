"""A transcript as JSON or Markdown. In Markdown, all that anybody said is in code, so none of it is markup."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from itemfold.cache.transcript.conversation import TranscriptBuilder
from itemfold.cache.transcript.model import Entry, Turn
from itemfold.wire.codex import views
from itemfold.wire.codex.context import text_of
from itemfold.wire.events import MAIN
from itemfold.wire.jsontext import encode
from itemfold.wire.printing import printable

Format = Literal["json", "markdown"]
Write = Callable[[bytes], object]

_PARTS = {
    views.PROMPT: ("Prompt", "content"),
    views.ANSWER: ("Answer", "text"),
    "reasoning": ("Reasoning", "summary"),
    "plan": ("Plan", "text"),
    views.COMMAND: ("Command", "command", "aggregatedOutput"),
    "fileChange": ("Edit", "changes"),
    views.DYNAMIC_CALL: ("Tool call", "arguments", "contentItems"),
    views.MCP_CALL: ("Tool call", "arguments", "result", "error"),
    "webSearch": ("Web search", "query"),
    views.COMPACTION: ("Compaction",),
}
"""Each view's title, and the fields that follow it. Any other is shown whole."""


def write_transcript(builder: TranscriptBuilder, wanted: Format, write: Write) -> None:
    if wanted == "markdown":
        for block in _blocks(builder):
            write(f"{block}\n\n".encode())
        return
    write(encode(builder.head).removesuffix(b"]}"))
    for index, turn in enumerate(builder.turns()):
        write(b"," if index else b"")
        write(encode(turn))
    write(b"]}")


def _blocks(builder: TranscriptBuilder) -> Iterator[str]:
    head = builder.head
    yield f"# Session {_code(head.session)}"
    if head.labels:
        yield " ".join(_code(f"{key}={value}") for key, value in head.labels.items())
    if head.requested_id:
        yield f"It asked for the id {_code(head.requested_id)}, which another owner had, so it was kept apart."
    for branch in head.timelines[1:]:
        about = " ".join(map(_code, filter(None, (branch.reason, branch.role, branch.name))))
        why = f". {branch.explanation}" if branch.explanation else ""
        yield f"- Timeline {_code(branch.timeline)}, from {_code(branch.parent or MAIN)}: {about}{why}"
    for number, turn in enumerate(builder.turns(), 1):
        where = "" if turn.timeline == MAIN else f", on {_code(turn.timeline)}"
        yield (
            f"## {number}. Turn {_code(turn.turn_id)}{where}" if turn.turn_id else f"## {number}. Outside a turn{where}"
        )
        for entry in turn.entries:
            yield from _entry(entry)
        yield from _outcome(turn)


def _entry(entry: Entry) -> Iterator[str]:
    view = entry.item
    title, *fields = _PARTS.get(str(view.get("type")), (None,))
    notes = [_code(view[name]) for name in ("tool", "status") if view.get(name)]
    notes += [f"exit code {_code(view['exitCode'])}"] if view.get("exitCode") else []
    yield " ".join([f"**{title or _code(view.get('type'))}**", *notes, *([] if entry.done else ["(unfinished)"])])
    yield from (_fenced(text) for value in (map(view.get, fields) if title else [view]) if (text := _text(value)))
    for request in entry.requests:
        reason = f" {_code(request.params['reason'])}" if request.params.get("reason") else ""
        yield f"Asked{reason}: {request.outcome or 'outcome not known'}."


def _outcome(turn: Turn) -> Iterator[str]:
    if turn.error:
        yield _fenced(turn.error.message or turn.error.code or "")
    facts = [_code(fact) for fact in (turn.status, turn.model) if fact]
    if facts := facts + ([f"{turn.usage.total_tokens:,} tokens"] if turn.usage else []):
        yield f"Outcome: {', '.join(facts)}."


def _text(value: Any) -> str:
    match value:
        case None | str():
            return value or ""
        case list():
            return "\n".join(filter(None, map(_text, value)))
        case {"type": "text" | "inputText"}:
            return text_of([value])
        case {"type": "image" | "inputImage"}:
            return "(an image)"
        case {"diff": diff}:
            return _text([value.get("path"), diff])
    return encode(value).decode()


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _fenced(text: str) -> str:
    lines = "\n".join(map(printable, text.replace("\r\n", "\n").expandtabs(4).rstrip("\n").split("\n")))
    return f"{_ticks(text, 3)}text\n{lines}\n{_ticks(text, 3)}"


def _code(value: object) -> str:
    text = printable(str(value))
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"
