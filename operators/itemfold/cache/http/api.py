"""Registers the cache's routes, behind its checks of tokens and its handling of errors."""

import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from datetime import UTC
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import UNSET

from itemfold.blobs.store import Blobs
from itemfold.cache.activity_buffer import ActivityBuffer
from itemfold.cache.archive.archive import Archive
from itemfold.cache.freshness import OperatorWatch, freshness
from itemfold.cache.history import Histories, HistoryVerdict
from itemfold.cache.http.access import Access
from itemfold.cache.http.ag_ui import AgUiRoute
from itemfold.cache.http.bodies import JSON, ResponseBuilder, Write, respond_json
from itemfold.cache.http.changes import ChangesRoute
from itemfold.cache.http.feed import FeedRoute
from itemfold.cache.http.histories import HistoryRoute
from itemfold.cache.http.inspector import add_inspector
from itemfold.cache.http.openapi import description
from itemfold.cache.http.problems import Query, Refusal, bad_request, cache_behind, refuse_while_catching_up
from itemfold.cache.http.rollouts import RolloutsRoute
from itemfold.cache.http.streams import EventStreams
from itemfold.cache.lag import LagTracker
from itemfold.cache.listing import DEFAULT_LIMIT, MAX_LIMIT, Filter, Listing, decode_cursor, parse_time
from itemfold.cache.scope import NotFound, Scope, own_scope, own_session, require_conversation
from itemfold.cache.search.indexer import Indexer
from itemfold.cache.transcript.conversation import TranscriptBuilder
from itemfold.cache.transcript.writing import Format, write_transcript
from itemfold.observe.http import add_service_routes
from itemfold.observe.logs import log
from itemfold.observe.metrics import CacheMetrics
from itemfold.pricing.prices import LIST_PRICES, Prices
from itemfold.wire.jsontext import encode
from itemfold.wire.labels import labels_from_pairs

MAX_URL_BYTES = 32 * 1024
"""Room for the longest session id and turn id, percent-encoded."""
MARKDOWN = "text/markdown; charset=utf-8"
Route = Callable[[web.Request, Scope], Awaitable[web.StreamResponse]]


