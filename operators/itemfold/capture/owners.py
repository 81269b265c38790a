"""A thread's owner, and the files that remember that owner for the life of the thread."""

import logging
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from itemfold.errors import ItemfoldError
from itemfold.wire.labels import MAX_LABELS, RULE, Labels, conflicting_key
from itemfold.wire.records import Direction, Record

log = logging.getLogger("itemfold")

OWNERS = "owners"
"""The name of the folder of owner files. There is one beside the spool, and one under `itemfold` in a Codex home."""
KEPT_SECONDS = 400 * 86_400
"""How long an owner outlasts its thread's rollout, which may only have been moved away for a while."""
_SEPARATOR = b"\xff"
_PLAIN_NAME = re.compile(r"[a-z0-9-]{1,100}")


class OwnerError(ItemfoldError):
    """A thread cannot have the owner that was asked for. The message never names the one that it has."""


class Owner(Struct, frozen=True):
    """A session and its labels."""

    session: str
    pairs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, session: str, labels: Mapping[str, str] | None = None) -> Self:
        return cls(session, tuple(sorted(labels.items())) if labels else ())

    @classmethod
    def of_record(cls, record: Record) -> Self:
        return cls.of(record.session or "", record.labels)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises ValueError."""
        session, _, labels = data.partition(_SEPARATOR)
        return cls.of(session.decode(), msgspec.json.decode(labels or b"{}", type=dict[str, str]))

    def __bytes__(self) -> bytes:
        return self.session.encode() + (_SEPARATOR + msgspec.json.encode(self.labels) if self.pairs else b"")

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.pairs)

    def shares_session_with(self, other: "Owner") -> bool:
        """Return whether the operator may put both owners' records in one session."""
        return self.session == other.session and not conflicting_key(self.labels, other.labels)

    def confirmed(self, session: str | None, labels: Mapping[str, str]) -> "Owner":
        """Return this owner with any labels that it lacked. Raises OwnerError if the arguments contradict it."""
        if session not in (None, self.session):
            raise OwnerError("the thread belongs to another session")
        if key := conflicting_key(labels, self.labels):
            raise OwnerError(f"the thread's owner has another value for the label `{key}`")
        if len(merged := self.labels | dict(labels)) > MAX_LABELS:
            raise OwnerError(RULE)
        return Owner.of(self.session, merged)

    def record(self, value: bytes, direction: Direction = "server") -> Record:
        return Record(self.session or None, value, direction=direction, labels=self.labels or None)


class _Entry(Struct):
    session: str
    labels: Labels
    root: str
    """The first thread of its family. Labels that are added later are kept there."""


def owners_folder(home: Path) -> Path:
    return home / "itemfold" / OWNERS


class OwnerFiles:
    """A private file for each thread, in several folders. Where those disagree, the first is right.

    No file is ever changed: added labels go in one with the next number. So the first writer wins, with no lock.
    """

    def __init__(self, writable: Iterable[Path] = (), read_only: Iterable[Path] = ()) -> None:
        self._writable = list(writable)
        self._folders = [*read_only, *self._writable]

    def find(self, thread: str) -> tuple[str, Owner] | None:
        """Return the root of the thread's family, and the owner. Raises OwnerError if a file cannot be read."""
        entries = self._entries(thread)
        if not entries:
            return None
        root, owner = entries[0].root, Owner.of(entries[0].session, entries[0].labels)
        for entry in entries[1:] + (self._entries(root) if root != thread else []):
            with suppress(OwnerError):
                owner = owner.confirmed(entry.session, entry.labels)
        return root, owner

    def remember(self, thread: str, root: str, owner: Owner) -> Owner:
        """Return the owner that the thread now has, which is another if some other writer came first."""
        failures = []
        for folder in self._writable:
            try:
                owner = _write(folder, thread, root, owner)
            except (OSError, ValueError) as error:
                failures.append(f"{folder}: {getattr(error, 'strerror', 'a file is damaged')}")
        if failures and len(failures) == len(self._writable):
            log.error("cannot remember the owner of the thread %r in %s", thread, " or ".join(failures))
        return owner

    def prune(self, living: set[str]) -> None:
        """Delete the owners of threads that have long had no rollout. Raises OSError and ValueError.

        `living` names the threads that have one. Their files, and those of their roots, are touched, so a file's time
        says when it was last needed.
        """
        folder = self._writable[0]
        roots = {entry.root for thread in living if (entry := _latest(folder, thread)[1])}
        kept = {_path(folder, thread, 0) for thread in living | roots}
        for first in list(folder.glob("*.0.json")):
            name = first.name.removesuffix(".0.json")
            if first in kept:
                os.utime(first)
            elif all(time.time() - file.stat().st_mtime > KEPT_SECONDS for file in _files(folder, name)):
                for file in (file for each in self._writable for file in reversed(_files(each, name))):
                    file.unlink()

    def _entries(self, thread: str) -> list[_Entry]:
        entries = []
        for folder in self._folders:
            try:
                entries.append(_latest(folder, thread)[1])
            except (OSError, ValueError):
                raise OwnerError(f"the file with the thread's owner cannot be read, in {folder}") from None
        return list(filter(None, entries))


def _path(folder: Path, thread: str, number: int) -> Path:
    name = thread if _PLAIN_NAME.fullmatch(thread) else sha256(thread.encode()).hexdigest()
    return folder / f"{name}.{number}.json"


def _files(folder: Path, thread: str) -> list[Path]:
    return [_path(folder, thread, number) for number in range(_latest(folder, thread)[0])]


def _latest(folder: Path, thread: str) -> tuple[int, _Entry | None]:
    """Return how many files the thread has, and what the last one says."""
    entry = None
    for number in count():
        try:
            entry = msgspec.json.decode(_path(folder, thread, number).read_bytes(), type=_Entry)
        except (FileNotFoundError, NotADirectoryError):
            break
    return number, entry


def _write(folder: Path, thread: str, root: str, wanted: Owner) -> Owner:
    while True:
        owner, (number, entry) = wanted, _latest(folder, thread)
        if entry:
            owner = known = Owner.of(entry.session, entry.labels)
            with suppress(OwnerError):
                owner = known.confirmed(wanted.session, wanted.labels)
            if owner == known:
                with suppress(OSError):  # It is in use, wherever its rollout is.
                    os.utime(_path(folder, thread, 0))
                return known
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        content = msgspec.json.encode(_Entry(owner.session, owner.labels, root))
        with draft(folder, content) as path, suppress(FileExistsError):
            os.link(path, _path(folder, thread, number))
            return owner


@contextmanager
def draft(folder: Path, content: bytes) -> Iterator[Path]:
    """Write a private file on disk, for the caller to link or move into place."""
    path = folder / f"{uuid.uuid4()}.draft"
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)
