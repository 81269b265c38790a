"""Serves a history, once the turn that its reader waits for has come."""

import sqlite3
import time
from contextlib import ExitStack

from aiohttp import web

from itemfold.blobs.store import Blobs
from itemfold.cache.history import CacheReason, Histories, History, Repairs, View
from itemfold.cache.http.bodies import Body, ResponseBuilder, Write, body_of, respond
from itemfold.cache.http.problems import Query, refuse_while_catching_up
from itemfold.cache.lag import LagTracker
from itemfold.cache.scope import Scope, own_scope, own_session
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.events import MAIN
from itemfold.wire.jsontext import encode

DEFAULT_WAIT_MS = 10_000
MAX_WAIT_MS = 60_000


class HistoryRoute:
    def __init__(
        self, database: sqlite3.Connection, blobs: Blobs | None, lag: LagTracker, metrics: CacheMetrics
    ) -> None:
        self._database, self._blobs, self._lag, self._metrics = database, blobs, lag, metrics
        self._responses = ResponseBuilder(database)

    async def get(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        query = Query(request, "timeline", "after_turn", "wait_ms", "view", "repairs", "epoch")
        with ExitStack() as files:
            history, body = await self._when_ready(request.match_info["id"], query, scope, files)
            self._metrics.histories.labels(history.verdict).inc()
            self._metrics.blob_failures.inc("missing_blob" in history.reasons)
            return await respond(request, body)

    async def _when_ready(self, requested: str, query: Query, scope: Scope, files: ExitStack) -> tuple[History, Body]:
        """Build the history once the turn, its mappings and its transaction are here, or at the deadline."""
        deadline = time.monotonic() + query.number("wait_ms", DEFAULT_WAIT_MS, 0, MAX_WAIT_MS) / 1000
        turn, timeline = query.get("after_turn"), query.get("timeline", MAIN)
        view, repairs = query.choice("view", View), query.choice("repairs", Repairs)

        async def build(histories: Histories, session: str, reasons: list[CacheReason]) -> tuple[History, Body]:
            def write(database: sqlite3.Connection, out: Write) -> History:
                in_snapshot = Histories(database, self._blobs, histories.scope)
                return in_snapshot.write_history(out, session, timeline, reasons, view, repairs)

            if histories.is_large(session, timeline):
                return await self._responses.build(write, files)
            history = histories.history(session, timeline, reasons, view, repairs)
            return history, body_of(encode(history))

        while True:
            # A diverted session can arrive during the wait.
            session = own_session(self._database, requested, scope.labels)
            histories = Histories(self._database, self._blobs, own_scope(self._database, scope))
            reasons = self._lag.reasons(session, histories)
            if turn is not None and not histories.has_completed(session, turn):
                reasons.append("turn_not_arrived")
            is_late = time.monotonic() >= deadline
            if is_late or not (reasons if turn is not None else self._lag.is_half_stored(session, histories)):
                refuse_while_catching_up(self._lag, session, histories)
                with self._metrics.history_duration.time():
                    history, body = await build(histories, session, reasons)
                awaits_ids = "missing_mapping" in history.reasons and "sequence_gap" not in history.reasons
                if is_late or turn is None or not awaits_ids:
                    return history, body
                files.close()
            # What came during a long build has been announced already.
            await self._lag.changed(session, min(deadline - time.monotonic(), 1))
