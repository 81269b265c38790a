"""Records to a file, in place of Kafka."""

import mmap
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from itemfold.capture.chains import Link, Outgoing, link_up, role_of
from itemfold.capture.holding import in_background
from itemfold.capture.losses import Losses
from itemfold.capture.markers import loss_marker
from itemfold.capture.owners import Owner
from itemfold.capture.sent import SentBefore
from itemfold.wire.codex.rollouts import UNREADABLE


class _Method(Struct):
    method: str | None = None


class _Written(Struct):
    connection: str
    sequence: int
    previous: str
    message: _Method
    labels: dict[str, str] = {}
    sent: dict[str, str] = {}
    """At the end of a turn, the digest of all that the recording has of its thread's rollout."""


class FileSink:
    """Appends records to a file, so that a session's taps can share one recording."""

    open_turns: Path | None = None
    owners: Path | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        self._losses = Losses(path.parent, f".{sha256(os.fsencode(path.name)).hexdigest()[:8]}.lost.")
        self._links: dict[Owner, Link | None] = {}
        self._has_earlier_lines = path.is_file() and path.stat().st_size > 0
        self._is_mid_line = False
        if self._has_earlier_lines:  # An earlier tap may have died in the middle of one.
            with self._mapped() as content:
                self._is_mid_line = content[-1:] != b"\n"
        self._write_losses()

    def is_full(self) -> bool:
        return False

    def append(self, batch: list[Outgoing]) -> None:
        links = link_up(batch, self._latest_link, lambda _: self._links)
        self._write(batch)
        self._links |= links

    def sent_before(self, owner: Owner, threads: list[str]) -> Future[SentBefore]:
        """Find out how much of these threads' rollouts the recording has."""

        def search() -> SentBefore:
            digests: dict[str, int] = {}
            for written in filter(None, self._lines_of(owner)):
                digests = {name: int(text, 16) for name, text in written.sent.items() if name in threads} | digests
                if len(digests) == len(threads):
                    break
            return SentBefore(digests)

        return in_background(search)

    def delivery(self, owner: Owner) -> Callable[[], bool]:
        return lambda: True

    def _latest_link(self, owner: Owner) -> Link | None:
        if owner in self._links or not (owner.session and self._has_earlier_lines):
            return self._links.get(owner)
        # A line that is cut short marks its session anyway, and one from elsewhere has no chain.
        if (last := next(self._lines_of(owner), None)) and role_of(last.message.method) == "link":
            return last.connection, last.sequence
        sequence, _, connection = last.previous.partition("@") if last else ("", "", "")
        return (connection or last.connection, int(sequence)) if last and sequence.isdecimal() else None

    def _lines_of(self, owner: Owner) -> Iterator[_Written | None]:
        """Yield the owner's lines since its session was last closed, latest first. None is an unreadable one."""
        if not (self._path.is_file() and self._path.stat().st_size):
            return
        with self._mapped() as content:
            start, at = encode({"session": owner.session})[:-1] + b",", len(content)
            while (at := content.rfind(start, 0, at)) >= 0:
                if at and content[at - 1 : at] != b"\n":
                    continue
                try:
                    written = decode(content[at : content.find(b"\n", at) % (len(content) + 1)], type=_Written)
                except UNREADABLE:
                    yield None
                    continue
                writer = Owner.of(owner.session, written.labels)
                if role_of(written.message.method) == "end" and writer.shares_session_with(owner):
                    return
                if writer == owner:
                    yield written

    @contextmanager
    def _mapped(self) -> Iterator[mmap.mmap]:
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            yield content

    def _write(self, batch: list[Outgoing]) -> None:
        lines = [b"\n"] if self._is_mid_line else []
        for each in batch:
            r = each.record
            line: dict[str, object] = {"session": r.session} | ({"labels": r.labels} if r.labels else {})
            if each.mark:
                line["sent"] = {each.thread: f"{each.mark.digest:032x}"}
            line.update(direction=r.direction, connection=r.connection, sequence=r.sequence, previous=r.previous)
            lines.append(encode(line | {"message": Raw(r.value or b"")}) + b"\n")
        rest, self._is_mid_line = memoryview(b"".join(lines)), True
        while rest:
            rest = rest[self._file.write(rest) :]
        self._is_mid_line = False

    def note_loss(self, owner: Owner) -> None:
        self._losses.note(owner)

    def _write_losses(self) -> None:
        with suppress(OSError):
            for owner in self._losses.owners():
                self._write([Outgoing(owner, owner.record(loss_marker(None, "could not be stored")), "aside")])
                self._losses.forget(owner)

    def flush(self, seconds: float, *, through_outage: bool = True) -> bool:
        return True

    def close(self) -> None:
        self._write_losses()
        self._file.close()
