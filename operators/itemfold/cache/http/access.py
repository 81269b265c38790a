"""Decides what a request may read, and which origins may call from a browser."""

import hmac
import re
import time
from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from itemfold.cache.http.problems import Refusal
from itemfold.cache.scope import EVERYTHING, Scope
from itemfold.observe.http import is_loopback

_EXPIRED = {"WWW-Authenticate": 'Bearer error="invalid_token", error_description="expired"'}
_CROSS_ORIGIN = {
    "Access-Control-Allow-Headers": "Authorization, Content-Type, Last-Event-ID, If-None-Match",
    "Access-Control-Expose-Headers": "ETag, Retry-After",
    "Access-Control-Max-Age": "3600",
}


class Access:
    def __init__(
        self,
        token: str | None = None,
        signing_key: str | None = None,
        origins: Iterable[str] = (),
        previous_key: str | None = None,
    ) -> None:
        self._token, self._origins = token, set(origins)
        self._keys = [key for key in (signing_key, previous_key) if key is not None]
        self.is_open = token is None and not self._keys

    def scope_of(self, request: web.Request) -> Scope:
        """Return what the request's token may read, or raise Refusal."""
        if self.is_open:
            # A web page can point a name of its own at 127.0.0.1, and would then read conversations.
            if not is_loopback(re.sub(r":\d+$", "", request.host).strip("[]").lower()):
                raise Refusal(403, "forbidden_host", "without a token, the Host header must name loopback")
            return EVERYTHING
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token.strip().encode(errors="surrogateescape")
        if scheme.lower() == "bearer":
            if self._token and hmac.compare_digest(given, self._token.encode()):
                return EVERYTHING
            from itemfold.cache.http.tokens import verify  # Its library takes a fifth of the time to start.

            for key in self._keys:
                if scope := verify(key, given):
                    if time.time() < scope.expires:
                        return scope
                    raise Refusal(401, "unauthorized", "the token has expired: get a new one", _EXPIRED)
        raise Refusal(401, "unauthorized", "send a bearer token that is current", {"WWW-Authenticate": "Bearer"})

    def allow_origins(self, app: web.Application) -> None:
        """Let pages of the listed origins call the routes. They still need a token."""

        @web.middleware
        async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
            is_asking = request.method == "OPTIONS" and request.headers.get("Origin") in self._origins
            return web.Response(status=204) if is_asking else await handler(request)

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            response.headers["Vary"] = "Origin"
            if (origin := request.headers.get("Origin", "")) in self._origins:
                response.headers.update(_CROSS_ORIGIN | {"Access-Control-Allow-Origin": origin})

        if self._origins:
            app.middlewares.append(preflight)
            app.on_response_prepare.append(add_headers)
