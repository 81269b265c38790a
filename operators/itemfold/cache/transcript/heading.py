"""Finds what a session is known by: its name, its first request and its project's folder."""

import sqlite3
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, NamedTuple

from itemfold.cache.activity import text_at
from itemfold.cache.scope import Epoch
from itemfold.cache.transcript.items_to_views import StoredItem, items_to_views
from itemfold.wire.codex import methods, views
from itemfold.wire.codex.context import text_of
from itemfold.wire.codex.user_messages import folder_in, request_in
from itemfold.wire.events import MAIN
from itemfold.wire.jsontext import decode_object

PREVIEW_CHARACTERS = 160
_LOOK_AHEAD = 8
_FIRST_ITEMS = f"""SELECT body, typed FROM timelines JOIN places ON places.timeline = timelines.id
JOIN items ON items.id = item WHERE epoch = ? AND name = '{MAIN}' AND position >= 0
ORDER BY position LIMIT {_LOOK_AHEAD}"""
_STREAM = "epochs JOIN streams ON streams.session = epochs.session AND streams.epoch = name"
_FIRST_ACTIVITY = f"""SELECT body FROM {_STREAM} JOIN activity ON stream = streams.id WHERE epochs.id = ?
ORDER BY seq LIMIT {_LOOK_AHEAD}"""
_NAMES = f"""SELECT body FROM {_STREAM} JOIN activity INDEXED BY activity_by_turn ON stream = streams.id
WHERE epochs.id = ? AND turn_id IS NULL ORDER BY seq DESC"""
_IS_BRANCH = "SELECT 1 FROM timelines WHERE epoch = ? AND name = ?"
_CONTEXT = "SELECT body FROM rollout_texts WHERE epoch = ? AND instr(body, '<environment_context>') ORDER BY id"


class Heading(NamedTuple):
    first_prompt: str
    title: str
    folder: str | None


def heading_of(database: sqlite3.Connection, epochs: list[Epoch]) -> Heading:
    prompt = next(filter(None, (first_prompt(database, epoch.id) for epoch in epochs)), "")
    folder = next(filter(None, (_folder(database, epoch.id) for epoch in epochs)), None)
    names = (name for epoch in reversed(epochs) if (name := thread_name(database, epoch.id)) is not None)
    return Heading(prompt, " ".join((next(names, "") or prompt).split()), folder)


def thread_name(database: sqlite3.Connection, epoch: int) -> str | None:
    """Return the latest name of a thread of `main`. It is empty if it was taken away, and None if there was none."""
    with closing(database.execute(_NAMES, (epoch,))) as rows:
        for event in (decode_object(body) for (body,) in rows):
            is_branch = database.execute(_IS_BRANCH, (epoch, text_at(event, "params", "threadId"))).fetchone()
            if event["method"] == methods.THREAD_NAMED and not is_branch:
                return text_at(event, "params", "threadName") or ""
    return None


def first_prompt(database: sqlite3.Connection, epoch: int) -> str:
    with closing(_first_views(database, epoch)) as shown:
        return first_request(shown)


def first_request(shown: Iterable[dict[str, Any]]) -> str:
    """Return the start of the first request or goal or, if there is none, of the first command that was typed."""
    command = ""
    for view in shown:
        is_request = view.get("type") in (views.PROMPT, views.GOAL)
        if is_request and (text := request_in(text_of(view.get("objective", view.get("content"))))):
            return text[:PREVIEW_CHARACTERS]
        if view.get("source") == views.TYPED:
            command = command or f"!{view.get('command')}"
    return command[:PREVIEW_CHARACTERS]


def _first_views(database: sqlite3.Connection, epoch: int) -> Generator[dict[str, Any], None, None]:
    with closing(database.execute(_FIRST_ITEMS, (epoch,))) as rows:
        for body, typed in rows:
            yield from (entry.item for entry in items_to_views([StoredItem(decode_object(body), "", None, typed)]))
    with closing(database.execute(_FIRST_ACTIVITY, (epoch,))) as rows:
        events = (decode_object(body) for (body,) in rows)
        yield from (event["params"]["item"] for event in events if text_at(event, "params", "item", "type"))


def _folder(database: sqlite3.Connection, epoch: int) -> str | None:
    with closing(database.execute(_CONTEXT, (epoch,))) as rows:
        contexts = (item for (body,) in rows if (item := decode_object(body)).get("role") == "user")
        return next(filter(None, (folder_in(text_of(item.get("content"))) for item in contexts)), None)
