"""Serves a timeline as AG-UI events."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Iterable
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO
from weakref import WeakValueDictionary

from aiohttp import web

from itemfold.cache.activity_buffer import MAX_BYTES
from itemfold.cache.ag_ui.runs import Event, Runs
from itemfold.cache.database import file_of
from itemfold.cache.history import Histories
from itemfold.cache.http.bodies import CHUNK_BYTES, CHUNK_SECONDS, ResponseBuilder
from itemfold.cache.http.changes import progress_of
from itemfold.cache.http.problems import Query, bad_request
from itemfold.cache.http.streams import OTHER_TOPIC_SECONDS, EventStream, EventStreams, Grace
from itemfold.cache.scope import NotFound, Scope
from itemfold.cache.transcript.conversation import RECHECK_SECONDS, Memo, TranscriptBuilder
from itemfold.wire.decoding import decode_event
from itemfold.wire.events import Activity
from itemfold.wire.jsontext import encode
from itemfold.wire.vocabulary import FeedEnd

SETTLING_SECONDS = 10
"""How long a turn that one topic has begun or ended waits for the others."""
_ENDINGS: dict[FeedEnd, str] = {
    "expired": "The token has expired. Get a new one, and connect again.",
    "behind": "The cache is catching up with Kafka. Connect again.",
    "gone": "The conversation, or the turn that was asked for, is no longer there.",
}


class AgUiRoute:
    def __init__(
        self, database: sqlite3.Connection, streams: EventStreams, open_transcript: Callable[..., TranscriptBuilder]
    ) -> None:
        self._database, self._streams, self._open_transcript = database, streams, open_transcript
        self._responses, self._building = ResponseBuilder(database), asyncio.Lock()
        self._folder = str(path.parent) if (path := file_of(database)) else None
        self._memo: Memo = {}
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        query = Query(request, "timeline", "turn", "epoch")
        timeline, turn = query.get("timeline"), query.get("turn")
        if "" in (timeline, turn) or (timeline and turn):
            raise bad_request("give a `timeline`, a `turn` or neither")
        try:
            async with asyncio.timeout(CHUNK_SECONDS):
                await request.release()  # A client posts all its messages, and may read nothing until they have gone.
        except TimeoutError:
            raise bad_request("the body did not arrive in time. It is not used, so you can leave it out") from None
        stream, runs = self._streams.new(request, scope), Runs(request.match_info["id"], timeline, turn)
        if scope.epoch is not None and not stream.find():
            raise NotFound("session")

        def final_event(end: FeedEnd) -> bytes:
            return b"".join(_lines(runs.fail(end, _ENDINGS[end]))) if end in _ENDINGS else b""

        return await self._streams.serve(request, stream, partial(self._relay, stream, runs, turn), final_event)

    async def _relay(self, stream: EventStream, runs: Runs, turn: str | None) -> FeedEnd:
        await stream.send(b":\n\n")
        first = (await stream.begun())[0]
        stream.scope = stream.scope._replace(epoch=first.name)  # Another owner may take the id later.
        missing = Grace(OTHER_TOPIC_SECONDS)  # A closed session that goes on shows its owner a moment later.
        while True:
            try:
                return await self._follow(stream, runs, turn, missing)
            except NotFound:
                if not missing.left():
                    return "gone"
                await stream.wait(missing.left())

    async def _follow(self, stream: EventStream, runs: Runs, turn: str | None, missing: Grace) -> FeedEnd:
        settling, reverted = Grace(SETTLING_SECONDS), Grace(OTHER_TOPIC_SECONDS)
        shown, shown_activity, cursor = None, None, None
        while not runs.is_over:
            stream.find()
            stream.check()
            stored, activity = progress_of(self._database, stream.session, stream.scope)
            missing.reset()
            is_patient = not runs.is_unsettled or settling.left() > 0
            now = stored, is_patient, runs.is_running and time.time() // RECHECK_SECONDS
            if (now, activity) != (shown, shown_activity):
                may_pass_on = now == shown and not runs.is_unsettled
                cursor = await self._pass_on(stream, runs, cursor) if cursor and may_pass_on else None
                cursor = cursor or await self._update(stream, runs, is_patient)
                shown, shown_activity = now, activity
                if not runs.is_unsettled:
                    settling.reset()
            elif runs.is_unsettled and is_patient:
                await stream.wait(settling.left())
            elif turn and not runs.has_begun and self._has_ended(stream, turn):
                if not reverted.left():
                    return "gone"
                await stream.wait(reverted.left())
            else:
                await stream.wait()
        return "finished"

    def _has_ended(self, stream: EventStream, turn: str) -> bool:
        return Histories(self._database, scope=stream.scope).has_completed(stream.session, turn)

    async def _pass_on(self, stream: EventStream, runs: Runs, cursor: str) -> str | None:
        """Send what follows a cursor, if it is only fragments, and return the new cursor."""
        epoch, _, seq = cursor.rpartition(":")
        recent = stream.buffer.after(stream.session, epoch, int(seq), MAX_BYTES)
        activity = [event for _, body in recent or () if isinstance(event := decode_event("activity", body), Activity)]
        if not activity or (events := runs.pass_on(activity)) is None:
            return None
        await stream.send(b"".join(_lines(events)))
        return f"{epoch}:{activity[-1].seq}"

    async def _update(self, stream: EventStream, runs: Runs, is_patient: bool) -> str | None:
        """Send the difference from the transcript, and return the transcript's cursor."""

        def write(file: IO[bytes], database: sqlite3.Connection) -> str | None:
            builder = self._open_transcript(database, stream.session, stream.scope, memo=self._memo, is_bare=True)
            for line in _lines(runs.update(builder, if_settled=is_patient)):
                file.write(line)
            return builder.cursor

        with SpooledTemporaryFile(CHUNK_BYTES, dir=self._folder) as file:
            # The many pages of one long session take one place in the queue, and so hold up no other session.
            async with self._queues.setdefault(stream.session, asyncio.Lock()), self._building:
                stream.check()
                started = time.monotonic()
                cursor = await self._responses.run(partial(write, file))
            took = time.monotonic() - started
            file.seek(0)
            while chunk := file.read(CHUNK_BYTES):
                await stream.send(chunk)
        await asyncio.sleep(0 if runs.is_over else min(took * 2, 1))  # A long session is updated less often.
        return cursor


def _lines(events: Iterable[Event]) -> Iterable[bytes]:
    return (b"data: %b\n\n" % encode(event) for event in events)
