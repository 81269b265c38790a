"""Sessions that lost records when there was no room to say so.

Each is noted in the name of an empty file, which a full disk still has room for.
"""

import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import defaultdict
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from itemfold.capture.owners import Owner

_PIECE = 160
"""How many characters of an encoded owner go in one file's name. A longer owner takes several files."""


class Losses:
    """The owners whose losses have not been reported yet, whichever process noted them."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._own: set[Owner] = set()

    @property
    def has_news(self) -> bool:
        """Whether this process has noted a loss that is still to be reported."""
        return bool(self._own)

    def note(self, owner: Owner) -> None:
        self._own.add(owner)
        with suppress(OSError):
            for file in self._files(owner):
                file.touch(0o600)

    def owners(self) -> set[Owner]:
        pieces: dict[str, list[str]] = defaultdict(list)
        with suppress(OSError):
            for name in sorted(name for name in os.listdir(self._folder) if name.startswith(self._prefix)):  # noqa: PTH208
                digest, _, piece = name.removeprefix(self._prefix).partition(".")
                pieces[digest].append(piece.partition(".")[2])
        found = set(self._own)
        for digest, parts in pieces.items():
            with suppress(ValueError):
                if _digest(owner := Owner.from_bytes(urlsafe_b64decode("".join(parts)))) == digest:
                    found.add(owner)
        return found

    def forget(self, owner: Owner) -> None:
        self._own.discard(owner)
        with suppress(OSError):
            for file in self._files(owner):
                file.unlink()

    def _files(self, owner: Owner) -> list[Path]:
        text = urlsafe_b64encode(bytes(owner)).decode()
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        return [self._folder / f"{self._prefix}{_digest(owner)}.{n:03}.{piece}" for n, piece in enumerate(pieces)]


def _digest(owner: Owner) -> str:
    return sha256(bytes(owner)).hexdigest()[:12]