class Api:
    def __init__(
        self,
        database: sqlite3.Connection,
        lag: LagTracker,
        metrics: CacheMetrics,
        access: Access,
        blobs: Blobs | None = None,
        buffer: ActivityBuffer | None = None,
        archive: Archive | None = None,
        prices: Prices = LIST_PRICES,
        operator: OperatorWatch | None = None,
    ) -> None:
        self._archive, self._operator = archive, operator
        self._open_transcript = partial(TranscriptBuilder, blobs=blobs, is_live=bool(buffer), prices=prices)
        self._database, self._lag, self._metrics = database, lag, metrics
        self._access, self._blobs, self._buffer = access, blobs, buffer
        self._responses, self._listing = ResponseBuilder(database), Listing(prices)
        self._indexer = Indexer(database, blobs, *((archive.opened, archive.is_reading_catalog) if archive else ()))
        metrics.search_pending.set_function(self._indexer.count_pending)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._problems], handler_args={"max_line_size": MAX_URL_BYTES})
        session = r"/v1/sessions/{id:[\s\S]+}"  # The default refuses braces, and a proxy may have decoded the slashes.
        rollouts = RolloutsRoute(self._database, self._blobs, self._lag, self._metrics)
        streams = EventStreams(self._database, self._buffer, self._lag, self._metrics, self._load)
        routes: dict[str, Route] = {
            "/v1/sessions": self._sessions,
            f"{session}/history": HistoryRoute(self._database, self._blobs, self._lag, self._metrics).get,
            f"{session}/transcript": self._transcript,
            f"{session}/changes": ChangesRoute(self._database, self._lag, self._open_transcript).get,
            f"{session}/activity": FeedRoute(self._database, streams).get,
            f"{session}/ag-ui": AgUiRoute(self._database, streams, self._open_transcript).get,
            "/v1/threads/{thread_id}": rollouts.owner,
            "/v1/threads/{thread_id}/rollouts": rollouts.get,
            "/v1/identities/{public_id}": self._identity,
            "/v1/archive": self._archive_status,
            "/v1/status": self._status,
            "/openapi.json": self._description,
        }
        for path, route in routes.items():
            app.router.add_get(path, self._authorized(route), allow_head=not path.endswith(("/activity", "/ag-ui")))
        app.router.add_post(f"{session}/ag-ui", self._authorized(routes[f"{session}/ag-ui"]))
        app.cleanup_ctx.append(self._indexer.run_with)
        if self._operator:
            app.cleanup_ctx.append(self._operator.run_with)
        add_inspector(app)
        self._access.allow_origins(app)
        add_service_routes(app, self._metrics.registry, health=lambda: None, ready=lambda: self._lag.why_not_ready)
        return app

    @web.middleware
    async def _problems(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            response = await handler(request)
        except Refusal as refusal:
            response = refusal.response
        except web.HTTPClientError as error:
            response = Refusal(error.status, "no_such_route", "see /openapi.json for the routes").response
        except Exception:
            log.exception("a request failed")
            response = Refusal(500, "internal_error", "see the cache's log").response
        if request.path not in ("/metrics", "/healthz", "/readyz"):
            self._metrics.requests.labels(f"{response.status // 100}xx").inc()
        return response

    def _authorized(self, route: Route) -> Handler:
        async def handler(request: web.Request) -> web.StreamResponse:
            scope = own_scope(self._database, self._access.scope_of(request))
            scope = scope._replace(epoch=request.query.get("epoch"))
            if not request.raw_path.isascii():
                raise bad_request("percent-encode the URL")
            async with AsyncExitStack() as loaded:
                await self._load(request, scope, loaded)
                while True:
                    try:
                        return await route(request, own_scope(self._database, scope))
                    except NotFound as unknown:
                        # While the route waited, its session may have turned up among the cold ones.
                        if "public_id" in request.match_info or not await self._load(request, scope, loaded):
                            raise self._not_found(unknown, request.match_info.get("id"), scope) from None

        return handler

    async def _load(self, request: web.Request, scope: Scope, loaded: AsyncExitStack) -> bool:
        """Keep the session that a path names loaded, whichever kind of id names it. Return whether it was cold."""
        names = {"session" if key == "id" else key: value for key, value in request.match_info.items()}
        if request.path == "/v1/sessions" and scope.bare_id:
            names = {"session": scope.bare_id}  # Events that wait for it may be a second owner's.
        if not (self._archive and names):
            return False
        try:
            return await loaded.enter_async_context(self._archive.using(scope, **names))
        except OSError:
            if self._lag.backlog.numbers:
                raise cache_behind(self._lag) from None
            detail = "the session is in the archive, which cannot be read now"
            raise Refusal(503, "archive_unavailable", detail, {"Retry-After": "1"}) from None

    def _not_found(self, unknown: NotFound, session: str | None, scope: Scope) -> Refusal:
        """Choose the refusal for something that was not found.

        A harness may take 404 for a new conversation, so only a cache that has caught up says it.
        """
        lag, histories = self._lag, Histories(self._database, scope=scope)
        if lag.is_behind(session, histories) if session else lag.why_not_ready or lag.behind:
            return cache_behind(lag)
        detail = f"the cache has no such {unknown.what}"
        if self._archive and self._archive.may_have_lost(session):
            return Refusal(410, "events_lost", f"{detail}, but it has missed records, or could not read them")
        if scope.bare_id:
            detail += ". If several owners have used the session id, only a token with labels opens it"
        return Refusal(404, f"unknown_{unknown.what}", detail)

    async def _sessions(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        query = Query(
            request, "session", "requested_id", "label", "verdict", "search", "since", "until", "limit", "after"
        )
        wanted = Filter(
            limit=query.number("limit", DEFAULT_LIMIT, 1, MAX_LIMIT), requested_id=query.get("requested_id")
        )
        if (session := query.get("session")) is not None:
            wanted.session = own_session(self._database, session, scope.labels)
        wanted.verdict = query.choice("verdict", HistoryVerdict) if query.get("verdict") else None
        try:
            wanted.labels = labels_from_pairs(query.getall("label", []))
            wanted.after = decode_cursor(after) if (after := query.get("after")) else wanted.after
        except ValueError:
            raise bad_request("each label is KEY=VALUE, and `after` is a page's `next`") from None
        try:
            wanted.since_ms = parse_time(since, UTC) if (since := query.get("since")) else None
            wanted.until_ms = parse_time(until, UTC) if (until := query.get("until")) else None
        except ValueError:
            raise bad_request("`since` and `until` are in ISO 8601, or in milliseconds since 1970") from None
        if text := query.get("search"):
            await self._indexer.catch_up(scope)
        search = self._indexer.search(text) if text else None
        lag, backlog = self._lag, self._lag.backlog  # As it is when the snapshot is taken.
        if (named := wanted.requested_id if wanted.session is None else wanted.session) is not None:
            refuse_while_catching_up(lag, named, Histories(self._database, scope=scope))
        elif backlog.numbers and lag.problem:
            raise cache_behind(lag)

        def write(database: sqlite3.Connection, out: Write) -> None:
            histories = Histories(database, scope=scope)
            is_behind, is_withheld = (partial(test, histories=histories) for test in (lag.is_behind, backlog.has))
            page = self._listing.page(database, scope, wanted, is_behind, is_withheld, search)
            page.loading = lag.loading or UNSET
            out(encode(page))

        return await self._responses.answer(request, write)

    async def _transcript(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        session = own_session(self._database, request.match_info["id"], scope.labels)
        wanted = Query(request, "format", "epoch").choice("format", Format)
        histories = Histories(self._database, scope=scope)
        refuse_while_catching_up(self._lag, session, histories)
        require_conversation(self._database, session, scope)
        reasons = self._lag.reasons(session, histories)

        def write(database: sqlite3.Connection, out: Write) -> None:
            write_transcript(self._open_transcript(database, session, scope, caller_reasons=reasons), wanted, out)

        return await self._responses.answer(request, write, JSON if wanted == "json" else MARKDOWN)

    async def _identity(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        histories = Histories(self._database, scope=scope)
        identity = histories.identity(request.match_info["public_id"])
        refuse_while_catching_up(self._lag, identity.session, histories)
        return await respond_json(request, identity)

    async def _archive_status(self, request: web.Request, scope: Scope) -> web.StreamResponse:
        if scope.session or scope.labels:
            raise Refusal(403, "forbidden", "a tenant's token cannot see the archive: use the cache's own token")
        if not self._archive:
            raise Refusal(404, "unknown_archive", "a page that is served from files has no archive")
        is_index_clean, status = await self._indexer.finish_erasing(), self._archive.status()
        status.is_erasing |= not is_index_clean or bool(self._lag.backlog.suspects)
        return await respond_json(request, status)

    async def _status(self, request: web.Request, _: Scope) -> web.StreamResponse:
        return await respond_json(request, freshness(self._lag, self._operator))

    async def _description(self, request: web.Request, _: Scope) -> web.StreamResponse:
        return await respond_json(request, description())
