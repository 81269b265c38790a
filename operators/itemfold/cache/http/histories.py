"""A history, once what its reader waits for has come."""

import asyncio
import sqlite3
import time
from contextlib import ExitStack, suppress

from aiohttp import web

from itemfold.blobs.store import Blobs
from itemfold.cache.freshness import Freshness
from itemfold.cache.history import CacheReason, Histories, History, Repairs, View
from itemfold.cache.http.bodies import Body, Workshop, Write, body_of, respond
from itemfold.cache.http.problems import Query, refuse_while_catching_up
from itemfold.cache.scope import Scope, own_scope, own_session
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.events import MAIN
from itemfold.wire.jsontext import encode

DEFAULT_WAIT_MS = 10_000
MAX_WAIT_MS = 60_000


class HistoryRoute:
    def __init__(
        self, database: sqlite3.Connection, blobs: Blobs | None, freshness: Freshness, metrics: CacheMetrics
    ) -> None:
        self._database, self._blobs, self._freshness, self._metrics = database, blobs, freshness, metrics
        self._workshop = Workshop(database)

    async def get(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        query = Query(request, "timeline", "after_turn", "wait_ms", "view", "repairs")
        with ExitStack() as files:
            judged, body = await self._when_ready(request.match_info["id"], query, scope, files)
            self._metrics.histories.labels(judged.verdict).inc()
            self._metrics.blob_failures.inc("missing_blob" in judged.reasons)
            return await respond(request, body)

    async def _when_ready(self, requested: str, query: Query, scope: Scope, files: ExitStack) -> tuple[History, Body]:
        """Once the turn, its mappings and the rest of any transaction are here, or at the deadline."""
        deadline = time.monotonic() + query.number("wait_ms", DEFAULT_WAIT_MS, 0, MAX_WAIT_MS) / 1000
        turn = query.get("after_turn")
        wanted = query.get("timeline", MAIN), query.choice("view", View), query.choice("repairs", Repairs)
        while True:
            # A diverted session can arrive during the wait.
            session = own_session(self._database, requested, scope.labels)
            histories = Histories(self._database, self._blobs, own_scope(self._database, scope))
            doubts: list[CacheReason] = ["cache_behind"] if self._freshness.is_behind(session, histories) else []
            if turn is not None and not histories.has_completed(session, turn):
                doubts.append("turn_not_arrived")
            is_late = time.monotonic() >= deadline
            if is_late or not (doubts if turn is not None else self._freshness.is_half_stored(session, histories)):
                refuse_while_catching_up(self._freshness, session, histories)
                with self._metrics.history_duration.time():
                    judged, body = await self._build(histories, session, *wanted, doubts, files)
                if (
                    is_late
                    or turn is None
                    or "missing_mapping" not in judged.reasons
                    or "sequence_gap" in judged.reasons
                ):
                    return judged, body
                files.close()
            with suppress(TimeoutError):
                # What came during a long build has been announced already.
                async with asyncio.timeout(min(deadline - time.monotonic(), 1)):
                    await self._freshness.changed(session)

    async def _build(
        self,
        histories: Histories,
        session: str,
        timeline: str,
        view: View,
        repairs: Repairs,
        doubts: list[CacheReason],
        files: ExitStack,
    ) -> tuple[History, Body]:
        def write(database: sqlite3.Connection, out: Write) -> History:
            aside = Histories(database, self._blobs, histories.scope)
            return aside.write_history(out, session, timeline, doubts, view, repairs)

        if histories.is_large(session, timeline):
            return await self._workshop.build(write, files)
        history = histories.history(session, timeline, doubts, view, repairs)
        return history, body_of(encode(history))
