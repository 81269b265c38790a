"""Who may read what."""

import hmac
import re

from aiohttp import web

from itemfold.cache.http.problems import Refusal
from itemfold.cache.scope import EVERYTHING, Scope
from itemfold.observe.http import is_loopback


class Access:
    def __init__(self, token: str | None = None) -> None:
        self._token = token

    def scope_of(self, request: web.Request) -> Scope:
        """Raises Refusal."""
        if self._token is None:
            # A web page can point a name of its own at 127.0.0.1, and would then read conversations.
            if not is_loopback(re.sub(r":\d+$", "", request.host).strip("[]").lower()):
                raise Refusal(403, "forbidden_host", "without a token, the Host header must name loopback")
            return EVERYTHING
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token.strip().encode(errors="surrogateescape")
        if scheme.lower() == "bearer" and hmac.compare_digest(given, self._token.encode()):
            return EVERYTHING
        raise Refusal(401, "unauthorized", "send the bearer token", {"WWW-Authenticate": "Bearer"})
