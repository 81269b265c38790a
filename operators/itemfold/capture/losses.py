"""Sessions that lost records when there was no room to say so.

Each is noted in the name of an empty file, which a full disk still has room for.
"""

import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import defaultdict
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_PIECE = 160
"""Of a session's id, in a file's name. A longer id takes several files."""


class Losses:
    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._own: set[str] = set()

    @property
    def has_news(self) -> bool:
        """Whether this process has noted a loss that is still to be reported."""
        return bool(self._own)

    def note(self, session: str) -> None:
        self._own.add(session)
        with suppress(OSError):
            for file in self._files(session):
                file.touch(0o600)

    def sessions(self) -> set[str]:
        pieces: dict[str, list[str]] = defaultdict(list)
        with suppress(OSError):
            for name in sorted(name for name in os.listdir(self._folder) if name.startswith(self._prefix)):  # noqa: PTH208
                digest, _, piece = name.removeprefix(self._prefix).partition(".")
                pieces[digest].append(piece.partition(".")[2])
        found = set(self._own)
        for digest, parts in pieces.items():
            with suppress(ValueError):
                if _digest(session := urlsafe_b64decode("".join(parts)).decode()) == digest:
                    found.add(session)
        return found

    def forget(self, session: str) -> None:
        self._own.discard(session)
        with suppress(OSError):
            for file in self._files(session):
                file.unlink()

    def _files(self, session: str) -> list[Path]:
        text = urlsafe_b64encode(session.encode()).decode()
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        return [self._folder / f"{self._prefix}{_digest(session)}.{n:03}.{piece}" for n, piece in enumerate(pieces)]


def _digest(session: str) -> str:
    return sha256(session.encode()).hexdigest()[:12]
