"""Writes a transcript as JSON or Markdown. In Markdown, all that was said is quoted as code, so none is markup."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal

from itemfold.cache.activity import text_at
from itemfold.cache.transcript.conversation import TranscriptBuilder
from itemfold.cache.transcript.model import Entry, Gap, Spending, Turn
from itemfold.pricing.total import in_dollars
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
    views.EDIT: ("Edit", "output"),
    views.GOAL: ("Goal", "objective"),
    views.TODO_LIST: ("Plan", "explanation", "plan"),
    views.AGENT_CALL: ("Sub-agent", "prompt", "contentItems"),
    views.SUB_AGENT: ("Sub-agent", "agentPath"),
    views.REVIEW_ENTERED: ("Review", "review"),
    views.REVIEW_EXITED: ("Review", "review"),
    "imageView": ("Image", "path"),
    "imageGeneration": ("Generated image", "revisedPrompt"),
    views.DYNAMIC_CALL: ("Tool call", "arguments", "contentItems"),
    views.MCP_CALL: ("Tool call", "arguments", "result", "error"),
    "webSearch": ("Web search", "query"),
    views.COMPACTION: ("Compaction",),
}
"""Each view's title, and the fields that follow it. Any other is shown whole."""
_CHANGES: dict[str | None, str] = {"add": "Add", "delete": "Delete"}
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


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
    if head.title or head.folder:
        yield " in ".join(map(_code, filter(None, (head.title, head.folder))))
    yield _usage(head.spending)
    if head.labels:
        yield " ".join(_code(f"{key}={value}") for key, value in head.labels.items())
    if head.requested_id:
        yield f"It asked for the id {_code(head.requested_id)}, which another owner had, so it was kept apart."
    for branch in head.timelines[1:]:
        about = " ".join(map(_code, filter(None, (branch.reason, branch.role, branch.name))))
        why = f". {branch.explanation}" if branch.explanation else ""
        yield f"- Timeline {_code(branch.timeline)}, from {_code(branch.parent or MAIN)}: {about}{why}"
    yield from map(_gap, head.gaps)
    for turn in builder.turns():
        where = "" if turn.timeline == MAIN else f", on {_code(turn.timeline)}"
        yield f"## {turn.number}. Turn {_code(turn.turn_id)}{where}" if turn.turn_id else f"## Outside a turn{where}"
        gaps = defaultdict(list)
        for gap in turn.gaps:
            gaps[gap.after].append(_gap(gap))
        yield from gaps[None]
        for entry in turn.entries:
            yield from _entry(entry)
            yield from gaps[entry.id]
        yield from _outcome(turn)


def _gap(gap: Gap) -> str:
    where = f", at line {gap.line} of {_code(gap.file)}" if gap.file else ""
    return f"> The history of {_code(gap.timeline)} is incomplete: {_code(gap.reason)}{where}."


def _entry(entry: Entry) -> Iterator[str]:
    view = entry.item
    title, *fields = _PARTS.get(str(view.get("type")), (None,))
    if view.get("type") == "reasoning" and not _text(view.get("summary")) and not entry.repairs:
        return
    title = "Typed command" if view.get("source") == views.TYPED else title
    notes = [_code(view["tool"])] if view.get("tool") else []
    notes += [] if entry.status == "completed" else [f"({entry.status})"]
    notes += [f"exit code {_code(view['exitCode'])}"] if view.get("exitCode") else []
    notes += [f"on {_code(timeline)}" for timeline in entry.timelines]
    yield " ".join([f"**{title or _code(view.get('type'))}**", *notes])
    for change, diff in zip(view["changes"] if entry.diffs else (), entry.diffs, strict=True):
        kind, target = (text_at(change, "kind", name) for name in ("type", "move_path"))
        moved = f", moved to {_code(target)}" if target else ""
        yield f"{_CHANGES.get(kind, 'Change')} {_code(text_at(change, 'path'))}{moved}"
        yield from [_fenced(diff, "diff")] if diff else ()
    yield from (_fenced(text) for value in (map(view.get, fields) if title else [view]) if (text := _text(value)))
    for request in entry.requests:
        reason = text_at(request.params, "reason") or text_at(request.params, "message")
        yield f"Asked{f' {_code(reason)}' if reason else ''}: {request.outcome or 'outcome not known'}."
    if entry.repairs:
        yield f"> A rebuilt history repairs this: {', '.join(map(_code, entry.repairs))}."


def _outcome(turn: Turn) -> Iterator[str]:
    if turn.error:
        yield _fenced(turn.error.message or turn.error.code or "")
    facts = [_code(fact) for fact in (turn.status, turn.model) if fact]
    facts += [f"{turn.usage.total_tokens:,} tokens"] if turn.usage else []
    if facts := facts + ([] if turn.dollars is None else [f"${in_dollars(turn.dollars, ())}"]):
        yield f"Outcome: {', '.join(facts)}."


def _usage(spending: Spending | None) -> str:
    if spending is None:
        return "Usage: not recorded."
    cost = "" if spending.dollars is None else f", ${in_dollars(spending.dollars, ())}"
    unpriced = f" No price is known for {', '.join(map(_code, spending.unpriced))}." if spending.unpriced else ""
    return f"Usage: {spending.usage.total_tokens:,} tokens{cost}.{unpriced}"


def _text(value: Any) -> str:
    match value:
        case None | str():
            return value or ""
        case list():
            return "\n".join(filter(None, map(_text, value)))
        case {"type": "text" | "inputText"}:
            return text_of([value])
        case {"type": "image" | "inputImage" | "localImage"}:
            return "(an image)"
        case {"step": str(step)}:
            return f"[{'x' if value.get('status') == 'completed' else ' '}] {step}"
        case {"content": list(content)}:
            return _text(content)
        case {"message": str(message)} if len(value) == 1:
            return message
    return encode(value).decode()


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _fenced(text: str, language: str = "text") -> str:
    plain = _COLOURS.sub("", text)
    lines = "\n".join(map(printable, plain.replace("\r\n", "\n").expandtabs(4).rstrip("\n").split("\n")))
    return f"{_ticks(lines, 3)}{language}\n{lines}\n{_ticks(lines, 3)}"


def _code(value: object) -> str:
    text = printable(str(value))
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"
