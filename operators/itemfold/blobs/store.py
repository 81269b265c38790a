"""Offloads a message's long strings to blobs, and resolves their references."""

import re
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any

from itemfold.wire import references
from itemfold.wire.jsontext import BadRecord, encode, parse
from itemfold.wire.limits import excess
from itemfold.wire.references import LONG, PREFIX
from itemfold.wire.session_ids import requested_id

MAX_MESSAGE_BYTES = 256 * 1024 * 1024
"""The longest line that is read from a file, before its strings are taken out."""
_REFERENCE = re.compile(rf'"{PREFIX}([0-9a-f]{{64}})"'.encode())


class Blobs:
    """Stores long strings, in one folder for each session id that publishers use.

    A diverted session shares that folder.
    """

    def __init__(self, location: str | Path) -> None:
        from itemfold.blobs.backends import open_backend  # Most taps have no store, and start without it.

        self._backend = open_backend(location)

    def offload(self, session: str, value: bytes) -> bytes:
        """Store the message's long strings, and return it with references in their place. Raises OSError."""
        if (len(value) <= LONG and PREFIX.encode() not in value) or excess(value):
            return value
        stored: dict[str, str] = {}

        def refer(text: str) -> str:
            if len(text) <= LONG and not references.digest_in(text):
                return text
            if text not in stored:
                stored[text] = references.digest_of(content := text.encode())
                self._backend.put(_folder(session), stored[text], content)
            return PREFIX + stored[text]

        try:
            message = parse(value)
        except BadRecord:
            return value
        if message.get("blobs") is True:  # It is from a recording, and has its references.
            return value
        message = references.with_strings(message, refer)
        return encode(message | {"blobs": True}) if stored else value

    def resolve(self, session: str, value: Any, on_missing: Callable[[], object], *, strict: bool = False) -> Any:
        """Replace the references in a value with their blobs. A reference whose blob is missing or damaged stays.

        With `strict`, a store that cannot be read raises OSError.
        """

        def content_of(text: str) -> str:
            if not (digest := references.digest_in(text)):
                return text
            try:
                content = self._backend.get(_folder(session), digest)
                if references.digest_of(content) == digest:
                    return content.decode()
            except (FileNotFoundError, UnicodeDecodeError):
                pass
            except OSError:
                if strict:
                    raise
            on_missing()
            return text

        return references.with_strings(value, content_of)

    def has_any(self, session: str) -> bool:
        return bool(self.written(session))

    def written(self, session: str) -> dict[str, float]:
        """Return when each blob in the session's folder was last written, in seconds since 1970. Raises OSError."""
        return self._backend.written(_folder(session))

    def delete(self, session: str, only: Iterable[str] | None = None) -> int:
        """Delete these blobs of the session's folder, or all, and return how many went. Raises OSError."""
        names = list(self.written(session) if only is None else only)
        if names:
            self._backend.delete(_folder(session), names)
        return len(names)


def digests_in(json: bytes) -> set[str]:
    """Return the names of the blobs that an event refers to."""
    return {digest.decode() for digest in _REFERENCE.findall(json)}


def _folder(session: str) -> str:
    return sha256(requested_id(session).encode()).hexdigest()[:32]
