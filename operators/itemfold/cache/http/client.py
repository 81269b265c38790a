"""Asking a running cache."""

import http.client
import urllib.error
import urllib.request
from collections.abc import Iterable
from urllib.parse import urlencode

import msgspec

from itemfold.cache.listing import Page
from itemfold.errors import ItemfoldError

DEFAULT_URL = "http://127.0.0.1:8464"
_ADVICE = {
    401: ": give its token with --token-file or ITEMFOLD_TOKEN",
    410: ": it has no such session, but part of the topics left before it had read them",
}


class RemoteCache:
    def __init__(self, url: str, token: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise ItemfoldError("a cache's address begins with http:// or https://")
        self.url, self._token = url.rstrip("/"), token

    def get(self, path: str) -> bytes | None:
        """Fetch a path, or return None if the cache does not have what it names."""
        request = urllib.request.Request(self.url + path)
        if self._token:
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                body: bytes = response.read()
                return body
        except urllib.error.HTTPError as error:
            if error.code == 404 and b'"unknown_' in error.read(100):
                return None
            advice = _ADVICE.get(error.code, "")
            raise ItemfoldError(f"the cache at {self.url} answers {error.code} {error.reason}{advice}") from None
        except (OSError, http.client.HTTPException) as error:
            raise ItemfoldError(
                f"cannot reach the cache at {self.url}: {getattr(error, 'reason', error)}. Check --cache-url"
            ) from None

    def page(self, query: Iterable[tuple[str, object]]) -> Page:
        try:
            return msgspec.json.decode(self.get(f"/v1/sessions?{urlencode(list(query))}") or b"", type=Page)
        except ValueError:
            raise ItemfoldError(f"{self.url} is no cache that this version can read. Check --cache-url") from None
