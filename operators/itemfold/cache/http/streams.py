"""What the live feeds share: a stream of server-sent events that waits for its session, and the reasons why it ends."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from aiohttp import web

from itemfold.cache.activity_buffer import ActivityBuffer
from itemfold.cache.history import Histories
from itemfold.cache.http.bodies import CHUNK_BYTES, CHUNK_SECONDS
from itemfold.cache.http.problems import Refusal, refuse_while_catching_up
from itemfold.cache.lag import LagTracker
from itemfold.cache.scope import Epoch, Scope, conversation, own_scope, own_session
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.vocabulary import FeedEnd

MAX_FEEDS = 10_000
HEARTBEAT_SECONDS = 15
OTHER_TOPIC_SECONDS = 2
"""How long to wait for another topic. A close can arrive before the last activity, and a turn before its identity."""
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
Load = Callable[[web.Request, Scope, AsyncExitStack], Awaitable[bool]]
"""Keeps a request's session out of the archive until the stack is closed."""


class Ended(Exception):
    def __init__(self, reason: FeedEnd) -> None:
        self.reason = reason


class Grace:
    """A time that is allowed for another topic to catch up. It runs from the first call of `left`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._until: float | None = None

    def left(self) -> float:
        self._until = self._until or time.monotonic() + self._seconds
        return max(self._until - time.monotonic(), 0)

    def reset(self) -> None:
        self._until = None


class EventStream:
    def __init__(
        self,
        request: web.Request,
        scope: Scope,
        database: sqlite3.Connection,
        buffer: ActivityBuffer,
        lag: LagTracker,
        load: Load,
    ) -> None:
        self._request, self._database, self._lag, self._load = request, database, lag, load
        self.session, self.scope, self.buffer = request.match_info["id"], scope, buffer
        self.response, self.held = web.StreamResponse(headers=_HEADERS), AsyncExitStack()
        self._sent_at = time.monotonic()

    def find(self) -> list[Epoch]:
        """Return the conversation's epochs, under the id that its owner's session has now."""
        self.session = own_session(self._database, self._request.match_info["id"], self.scope.labels)
        self.scope = own_scope(self._database, self.scope)
        return conversation(self._database, self.session, self.scope)

    async def begun(self) -> list[Epoch]:
        """Wait for the conversation to begin. Another owner's use of the id shows in nothing that is sent."""
        while True:
            self.check()
            if not self.find():
                await self.wait()
                continue
            try:
                await self._load(self._request, self.scope, self.held)
            except Refusal:
                raise Ended("behind") from None
            if epochs := self.find():
                return epochs

    def check(self) -> None:
        """Raise Ended if nothing more may be sent."""
        if self.scope.expires <= time.time():
            raise Ended("expired")
        if self.buffer.lack or self._lag.backlog.has(self.session, Histories(self._database, scope=self.scope)):
            raise Ended("behind")

    async def wait(self, seconds: float = HEARTBEAT_SECONDS) -> None:
        """Wait until the session may have changed, or send a heartbeat that is due."""
        if (quiet := time.monotonic() - self._sent_at) < HEARTBEAT_SECONDS:
            seconds = min(seconds, HEARTBEAT_SECONDS - quiet, self.scope.expires - time.time())
            await self._lag.changed(self.session, seconds)
        elif self._lag.problem:  # Its client will try again, and may reach another replica.
            raise Ended("behind")
        else:
            await self.send(b":\n\n")

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            async with asyncio.timeout(CHUNK_SECONDS):
                await self.response.write(data[start : start + CHUNK_BYTES])
            self._sent_at = time.monotonic()


class EventStreams:
    def __init__(
        self,
        database: sqlite3.Connection,
        buffer: ActivityBuffer | None,
        lag: LagTracker,
        metrics: CacheMetrics,
        load: Load,
    ) -> None:
        self._database, self._buffer, self._lag, self._metrics, self._load = database, buffer, lag, metrics, load
        self._open = 0
        metrics.feeds.set_function(lambda: self._open)

    def new(self, request: web.Request, scope: Scope) -> EventStream:
        """Return a stream that has sent nothing yet, or raise Refusal."""
        if self._buffer is None:
            raise Refusal(404, "no_feed", "this cache runs with --no-activity")
        if self._buffer.lack:
            raise Refusal(404, "no_feed", f"this cache cannot read activity: {self._buffer.lack}")
        stream = EventStream(request, scope, self._database, self._buffer, self._lag, self._load)
        stream.find()
        refuse_while_catching_up(self._lag, stream.session, Histories(self._database, scope=scope))
        return stream

    async def serve(
        self,
        request: web.Request,
        stream: EventStream,
        relay: Callable[[], Awaitable[FeedEnd]],
        final_event: Callable[[FeedEnd], bytes],
    ) -> web.StreamResponse:
        if self._open >= MAX_FEEDS:
            raise Refusal(503, "busy", "too many feeds are open", {"Retry-After": "5"})
        self._open += 1
        try:
            await stream.response.prepare(request)
            try:
                async with stream.held:
                    end = await relay()
            except Ended as ended:
                end = ended.reason
            await stream.send(final_event(end))
        except (TimeoutError, ConnectionError) as error:
            end = "slow" if isinstance(error, TimeoutError) else "left"
            if request.transport:
                request.transport.abort()
        finally:
            self._open -= 1
        self._metrics.feeds_ended.labels(end).inc()
        return stream.response
