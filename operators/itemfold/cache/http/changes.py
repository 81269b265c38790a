"""Serves what has changed in one timeline's transcript since a cursor.

The cursor holds digests of what its client has, so any replica can answer it, and no connection stays open.
"""

import sqlite3
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import ExitStack
from hashlib import sha256
from itertools import takewhile
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from itemfold.blobs.store import Blobs
from itemfold.cache.activity import ActivityLog
from itemfold.cache.history import Histories
from itemfold.cache.http.bodies import ResponseBuilder, Write, body_of, respond
from itemfold.cache.http.problems import Query, bad_request, refuse_while_catching_up
from itemfold.cache.lag import LagTracker
from itemfold.cache.scope import NotFound, Scope, conversation, own_session
from itemfold.cache.transcript.conversation import TranscriptBuilder
from itemfold.cache.transcript.model import Transcript, Turn
from itemfold.wire.events import MAIN
from itemfold.wire.jsontext import encode

RECHECK_SECONDS = 60
"""A turn can become `unfinished` with no event, so a cursor counts as current for no longer than this."""
Count = Annotated[int, Meta(ge=-1, le=2**62)]


class Changes(Struct, omit_defaults=True):
    """How to bring a copy of a timeline up to date. If nothing has changed, there is only a `cursor`.

    Keep the first `kept_turns` turns, and replace the rest with `turns`. The first of those lacks its first
    `kept_entries` entries, which stay as they were. `head` is the transcript without turns, if that has changed.
    `epoch` names the conversation, and `lengths` counts each timeline's turns.
    """

    cursor: str
    epoch: str | None = None
    head: Transcript | None = None
    lengths: dict[str, int] = {}
    kept_turns: int = 0
    kept_entries: int = 0
    turns: list[Turn] | None = None


class _Cursor(Struct, array_like=True):
    """What a client has: the head, the turns before the last, and the last one's entries that have ended."""

    version: str = ""
    seq: Count = -1
    head: str = ""
    last_turn: str = ""
    turns: Count = 0
    turns_digest: str = ""
    entries: Count = 0
    entries_digest: str = ""

    def __str__(self) -> str:
        return urlsafe_b64encode(encode(self)).decode()


class ChangesRoute:
    def __init__(self, database: sqlite3.Connection, blobs: Blobs | None, lag: LagTracker, *, is_live: bool) -> None:
        self._database, self._blobs, self._lag, self._is_live = database, blobs, lag, is_live
        self._responses = ResponseBuilder(database)

    async def get(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        session = own_session(self._database, request.match_info["id"], scope.labels)
        query = Query(request, "timeline", "after", "epoch")
        timeline, after = query.get("timeline", MAIN), query.get("after")
        try:
            had = msgspec.json.decode(urlsafe_b64decode(after), type=_Cursor) if after else _Cursor()
        except ValueError:
            raise bad_request("`after` is the `cursor` of the last answer") from None
        refuse_while_catching_up(self._lag, session, Histories(self._database, scope=scope))
        if _position(self._database, session, scope, timeline) == (had.version, had.seq):
            return await respond(request, body_of(encode(Changes(str(had)))))

        def write(database: sqlite3.Connection, out: Write) -> None:
            out(encode(self._changes(database, session, scope, timeline, had)))

        with ExitStack() as files:
            return await respond(request, (await self._responses.build(write, files))[1])

    def _changes(
        self, database: sqlite3.Connection, session: str, scope: Scope, timeline: str, had: _Cursor
    ) -> Changes:
        version, seq = _position(database, session, scope, timeline)
        epochs, log = conversation(database, session, scope), ActivityLog(database)
        builder = TranscriptBuilder(database, session, scope, self._blobs, is_live=self._is_live)
        blocks = builder.blocks()
        own = [block for block in blocks if block.timeline == timeline]
        now, head = replace(had, version=version, seq=seq), None

        # While only the latest turns stream, the earlier ones need not be built.
        start = next((index for index, block in enumerate(own) if block.id == had.last_turn), None)
        stream = log.stream(epochs[-1].session, epochs[-1].name)
        streaming = {block.turn_id for block in blocks} - {None, *(block.turn_id for block in own[:start])}
        is_current = start is not None and version == had.version and seq > had.seq
        if is_current and stream and log.turns_after(stream, had.seq) <= streaming:
            turns = [turn for block in own[start:] if (turn := block.build())]
        else:
            turns, head = [turn for block in own if (turn := block.build())], replace(builder.head, cursor=None)
            now.head = _digest(head)
            if _chained("", turns[: had.turns]) == had.turns_digest:
                del turns[: had.turns]
            else:
                now.turns, now.turns_digest = 0, ""

        changes = Changes("", epochs[0].name, head if now.head != had.head else None, {}, now.turns, turns=turns)
        changes.lengths = {block.timeline: block.number for block in blocks if block.number}
        if turns:
            ended = list(takewhile(lambda entry: entry.status not in ("running", "waiting"), turns[-1].entries))
            now.turns, now.turns_digest = now.turns + len(turns) - 1, _chained(now.turns_digest, turns[:-1])
            now.last_turn, now.entries, now.entries_digest = turns[-1].id, len(ended), _digest(ended)
            if changes.kept_turns == had.turns and _digest(turns[0].entries[: had.entries]) == had.entries_digest:
                changes.kept_entries, turns[0].entries = had.entries, turns[0].entries[had.entries :]
        else:
            now = _Cursor(version, seq, now.head, "", now.turns, now.turns_digest)
        changes.cursor = str(now)
        return changes


def _position(database: sqlite3.Connection, session: str, scope: Scope, timeline: str) -> tuple[str, int]:
    """Return a digest of all that a transcript depends on besides new activity, and the latest activity's seq."""
    if not (epochs := conversation(database, session, scope)):
        raise NotFound("session")
    query, log = "SELECT next_items_seq, next_identities_seq FROM epochs WHERE id = ?", ActivityLog(database)
    stored = [(e.name, e.closed, e.in_doubt, *database.execute(query, (e.id,)).fetchone()) for e in epochs]
    *earlier, seq = (stream.next_seq - 1 if (stream := log.stream(e.session, e.name)) else -1 for e in epochs)
    return _digest([timeline, stored, earlier, time.time() // RECHECK_SECONDS]), seq


def _digest(value: object) -> str:
    return sha256(encode(value)).hexdigest()[:16]


def _chained(digest: str, turns: list[Turn]) -> str:
    for turn in turns:
        digest = _digest([digest, turn])
    return digest
