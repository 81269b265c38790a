"""A marker on disk for each running turn, so that the next tap can finish what a killed one began."""

import fcntl
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec


class OpenTurn(msgspec.Struct):
    session: str | None
    home: bytes
    thread: str
    turn: str
    labels: dict[str, str] = {}


class OpenTurnMarkers:
    """Keeps a file for each running turn, locked for as long as its tap lives. With no folder or room it keeps none."""

    def __init__(self, folder: Path | None, commit: Callable[[], None]) -> None:
        """Prepare to call `commit` before a marker is removed, so that its turn is stored by then."""
        self._folder, self._commit = folder, commit
        self._own: dict[str, tuple[Path, BinaryIO]] = {}

    def put(self, turn: OpenTurn) -> None:
        self.remove(turn.thread)
        if self._folder is None:
            return
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            draft = self._folder / f"{uuid.uuid4()}.draft"
            file = draft.open("wb", buffering=0)
            self._own[turn.thread] = draft, file
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(msgspec.json.encode(turn))
            self._own[turn.thread] = draft.rename(draft.with_suffix(".json")), file

    def remove(self, thread: str) -> None:
        if own := self._own.pop(thread, None):
            self._commit()
            with own[1], suppress(OSError):
                own[0].unlink()

    def abandoned(self) -> Iterator[OpenTurn]:
        """Yield the turns of dead taps. Each marker is removed once the caller has dealt with it."""
        for path in sorted(self._folder.glob("*.json"), key=_age) if self._folder else ():
            with suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(file.fileno()).st_nlink:
                    with suppress(msgspec.DecodeError):
                        yield msgspec.json.decode(file.read(), type=OpenTurn)
                    self._commit()
                    path.unlink()


def _age(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0
