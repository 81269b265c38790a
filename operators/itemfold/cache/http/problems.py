"""Reads a request's parameters, and words the refusals."""

import re
from typing import Any, get_args

import msgspec
from aiohttp import web

from itemfold.cache.history import Histories
from itemfold.cache.lag import LagTracker


class Problem(msgspec.Struct):
    """Why a request failed.

    - `error`: A code for programs.
    - `detail`: A sentence for people.
    """

    error: str
    detail: str


class Refusal(Exception):
    def __init__(self, status: int, error: str, detail: str, headers: dict[str, str] | None = None) -> None:
        body = msgspec.json.encode(Problem(error, detail))
        self.response = web.Response(status=status, body=body, content_type="application/json", headers=headers)


def bad_request(detail: str) -> Refusal:
    return Refusal(400, "bad_request", detail)


def cache_behind(lag: LagTracker) -> Refusal:
    is_suspect = lag.backlog.suspects and not lag.behind
    cause = "missed records may have erased this: see the cache's log" if is_suspect else "a partition is behind"
    return Refusal(503, "cache_behind", lag.why_not_ready or cause, {"Retry-After": "1"})


def refuse_while_catching_up(lag: LagTracker, session: str, histories: Histories) -> None:
    """Raise Refusal if the session's erasure may be among the events that are still to be read."""
    if lag.backlog.has(session, histories):
        raise cache_behind(lag)


class Query:
    def __init__(self, request: web.Request, *allowed: str) -> None:
        # A misspelt after_turn would otherwise give a stale history, and no sign of it.
        if not set(request.query) <= set(allowed):
            raise bad_request(f"the parameters are {', '.join(allowed)}")
        self.get, self.getall = request.query.get, request.query.getall

    def number(self, name: str, default: int, least: int, most: int) -> int:
        text = self.get(name, str(default))
        if not re.fullmatch(r"[0-9]{1,6}", text) or not least <= int(text) <= most:
            raise bad_request(f"{name} is a whole number from {least} to {most}")
        return int(text)

    def choice(self, name: str, words: Any) -> Any:
        """Return a parameter that must be one of these words. The first is the default."""
        if (word := self.get(name, get_args(words)[0])) not in get_args(words):
            raise bad_request(f"{name} is {' or '.join(get_args(words))}")
        return word
