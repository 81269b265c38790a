"""A session's `activity` as server-sent events.

A cursor is an epoch and a seq, so it means the same on every replica. Each feed pulls from its own cursor at its
client's pace, and nothing is queued for it.
"""

import asyncio
import re
import sqlite3
import time
from contextlib import suppress

from aiohttp import web

from itemfold.cache.activity import ActivityLog
from itemfold.cache.activity_buffer import ActivityBuffer
from itemfold.cache.history import Histories
from itemfold.cache.http.bodies import CHUNK_BYTES, CHUNK_SECONDS
from itemfold.cache.http.problems import Query, Refusal, bad_request, refuse_while_catching_up
from itemfold.cache.lag import LagTracker
from itemfold.cache.scope import NotFound, Scope, current_epoch, own_session
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.events import CLOSED_METHOD
from itemfold.wire.jsontext import decode_object
from itemfold.wire.vocabulary import FeedEnd

MAX_FEEDS = 10_000
MOST_BEHIND = 10_000
"""In events. Past it, the transcript is the shorter way."""
HEARTBEAT_SECONDS = 15
CLOSING_SECONDS = 2
"""A close can come on `items` before the session's last activity has."""
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class FeedRoute:
    def __init__(
        self, database: sqlite3.Connection, buffer: ActivityBuffer | None, lag: LagTracker, metrics: CacheMetrics
    ) -> None:
        self._database, self._buffer, self._lag, self._metrics = database, buffer, lag, metrics
        self._log, self._open = ActivityLog(database), 0
        metrics.feeds.set_function(lambda: self._open)

    async def get(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        session = own_session(self._database, request.match_info["id"], scope.labels)
        after = Query(request, "after", "epoch").get("after")
        if self._buffer is None:
            raise Refusal(404, "no_feed", "this cache runs with --no-activity")
        if self._buffer.lack:
            raise Refusal(404, "no_feed", f"this cache cannot read activity: {self._buffer.lack}")
        refuse_while_catching_up(self._lag, session, Histories(self._database, scope=scope))
        epoch = current_epoch(self._database, session, scope).name
        stream = self._log.stream(session, epoch)
        cursor = request.headers.get("Last-Event-ID") or after or f"{epoch}:{stream.next_seq - 1 if stream else -1}"
        if not (found := re.fullmatch(r"(.+):(-1|[0-9]{1,18})", cursor)):
            raise bad_request("a cursor is a transcript's `cursor`, or an event's id")
        if self._open >= MAX_FEEDS:
            raise Refusal(503, "busy", "too many feeds are open", {"Retry-After": "5"})
        response = web.StreamResponse(headers=_HEADERS)
        self._open += 1
        try:
            await response.prepare(request)
            # An id alone sets a browser's cursor, so that it can reconnect before the first event.
            await _send(response, f"retry: 500\nid: {epoch}:{found[2]}\n\n".encode() if found[1] == epoch else b"")
            end = await self._relay(response, session, epoch, int(found[2]), scope) if found[1] == epoch else "reload"
            await _send(response, b"" if end == "behind" else f"event: {end}\ndata: {{}}\n\n".encode())
        except (TimeoutError, ConnectionError) as error:
            end = "slow" if isinstance(error, TimeoutError) else "left"
            if request.transport:
                request.transport.abort()
        finally:
            self._open -= 1
        self._metrics.feeds_ended.labels(end).inc()
        return response

    async def _relay(self, response: web.StreamResponse, session: str, epoch: str, seq: int, scope: Scope) -> FeedEnd:
        assert self._buffer is not None
        sent_at, gone_at, name, first = time.monotonic(), None, epoch.encode(), seq
        histories = Histories(self._database, scope=scope)
        while (left := scope.expires - time.time()) > 0:
            if self._buffer.lack or self._lag.backlog.has(session, histories):
                return "behind"
            events = self._buffer.after(session, epoch, seq, CHUNK_BYTES)
            if (events is None or (not events and seq == first)) and self._is_gone(session, epoch, seq, scope):
                if time.monotonic() > (gone_at := gone_at or time.monotonic()) + CLOSING_SECONDS:
                    return "closed"
                left = min(left, CLOSING_SECONDS)
            elif events is None and (events := self._stored_after(session, epoch, seq)) is None:
                return "reload"
            if events:
                await _send(response, b"".join([b"id: %b:%d\ndata: %b\n\n" % (name, *event) for event in events]))
                seq, sent_at = events[-1][0], time.monotonic()
                if _is_close(events[-1][1]):
                    return "closed"
                await asyncio.sleep(0)
            elif (quiet := time.monotonic() - sent_at) < HEARTBEAT_SECONDS:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(HEARTBEAT_SECONDS - quiet, left)):
                        await self._lag.changed(session)
            elif self._lag.problem:  # Its client will try again, and may reach another replica.
                return "behind"
            else:
                await _send(response, b":\n\n")
                sent_at = time.monotonic()
        return "expired"

    def _is_gone(self, session: str, epoch: str, seq: int, scope: Scope) -> bool:
        try:
            current = current_epoch(self._database, session, scope)
        except NotFound:
            return True
        stream = self._log.stream(session, epoch)
        is_read_out = stream is None or seq + 1 >= stream.next_seq
        return current.name != epoch or (current.closed is not None and is_read_out)

    def _stored_after(self, session: str, epoch: str, seq: int) -> list[tuple[int, bytes]] | None:
        """Return the stored events after a cursor, or None if it is too old.

        One that is ahead of this replica waits for it.
        """
        if (stream := self._log.stream(session, epoch)) is None:
            return []
        is_too_old = seq + 1 < max(stream.whole_from, stream.next_seq - MOST_BEHIND)
        return None if is_too_old else self._log.after(stream, seq, CHUNK_BYTES)


def _is_close(body: bytes) -> bool:
    return CLOSED_METHOD.encode() in body and decode_object(body).get("method") == CLOSED_METHOD


async def _send(response: web.StreamResponse, data: bytes) -> None:
    for start in range(0, len(data), CHUNK_BYTES):
        async with asyncio.timeout(CHUNK_SECONDS):
            await response.write(data[start : start + CHUNK_BYTES])
