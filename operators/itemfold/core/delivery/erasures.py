"""The sessions that are refused. Only a digest of each one's id is kept."""

from contextlib import suppress
from hashlib import sha256

from itemfold.wire.codex import methods
from itemfold.wire.jsontext import BadRecord, parse
from itemfold.wire.limits import excess

_SIGNS = b'"blobs"', b"sessionErased"


def digest_of(session_id: str) -> bytes:
    return sha256(session_id.encode(errors="surrogatepass")).hexdigest()[:32].encode()


class Erasures:
    """In memory, and for ever."""

    def __init__(self) -> None:
        self.any = False
        self._digests: set[bytes] = set()

    def add(self, session_id: str, time_ms: int) -> None:
        self.any = True
        self._digests.add(digest_of(session_id))

    def has(self, session_id: str) -> bool:
        return digest_of(session_id) in self._digests


def calls_for_another_announcement(value: bytes | None) -> bool:
    """Whoever asks for the erasure again waits for one. And a publisher that has stored blobs needs them deleted."""
    with suppress(BadRecord):
        if value and any(sign in value for sign in _SIGNS) and not excess(value):
            message = parse(value)
            return message.get("blobs") is True or message.get("method") == methods.SESSION_ERASED
    return False
