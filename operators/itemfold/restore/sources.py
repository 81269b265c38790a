"""Fetches a thread's rollouts from a cache, and says what any other source must do."""

import time
from contextlib import suppress
from typing import Literal, Protocol, TypeVar

from itemfold.cache.http.client import CacheError, RemoteCache
from itemfold.errors import ItemfoldError
from itemfold.wire.restoring import ThreadOwner, ThreadRollouts

Cause = Literal["unknown", "incomplete", "behind", "unreachable", "refused", "in_use", "unwritable"]
Answer = TypeVar("Answer")

ANSWER_SECONDS = 2.0
"""How long a cache may stay silent beyond the wait that it was asked for."""
BUILD_SECONDS = 60.0
RETRY_SECONDS = 0.2


class RestoreError(ItemfoldError):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Source(Protocol):
    """Where threads come from. Its methods raise RestoreError, and `session` chooses among those with the thread."""

    is_live: bool
    """It follows Kafka, and so can be behind."""

    def owner(self, thread: str, session: str | None, deadline: float) -> ThreadOwner: ...

    def rollouts(self, thread: str, session: str, deadline: float, **query: str | None) -> ThreadRollouts:
        """Return the thread's logs. `query` may have `have`, `barrier` and `after_turn`, as in the cache's route."""

    def is_stalled(self) -> bool:
        """Return whether it is known to gain nothing for now, so that waiting is in vain."""


class CacheSource:
    """Asks a cache, and asks again until the deadline while that is away or catching up."""

    is_live = True

    def __init__(self, url: str, token: str | None) -> None:
        self._cache = RemoteCache(url, token)

    def owner(self, thread: str, session: str | None, deadline: float) -> ThreadOwner:
        return self._get(f"/v1/threads/{thread}", {"session": session}, deadline, ANSWER_SECONDS, ThreadOwner)

    def rollouts(self, thread: str, session: str, deadline: float, **query: str | None) -> ThreadRollouts:
        path = f"/v1/threads/{thread}/rollouts"
        return self._get(path, query | {"session": session}, deadline, BUILD_SECONDS, ThreadRollouts)

    def is_stalled(self) -> bool:
        with suppress(CacheError):
            return self._cache.get("/v1/status", (), dict[str, object], ANSWER_SECONDS).get("operator") == "stalled"
        return False

    def _get(
        self, path: str, query: dict[str, str | None], deadline: float, more: float, shape: type[Answer]
    ) -> Answer:
        while True:
            wait = min(max(deadline - time.monotonic(), 0), 60)
            given = {name: value for name, value in query.items() if value} | {"wait_ms": str(round(wait * 1000))}
            try:
                return self._cache.get(path, given.items(), shape, wait + more)
            except CacheError as error:
                failure = _as_restore_error(error)
            if failure.cause not in ("unreachable", "behind") or time.monotonic() + RETRY_SECONDS > deadline:
                raise failure
            time.sleep(RETRY_SECONDS)


def _as_restore_error(error: CacheError) -> RestoreError:
    if error.code == "unknown_thread":
        why = "It was never recorded, has been erased, or is beyond what the token allows"
        return RestoreError("unknown", f"the cache has no such thread. {why}")
    if error.code == "no_such_route":
        return RestoreError("unreachable", "the cache has no route for threads. Upgrade it, or check its address")
    causes: dict[int, Cause] = {401: "refused", 403: "refused", 409: "refused", 410: "unknown"}
    cause = "behind" if error.code in ("cache_behind", "busy") else causes.get(error.status, "unreachable")
    return RestoreError(cause, str(error))
