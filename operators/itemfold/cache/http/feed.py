"""Serves a session's `activity` as server-sent events.

A cursor is an epoch and a seq, so it means the same on every replica. Each feed pulls from its own cursor at its
client's pace, and nothing is queued for it.
"""

import asyncio
import re
import sqlite3
from functools import partial

from aiohttp import web

from itemfold.cache.activity import ActivityLog, text_at
from itemfold.cache.history import Histories
from itemfold.cache.http.bodies import CHUNK_BYTES
from itemfold.cache.http.problems import Query, bad_request
from itemfold.cache.http.streams import OTHER_TOPIC_SECONDS, EventStream, EventStreams, Grace
from itemfold.cache.scope import NotFound, Scope, conversation, is_shared
from itemfold.wire.codex import methods
from itemfold.wire.events import CLOSED_METHOD
from itemfold.wire.jsontext import decode_object, encode
from itemfold.wire.vocabulary import FeedEnd

START = "start"
"""The cursor before a conversation's first event."""
MOST_BEHIND = 10_000
"""How many events a cursor may be behind. Beyond that, it is quicker to read the transcript again."""
_OF_TURNS = methods.TURN_STARTED, methods.TURN_COMPLETED


class FeedRoute:
    def __init__(self, database: sqlite3.Connection, streams: EventStreams) -> None:
        self._database, self._streams, self._log = database, streams, ActivityLog(database)

    async def get(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        after = Query(request, "after", "epoch").get("after")
        stream = self._streams.new(request, scope)
        epochs, cursor = stream.find(), request.headers.get("Last-Event-ID") or after
        if not epochs and (cursor not in (None, "", START) or scope.epoch is not None):
            raise NotFound("session")  # The client has seen this session, so it is gone, not yet to begin.
        if epochs and not cursor:
            stored = self._log.stream(stream.session, epochs[-1].name)
            cursor = f"{epochs[-1].name}:{stored.next_seq - 1 if stored else -1}"
        if not re.fullmatch(rf"{START}|.+:(-1|[0-9]{{1,18}})", cursor := cursor or START):
            raise bad_request(f"a cursor is `{START}`, a transcript's `cursor`, or an event's id")
        return await self._streams.serve(request, stream, partial(self._follow, stream, cursor), _final_event)

    async def _follow(self, stream: EventStream, cursor: str) -> FeedEnd:
        # An id alone sets a browser's cursor, so that it can reconnect before the first event.
        if cursor == START:
            await stream.send(f"retry: 500\nid: {START}\n\n".encode())
            cursor = f"{(await stream.begun())[0].name}:-1"
        epoch, _, seq = cursor.rpartition(":")
        if [each.name for each in stream.find()[-1:]] != [epoch]:
            return "reload"
        await stream.send(f"retry: 500\nid: {cursor}\n\n".encode())
        return await self._relay(stream, epoch, int(seq))

    async def _relay(self, stream: EventStream, epoch: str, seq: int) -> FeedEnd:
        session, scope, name, first = stream.session, stream.scope, epoch.encode(), seq
        closing, naming = Grace(OTHER_TOPIC_SECONDS), Grace(OTHER_TOPIC_SECONDS)
        while True:
            stream.check()
            if scope.bare_id and is_shared(self._database, scope.bare_id):
                return "closed"
            events = stream.buffer.after(session, epoch, seq, CHUNK_BYTES)
            if (events is None or (not events and seq == first)) and self._is_gone(session, epoch, seq, scope):
                if not closing.left():
                    return "closed"
                await stream.wait(closing.left())
            elif events is None and (events := self._stored_after(session, epoch, seq)) is None:
                return "reload"
            elif not events:
                await stream.wait()
            elif not (events := self._with_provider_ids(events, scope, naming)):
                await stream.wait(naming.left())
            else:
                await stream.send(b"".join([b"id: %b:%d\ndata: %b\n\n" % (name, *event) for event in events]))
                seq = events[-1][0]
                if _is_close(events[-1][1]):
                    return "closed"
                await asyncio.sleep(0)

    def _with_provider_ids(
        self, events: list[tuple[int, bytes]], scope: Scope, naming: Grace
    ) -> list[tuple[int, bytes]]:
        """Add the provider's id to each turn's start and end. Stop before one whose identity may still come."""
        for index, (seq, body) in enumerate(events):
            if b'"turn/' in body and (event := decode_object(body)).get("method") in _OF_TURNS:
                try:
                    public_id = text_at(event, "params", "turn", "id") or ""
                    provider_id = Histories(self._database, scope=scope).identity(public_id).provider_id
                    naming.reset()
                except NotFound:
                    if naming.left():
                        return events[:index]
                    provider_id = None
                events[index] = seq, b'%b,"provider_turn_id":%b}' % (body[:-1], encode(provider_id))
        return events

    def _is_gone(self, session: str, epoch: str, seq: int, scope: Scope) -> bool:
        if not (epochs := conversation(self._database, session, scope)):
            return True
        stream = self._log.stream(session, epoch)
        is_read_out = stream is None or seq + 1 >= stream.next_seq
        return epochs[-1].name != epoch or (epochs[-1].closed is not None and is_read_out)

    def _stored_after(self, session: str, epoch: str, seq: int) -> list[tuple[int, bytes]] | None:
        """Return the stored events after a cursor, or None if it is too old. One ahead of this replica has none yet."""
        if (stream := self._log.stream(session, epoch)) is None:
            return []
        is_too_old = seq + 1 < max(stream.whole_from, stream.next_seq - MOST_BEHIND)
        return None if is_too_old else self._log.after(stream, seq, CHUNK_BYTES)


def _is_close(body: bytes) -> bool:
    return CLOSED_METHOD.encode() in body and decode_object(body).get("method") == CLOSED_METHOD


def _final_event(end: FeedEnd) -> bytes:
    return b"" if end == "behind" else f"event: {end}\ndata: {{}}\n\n".encode()
