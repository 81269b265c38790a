"""Asks a running cache. A tap loads this too, so it needs none of the cache's own modules until it lists sessions."""

import http.client
import urllib.error
import urllib.request
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlencode

import msgspec

from itemfold.errors import ItemfoldError

if TYPE_CHECKING:
    from itemfold.cache.listing import Page

DEFAULT_URL = "http://127.0.0.1:8464"
Answer = TypeVar("Answer")
Parameters = Iterable[tuple[str, object]]


class CacheError(ItemfoldError):
    """A request failed. `status` is 0 if no usable answer came, and `code` is the `error` that the cache named."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class RemoteCache:
    def __init__(self, url: str, token: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise ItemfoldError("a cache's address begins with http:// or https://")
        self.url, self._token = url.rstrip("/"), token

    def fetch(self, path: str, seconds: float = 60) -> bytes:
        """Return a path's body, or raise CacheError."""
        request = urllib.request.Request(self.url + path)
        if self._token:
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with urllib.request.urlopen(request, timeout=seconds) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise self._refusal(error) from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise CacheError(f"cannot reach the cache at {self.url}: {cause}. Check the address") from None

    def get(self, path: str, query: Parameters, shape: type[Answer], seconds: float = 60) -> Answer:
        """Return a route's answer, or raise CacheError."""
        try:
            return msgspec.json.decode(self.fetch(f"{path}?{urlencode(list(query))}", seconds), type=shape)
        except ValueError:
            raise CacheError(f"{self.url} is no cache that this version can read. Check the address") from None

    def page(self, query: Parameters) -> "Page":
        from itemfold.cache.listing import Page

        return self.get("/v1/sessions", query, Page)

    def _refusal(self, error: urllib.error.HTTPError) -> CacheError:
        problem: dict[str, str] = {}
        with error, suppress(OSError, ValueError):
            problem = msgspec.json.decode(error.read(10_000), type=dict[str, str])
        advice = ". Give its token with --token-file or ITEMFOLD_TOKEN" if error.code == 401 else ""
        message = f"the cache at {self.url} answers {error.code}: {problem.get('detail') or error.reason}{advice}"
        return CacheError(message, error.code, problem.get("error", ""))
