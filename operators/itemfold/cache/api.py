"""The cache's HTTP routes."""

import asyncio
import hmac
import re
import time
from contextlib import ExitStack, suppress
from typing import Any, get_args

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from itemfold.cache.bodies import Bodies, Body, Busy, Wanted, etag_of, respond
from itemfold.cache.freshness import Freshness
from itemfold.cache.history import CacheReason, Histories, Repairs, Unknown, View
from itemfold.cache.openapi import DEFAULT_WAIT_MS, MAX_WAIT_MS, Problem, description
from itemfold.observe.http import add_service_routes, is_loopback
from itemfold.observe.logs import log
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.events import MAIN

OPEN_PATHS = frozenset({"/metrics", "/healthz", "/readyz"})
HISTORY_PARAMETERS = ("timeline", "after_turn", "wait_ms", "view", "repairs")
MAX_URL_BYTES = 32 * 1024
"""Room for the longest session id and turn id, percent-encoded."""


class Api:
    def __init__(self, histories: Histories, freshness: Freshness, metrics: CacheMetrics, token: str | None) -> None:
        self._histories, self._bodies = histories, Bodies(histories)
        self._freshness = freshness
        self._metrics = metrics
        self._token = token

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], handler_args={"max_line_size": MAX_URL_BYTES})
        # The default pattern refuses braces, and a proxy may have decoded the slashes.
        app.router.add_get(r"/v1/sessions/{id:[\s\S]+}/history", self._history)
        app.router.add_get("/v1/identities/{public_id}", self._identity)
        app.router.add_get("/openapi.json", self._description)
        add_service_routes(app, self._metrics.registry, health=lambda: None, ready=lambda: self._freshness.problem)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in OPEN_PATHS:
            return await handler(request)
        try:
            refusal = self._refusal(request)
            response = await handler(request) if refusal is None else refusal
        except web.HTTPClientError as error:
            response = _problem(error.status, "no_such_route", "see /openapi.json for the routes")
        except Exception:
            log.exception("a request failed")
            response = _problem(500, "internal_error", "see the cache's log")
        self._metrics.requests.labels(f"{response.status // 100}xx").inc()
        return response

    def _refusal(self, request: web.Request) -> web.Response | None:
        if self._token is None:
            # A web page can point a name of its own at 127.0.0.1, and would then read conversations.
            if not is_loopback(re.sub(r":\d+$", "", request.host).strip("[]").lower()):
                return _problem(403, "forbidden_host", "without a token, the Host header must name loopback")
        else:
            scheme, _, token = request.headers.get("Authorization", "").partition(" ")
            given = token.strip().encode(errors="surrogateescape")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given, self._token.encode()):
                return _problem(401, "unauthorized", "send the bearer token", {"WWW-Authenticate": "Bearer"})
        return None if request.raw_path.isascii() else _problem(400, "bad_request", "percent-encode the URL")

    async def _history(self, request: web.Request) -> web.StreamResponse:
        query = request.query
        # A misspelt after_turn would otherwise give a stale history, and no sign of it.
        if not set(query) <= set(HISTORY_PARAMETERS):
            return _problem(400, "bad_request", f"the parameters are {', '.join(HISTORY_PARAMETERS)}")
        wait_ms = query.get("wait_ms", str(DEFAULT_WAIT_MS))
        if not re.fullmatch(r"[0-9]{1,6}", wait_ms) or int(wait_ms) > MAX_WAIT_MS:
            return _problem(400, "bad_request", f"wait_ms is a whole number from 0 to {MAX_WAIT_MS}")
        session, timeline, turn = request.match_info["id"], query.get("timeline", MAIN), query.get("after_turn")
        choices: dict[str, Any] = {}
        for name, allowed in (("view", get_args(View)), ("repairs", get_args(Repairs))):
            choices[name] = query.get(name, allowed[0])
            if choices[name] not in allowed:
                return _problem(400, "bad_request", f"{name} is {' or '.join(allowed)}")

        wanted = Wanted(session, timeline, **choices)
        with ExitStack() as files:
            try:
                body = await self._when_ready(wanted, turn, int(wait_ms), files)
            except Unknown as unknown:
                return self._not_found(unknown, self._is_behind(session))
            except Busy:
                return _problem(503, "busy", "too many large histories are being sent", {"Retry-After": "5"})
            self._metrics.histories.labels(body.judged.verdict).inc()
            self._metrics.blob_failures.inc("missing_blob" in body.judged.reasons)
            return await respond(request, body.etag, body.content)

    async def _when_ready(self, wanted: Wanted, turn: str | None, wait_ms: int, files: ExitStack) -> Body:
        """Once the turn, its mappings and the rest of any transaction are here, or at the deadline."""
        deadline = time.monotonic() + wait_ms / 1000
        while True:
            doubts, is_late = self._doubts(wanted.session, turn), time.monotonic() >= deadline
            if is_late or not (doubts if turn is not None else self._freshness.is_half_stored(wanted.session)):
                with self._metrics.history_duration.time():
                    body = await self._bodies.build(wanted, doubts, files)
                reasons = body.judged.reasons
                if is_late or turn is None or "missing_mapping" not in reasons or "sequence_gap" in reasons:
                    return body
                files.close()
            with suppress(TimeoutError):
                # What came during a long build has been announced already.
                async with asyncio.timeout(min(deadline - time.monotonic(), 1)):
                    await self._freshness.changed(wanted.session)

    def _is_behind(self, session: str) -> bool:
        return self._freshness.is_behind(session, self._histories.partitions)

    def _doubts(self, session: str, turn: str | None) -> list[CacheReason]:
        doubts: list[CacheReason] = ["cache_behind"] if self._is_behind(session) else []
        if turn is not None and not self._histories.has_completed(session, turn):
            doubts.append("turn_not_arrived")
        return doubts

    async def _identity(self, request: web.Request) -> web.StreamResponse:
        try:
            return await _tagged(request, self._histories.identity(request.match_info["public_id"]))
        except Unknown as unknown:
            return self._not_found(unknown, bool(self._freshness.problem or self._freshness.behind))

    def _not_found(self, unknown: Unknown, is_behind: bool) -> web.Response:
        # A harness may take 404 for a new conversation, so only a cache that has caught up says it.
        if is_behind:
            return _problem(
                503, "cache_behind", self._freshness.problem or "a partition is behind", {"Retry-After": "1"}
            )
        return _problem(404, f"unknown_{unknown.what}", f"the cache has no such {unknown.what}")

    async def _description(self, request: web.Request) -> web.StreamResponse:
        return await _tagged(request, description())


async def _tagged(request: web.Request, value: object) -> web.StreamResponse:
    content = msgspec.json.encode(value)
    return await respond(request, etag_of(content), content)


def _problem(status: int, error: str, detail: str, headers: dict[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(Problem(error, detail))
    return web.Response(status=status, body=body, content_type="application/json", headers=headers)
