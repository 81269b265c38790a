"""Where a thread's rollouts come from."""

import http.client
import time
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Literal, Protocol, TypeVar
from urllib.parse import urlencode

import msgspec

from itemfold.errors import ItemfoldError
from itemfold.wire.restoring import ThreadOwner, ThreadRollouts

Cause = Literal["unknown", "incomplete", "behind", "unreachable", "refused", "in_use", "unwritable"]
Answer = TypeVar("Answer")

ANSWER_SECONDS = 2.0
"""How long a cache may stay silent beyond the wait that it was asked for."""
BUILD_SECONDS = 60.0
RETRY_SECONDS = 0.2
UNKNOWN = "was never recorded, has been erased, or is beyond what the token allows"


class RestoreError(ItemfoldError):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Source(Protocol):
    """Both methods raise RestoreError. `session` only chooses among sessions that have the thread."""

    is_live: bool
    """It follows Kafka, and so can be behind."""

    def owner(self, thread: str, session: str | None, deadline: float) -> ThreadOwner: ...

    def rollouts(self, thread: str, session: str, deadline: float, **query: str | None) -> ThreadRollouts:
        """`query` may have `have`, `barrier` and `after_turn`, as the cache's route takes them."""


class _Problem(msgspec.Struct):
    error: str = ""
    detail: str = ""


class CacheSource:
    """Asks a cache, and asks again until the deadline while that is away or catching up."""

    is_live = True

    def __init__(self, url: str, token: str | None) -> None:
        self._url, self._token = url.rstrip("/"), token

    def owner(self, thread: str, session: str | None, deadline: float) -> ThreadOwner:
        return self._get(f"/v1/threads/{thread}", {"session": session}, deadline, ANSWER_SECONDS, ThreadOwner)

    def rollouts(self, thread: str, session: str, deadline: float, **query: str | None) -> ThreadRollouts:
        path = f"/v1/threads/{thread}/rollouts"
        return self._get(path, query | {"session": session}, deadline, BUILD_SECONDS, ThreadRollouts)

    def _get(
        self, path: str, query: dict[str, str | None], deadline: float, more: float, shape: type[Answer]
    ) -> Answer:
        while True:
            wait = min(max(deadline - time.monotonic(), 0), 60)
            given = {name: value for name, value in query.items() if value} | {"wait_ms": str(round(wait * 1000))}
            try:
                return msgspec.json.decode(self._fetch(f"{path}?{urlencode(given)}", wait + more), type=shape)
            except RestoreError as error:
                if error.cause not in ("unreachable", "behind") or time.monotonic() + RETRY_SECONDS > deadline:
                    raise
            except ValueError:
                raise RestoreError(
                    "unreachable", "what answers at the cache's address is no cache. Check the address"
                ) from None
            time.sleep(RETRY_SECONDS)

    def _fetch(self, path: str, seconds: float) -> bytes:
        request = urllib.request.Request(self._url + path)
        if self._token:
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with urllib.request.urlopen(request, timeout=seconds) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise _refusal(error) from None
        except (OSError, http.client.HTTPException) as error:
            raise RestoreError("unreachable", f"the cache does not answer: {getattr(error, 'reason', error)}") from None


def _refusal(error: urllib.error.HTTPError) -> RestoreError:
    problem = _Problem()
    with error, suppress(OSError, ValueError):
        problem = msgspec.json.decode(error.read(10_000), type=_Problem)
    if problem.error == "unknown_thread":
        return RestoreError("unknown", f"the cache has no such thread. It {UNKNOWN}")
    if problem.error == "no_such_route":
        return RestoreError("unreachable", "the cache has no route for threads. Upgrade it, or check its address")
    causes: dict[int, Cause] = {401: "refused", 403: "refused", 409: "refused", 410: "unknown"}
    cause = "behind" if problem.error in ("cache_behind", "busy") else causes.get(error.code, "unreachable")
    advice = ". Give its token with --token-file or ITEMFOLD_TOKEN" if error.code == 401 else ""
    return RestoreError(cause, f"the cache answers {error.code}: {problem.detail or error.reason}{advice}")
