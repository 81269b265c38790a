"""Serves what has changed in one timeline's transcript since a cursor.

The cursor holds digests of what its client has, so any replica can answer it, and no connection stays open.
"""

import sqlite3
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from hashlib import sha256
from itertools import takewhile
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from itemfold.cache.activity import ActivityLog
from itemfold.cache.history import Histories
from itemfold.cache.http.bodies import ResponseBuilder, Write, respond_json
from itemfold.cache.http.problems import Query, bad_request, refuse_while_catching_up
from itemfold.cache.lag import LagTracker
from itemfold.cache.scope import Scope, own_session, require_conversation, version_of
from itemfold.cache.transcript.conversation import RECHECK_SECONDS, Memo, TranscriptBuilder
from itemfold.cache.transcript.model import Transcript, Turn
from itemfold.wire.events import MAIN
from itemfold.wire.jsontext import encode

Count = Annotated[int, Meta(ge=0, le=2**62)]


class Changes(Struct, omit_defaults=True):
    """How to bring your copy of a timeline up to date. If nothing has changed, there is only a `cursor`.

    - `cursor`: Pass it as `after` the next time, at any replica.
    - `epoch`: Pass it back as `epoch`. You then get 404 once the conversation is erased, even if another owner has
      taken its id.
    - `head`: The transcript without its turns, if that has changed.
    - `kept_turns`: Keep this many of your turns, and replace the rest with `turns`. If it is absent, it is 0.
    - `kept_entries`: The first of `turns` leaves out this many of its first entries. Keep those from your copy.
    - `turns`: The turns that are new or have changed.
    """

    cursor: str
    epoch: str | None = None
    head: Transcript | None = None
    kept_turns: int = 0
    kept_entries: int = 0
    turns: list[Turn] | None = None


class _Cursor(Struct, array_like=True):
    """What a client has: the head, the blocks before its last turn, and that turn's entries that have ended."""

    version: str = ""
    head: str = ""
    blocks: Count = 0
    blocks_digest: str = ""
    turns: Count = 0
    """How many turns those blocks made. An empty block makes none."""
    entries: Count = 0
    entries_digest: str = ""

    def __str__(self) -> str:
        return urlsafe_b64encode(encode(self)).decode()


class ChangesRoute:
    def __init__(
        self, database: sqlite3.Connection, lag: LagTracker, open_transcript: Callable[..., TranscriptBuilder]
    ) -> None:
        self._database, self._lag, self._open_transcript = database, lag, open_transcript
        self._responses = ResponseBuilder(database)
        self._memo: Memo = {}

    async def get(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        session = own_session(self._database, request.match_info["id"], scope.labels)
        query = Query(request, "timeline", "after", "epoch")
        timeline, after = query.get("timeline", MAIN), query.get("after")
        try:
            had = msgspec.json.decode(urlsafe_b64decode(after), type=_Cursor) if after else _Cursor()
        except ValueError:
            raise bad_request("`after` is the `cursor` of the last answer") from None
        histories = Histories(self._database, scope=scope)
        refuse_while_catching_up(self._lag, session, histories)
        reasons, progress = self._lag.reasons(session, histories), progress_of(self._database, session, scope)
        version = _digest([timeline, *progress, reasons, time.time() // RECHECK_SECONDS])
        if version == had.version:
            return await respond_json(request, Changes(str(had)))

        def write(database: sqlite3.Connection, out: Write) -> None:
            builder = self._open_transcript(database, session, scope, memo=self._memo, caller_reasons=reasons)
            out(encode(_changes(builder, timeline, had, version)))

        return await self._responses.answer(request, write)


def _changes(builder: TranscriptBuilder, timeline: str, had: _Cursor, version: str) -> Changes:
    blocks = [block for block in builder.blocks() if block.timeline == timeline]
    stamps, head = [(block.id, repr(block.stamp)) for block in blocks], replace(builder.head, cursor=None)
    kept = had if _digest(stamps[: had.blocks]) == had.blocks_digest else _Cursor()
    built = [(index, turn) for index in range(kept.blocks, len(blocks)) if (turn := blocks[index].build())]
    turns = [turn for _, turn in built]

    now = _Cursor(version, _digest(head), kept.blocks, turns=kept.turns)
    if turns:
        ended = list(takewhile(lambda entry: entry.status not in ("running", "waiting"), turns[-1].entries))
        now.blocks, now.turns = built[-1][0], kept.turns + len(turns) - 1
        now.entries, now.entries_digest = len(ended), _digest(ended)
    now.blocks_digest = _digest(stamps[: now.blocks])

    changes = Changes(str(now), builder.first_epoch, head if now.head != had.head else None, kept.turns, turns=turns)
    if turns and _digest(turns[0].entries[: kept.entries]) == kept.entries_digest:
        changes.kept_entries, turns[0] = kept.entries, replace(turns[0], entries=turns[0].entries[kept.entries :])
    return changes


def progress_of(database: sqlite3.Connection, session: str, scope: Scope) -> tuple[object, object]:
    """Return how far a conversation has come on `items` and `identities`, and on `activity`, or raise NotFound."""
    epochs, log = require_conversation(database, session, scope), ActivityLog(database)
    streamed = [stream and stream.next_seq for stream in (log.stream(e.session, e.name) for e in epochs)]
    return version_of(database, epochs), streamed


def _digest(value: object) -> str:
    return sha256(encode(value)).hexdigest()[:16]
