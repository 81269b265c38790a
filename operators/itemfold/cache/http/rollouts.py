"""Serves a thread's rollouts, once the barrier that its reader waits for has come."""

import asyncio
import sqlite3
import time
from contextlib import ExitStack

from aiohttp import web

from itemfold.blobs.store import Blobs
from itemfold.cache.history import Histories
from itemfold.cache.http.bodies import ResponseBuilder, Write, body_of, respond
from itemfold.cache.http.histories import DEFAULT_WAIT_MS, MAX_WAIT_MS
from itemfold.cache.http.problems import Query, Refusal, refuse_while_catching_up
from itemfold.cache.lag import LagTracker
from itemfold.cache.restoring.threads import AmbiguousThread, RolloutBuilder, conversation_with, owner_of
from itemfold.cache.rollouts import has_barrier
from itemfold.cache.scope import Epoch, NotFound, Scope
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.jsontext import encode
from itemfold.wire.restoring import ThreadRollouts

RETRY_SECONDS = 0.05


class RolloutsRoute:
    def __init__(
        self, database: sqlite3.Connection, blobs: Blobs | None, lag: LagTracker, metrics: CacheMetrics
    ) -> None:
        self._database, self._blobs, self._lag, self._metrics = database, blobs, lag, metrics
        self._responses = ResponseBuilder(database)

    async def owner(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        """Say whose a thread is, as soon as the cache has heard of it."""
        query = Query(request, "session", "wait_ms")
        deadline = time.monotonic() + query.number("wait_ms", 0, 0, MAX_WAIT_MS) / 1000
        while True:
            try:
                epochs = self._conversation(request, query, scope)
                return await respond(request, body_of(encode(owner_of(self._database, epochs))))
            except NotFound:
                if time.monotonic() >= deadline:
                    self._metrics.restores.labels("unknown").inc()
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def get(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        query = Query(request, "session", "barrier", "after_turn", "have", "wait_ms")
        deadline = time.monotonic() + query.number("wait_ms", DEFAULT_WAIT_MS, 0, MAX_WAIT_MS) / 1000
        with ExitStack() as files:
            while True:
                epochs = self._conversation(request, query, scope)
                doubts, is_late = self._doubts(epochs[-1].session, scope, query), time.monotonic() > deadline
                if is_late or not doubts:

                    def write(database: sqlite3.Connection, out: Write, doubts: list[str] = doubts) -> ThreadRollouts:
                        found = conversation_with(
                            database, request.match_info["thread_id"], scope, query.get("session")
                        )
                        builder = RolloutBuilder(database, found, scope, self._blobs)
                        answer = builder.build(request.match_info["thread_id"], query.get("have"))
                        answer.reasons += doubts
                        out(encode(answer))
                        return answer

                    answer, body = await self._responses.build(write, files)
                    if is_late or "missing_mapping" not in answer.reasons or "sequence_gap" in answer.reasons:
                        self._metrics.restores.labels("behind" if doubts else _outcome(answer)).inc()
                        return await respond(request, body)
                    files.close()
                await self._lag.changed("", RETRY_SECONDS)  # A barrier has no session.

    def _conversation(self, request: web.Request, query: Query, scope: Scope) -> list[Epoch]:
        try:
            epochs = conversation_with(self._database, request.match_info["thread_id"], scope, query.get("session"))
        except AmbiguousThread as error:
            self._metrics.restores.labels("ambiguous").inc()
            raise Refusal(409, "ambiguous_thread", str(error)) from None
        refuse_while_catching_up(self._lag, epochs[-1].session, Histories(self._database, scope=scope))
        return epochs

    def _doubts(self, session: str, scope: Scope, query: Query) -> list[str]:
        histories, barrier, turn = Histories(self._database, scope=scope), query.get("barrier"), query.get("after_turn")
        doubts = {
            "cache_behind": self._lag.is_behind(session, histories),
            "barrier_not_arrived": barrier is not None and not has_barrier(self._database, barrier),
            "turn_not_arrived": turn is not None and not histories.has_completed(session, turn),
        }
        return [reason for reason, holds in doubts.items() if holds]


def _outcome(answer: ThreadRollouts) -> str:
    if answer.reasons:
        return "incomplete"
    return "unchanged" if answer.threads[0].lines is None else "from_history" if answer.not_restored else "complete"
