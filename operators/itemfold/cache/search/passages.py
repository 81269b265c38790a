"""Reads what can be searched in an epoch: its prompts, answers, commands, other calls and names of files."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import Struct

from itemfold.cache.activity import ActivityLog, text_at
from itemfold.cache.migrations import is_stored_context
from itemfold.cache.transcript.items_to_views import StoredItem, is_poll, items_to_views
from itemfold.cache.transcript.model import Turn
from itemfold.cache.transcript.turn_builder import TurnBuilder
from itemfold.wire.codex import views
from itemfold.wire.events import MAIN
from itemfold.wire.jsontext import decode_object

Kind = Literal["prompt", "answer", "command", "file", "call"]
Resolve = Callable[[Any], Any]
"""Replaces the references in a value with their blobs."""

MAX_CHARACTERS = 4_000_000
"""How much of one item is searched."""

_SEARCHED: dict[str, tuple[Kind, tuple[str, ...]]] = {
    views.PROMPT: ("prompt", ("content",)),
    views.ANSWER: ("answer", ("text",)),
    views.REVIEW_EXITED: ("answer", ("review",)),
    "plan": ("answer", ("text",)),
    views.COMMAND: ("command", ("command",)),
    views.GOAL: ("prompt", ("objective",)),
    views.TODO_LIST: ("call", ("plan", "explanation")),
    "imageGeneration": ("call", ("revisedPrompt",)),
    views.EDIT: ("file", ("changes",)),
    "imageView": ("file", ("path",)),
    views.DYNAMIC_CALL: ("call", ("tool", "arguments")),
    views.MCP_CALL: ("call", ("tool", "arguments")),
    views.AGENT_CALL: ("call", ("prompt",)),
    "webSearch": ("call", ("query",)),
}
_ESCAPE = re.compile(r"""\\(?:[nrt]|u((?![dD][89a-fA-F])[0-9a-fA-F]{4})|([\\"'`]))""")
_OWN_ITEMS = """
SELECT name, turn_id, body, blobs, item_id, call_id, typed
FROM timelines JOIN places ON places.timeline = timelines.id JOIN items ON items.id = item
WHERE epoch = ? AND position >= 0 ORDER BY timelines.id, position
"""


class Passage(Struct, array_like=True):
    timeline: str
    turn_id: str | None
    item_id: str | None
    kind: Kind
    text: str


def read_passages(database: sqlite3.Connection, epoch: int, resolve: Resolve) -> list[Passage]:
    """Return an epoch's passages. Both topics count, as each has some that the other lacks."""
    passages: dict[tuple[str | None, str], Passage] = {}
    for each in _of_items(database, epoch, resolve):
        passages.setdefault((each.turn_id, each.text), each)
    for each in _of_activity(database, epoch, resolve):
        passages.setdefault((each.turn_id, each.text), each).item_id = each.item_id  # The one in the transcript.
    return [each for each in passages.values() if each.text]


def _of_items(database: sqlite3.Connection, epoch: int, resolve: Resolve) -> Iterator[Passage]:
    for timeline, turn_id, body, has_blobs, item_id, call_id, typed in database.execute(_OWN_ITEMS, (epoch,)):
        item = decode_object(body)
        if str(item.get("type")).endswith(("_output", "reasoning")) or is_stored_context(item, typed):
            continue
        if type(item.get("content")) is list:
            item["content"] = [part for part in item["content"] if text_at(part, "text")]
        item = resolve(item) if has_blobs else item
        for entry in items_to_views([StoredItem(item, item_id, call_id, typed)]):
            yield from _of_view(entry.item, timeline, turn_id)


def _of_activity(database: sqlite3.Connection, epoch: int, resolve: Resolve) -> Iterator[Passage]:
    log, names = ActivityLog(database), database.execute("SELECT session, name FROM epochs WHERE id = ?", (epoch,))
    if not (stream := log.stream(*names.fetchone())):
        return
    branches = {each for (each,) in database.execute("SELECT name FROM timelines WHERE epoch = ?", (epoch,))}
    for turn_id in log.turns(stream):
        query = "SELECT timeline, reverted FROM turns WHERE epoch = ? AND turn_id = ?"
        timeline, is_reverted = database.execute(query, (epoch, turn_id)).fetchone() or (None, False)
        turn, has_blobs = TurnBuilder(Turn(turn_id=turn_id, timeline=MAIN)), False
        for event in () if is_reverted else log.of_turn(stream, turn_id):
            turn.take(event)
            has_blobs |= bool(event.blobs)
        timeline = timeline or (turn.thread_id if turn.thread_id and turn.thread_id in branches else MAIN)
        for entry in turn.entries():
            yield from _of_view(entry.item, timeline, turn_id, resolve if has_blobs else None)


def _of_view(
    view: dict[str, Any], timeline: str, turn_id: str | None, resolve: Resolve | None = None
) -> Iterator[Passage]:
    if (searched := _SEARCHED.get(str(view.get("type")))) is None or is_poll(view):
        return
    kind, fields = searched
    values = [_searched_part(field, view.get(field)) for field in fields]
    text = "\n".join(_strings(resolve(values) if resolve else values))[:MAX_CHARACTERS]
    if type(view.get("arguments")) is str:  # A script, as in code mode. An escape would join two of its words.
        text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[2] or "\n", text)
    yield Passage(timeline, turn_id, text_at(view, "id"), kind, text)


def _searched_part(field: str, value: Any) -> Any:
    if type(value) is list and field == "content":
        return [text_at(part, "text") or text_at(part, "path") for part in value]
    if type(value) is list and field == "changes":
        return [[text_at(each, "path"), text_at(each, "kind", "move_path")] for each in value]
    return value


def _strings(value: Any) -> Iterator[str]:
    if type(value) in (list, dict):
        for each in value.values() if type(value) is dict else value:
            yield from _strings(each)
    elif type(value) in (str, int) and not str(value).startswith("data:image/"):
        yield str(value)
