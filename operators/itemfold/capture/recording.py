"""The sink that records to a file."""

import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Raw, Struct
from msgspec.json import encode

from itemfold.capture.chains import Link, Outgoing, chain, role_of
from itemfold.capture.holding import in_background
from itemfold.capture.losses import Losses
from itemfold.capture.markers import loss_marker
from itemfold.capture.owners import Owner
from itemfold.capture.sent import CONTENT, SentBefore, ends_a_turn_for_good, fingerprint
from itemfold.wire.codex import methods
from itemfold.wire.records import Record


class FileSink:
    """Appends records to a file, so that a session's taps can share one recording."""

    open_turns: Path | None = None
    owners: Path | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        self._losses = Losses(path.parent, f".{sha256(os.fsencode(path.name)).hexdigest()[:8]}.lost.")
        self._links: dict[Owner, Link | None] = {}
        self._closers: list[Owner] = []
        self._earlier_bytes = path.stat().st_size if path.is_file() else 0
        # An earlier tap may have died in the middle of a line.
        self._is_mid_line = False
        if self._earlier_bytes:
            with self._earlier() as earlier:
                self._is_mid_line = earlier[-1:] != b"\n"
        self._write_losses()

    @contextmanager
    def _earlier(self) -> Iterator[mmap.mmap]:
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as earlier:
            yield earlier

    def is_full(self) -> bool:
        return False

    def append(self, batch: list[Outgoing]) -> None:
        links: dict[Owner, Link | None] = {}
        for each in batch:
            owner = each.owner
            if owner not in links:
                links[owner] = self._links[owner] if owner in self._links else self._earlier_link(owner)
            links[owner] = chain(each.record, each.role, links[owner])
            if each.role == "end":
                self._closers.append(owner)
                links |= dict.fromkeys(filter(owner.shares_session_with, self._links | links))
        self._write([each.record for each in batch])
        self._links |= links

    def sent_before(self, owner: Owner, threads: list[str]) -> Future[SentBefore]:
        """Work out from the recording itself how much of each thread's rollout it has."""
        return in_background(lambda: SentBefore(_digests_in(self._path, owner) if self._path.is_file() else {}))

    def delivery(self, owner: Owner) -> Callable[[], bool]:
        return lambda: True

    def _earlier_link(self, owner: Owner) -> Link | None:
        if not (owner.session and self._earlier_bytes) or any(map(owner.shares_session_with, self._closers)):
            return None
        start = encode({"session": owner.session})[:-1] + b","
        # A line that is cut short marks its session anyway, and one from elsewhere has no chain.
        with self._earlier() as earlier, suppress(ValueError):
            end = len(earlier)
            while (at := earlier.rfind(start, 0, end)) >= 0:
                if at == 0 or earlier[at - 1 : at] == b"\n":
                    line = earlier[at : earlier.find(b"\n", at) % (len(earlier) + 1)]
                    written = msgspec.json.decode(line, type=_Written)
                    writer = Owner.of(owner.session, written.labels)
                    is_close = role_of(written.message.method) == "end"
                    if writer == owner or (is_close and writer.shares_session_with(owner)):
                        return _link_after(written)
                end = at
        return None

    def _write(self, records: list[Record]) -> None:
        lines = [b"\n"] if self._is_mid_line else []
        for r in records:
            headers = {
                "direction": r.direction,
                "connection": r.connection,
                "sequence": r.sequence,
                "previous": r.previous,
            }
            labels = {"labels": r.labels} if r.labels else {}
            lines.append(encode({"session": r.session, **labels, **headers, "message": Raw(r.value or b"")}) + b"\n")
        rest, self._is_mid_line = memoryview(b"".join(lines)), True
        while rest:
            rest = rest[self._file.write(rest) :]
        self._is_mid_line = False

    def note_loss(self, owner: Owner) -> None:
        self._losses.note(owner)

    def _write_losses(self) -> None:
        with suppress(OSError):
            for owner in self._losses.owners():
                self._write([owner.record(loss_marker(None, "could not be stored"))])
                self._losses.forget(owner)

    def flush(self, seconds: float, *, through_outage: bool = True) -> bool:
        return True

    def close(self) -> None:
        self._write_losses()
        self._file.close()


class _Thread(Struct):
    id: str


class _Subject(Struct, rename="camel"):
    thread_id: str = ""
    thread: _Thread | None = None


class _Source(Struct):
    by: str


class _Method(Struct):
    method: str | None = None


class _Message(_Method):
    params: _Subject | None = None
    rollout: _Source | None = None


class _Envelope(Struct):
    message: Raw
    labels: dict[str, str] = {}


class _Written(Struct):
    connection: str
    sequence: int
    previous: str
    message: _Method
    labels: dict[str, str] = {}


def _link_after(written: _Written) -> Link | None:
    role = role_of(written.message.method)
    if role == "link":
        return written.connection, written.sequence
    sequence, _, connection = written.previous.partition("@")
    return None if role == "end" else (connection or written.connection, int(sequence))


def _digests_in(path: Path, owner: Owner) -> dict[str, int]:
    """Return each thread's digest at the end of its last whole turn since the session was last closed."""
    start = encode({"session": owner.session})[:-1] + b","
    seen: dict[str, set[int]] = defaultdict(set)
    running: dict[str, int] = defaultdict(int)
    digests: dict[str, int] = {}
    with path.open("rb") as file:
        for line in file:
            if not line.startswith(start) or not (b'"rollout"' in line or methods.SESSION_CLOSED.encode() in line):
                continue
            with suppress(ValueError, RecursionError):
                envelope = msgspec.json.decode(line, type=_Envelope)
                value, writer = bytes(envelope.message), Owner.of(owner.session, envelope.labels)
                message = msgspec.json.decode(value, type=_Message)
                if message.method == methods.SESSION_CLOSED and writer.shares_session_with(owner):
                    seen, running, digests = defaultdict(set), defaultdict(int), {}
                if writer != owner or not (message.rollout and (about := message.params)):
                    continue
                thread = about.thread_id
                if about.thread and message.rollout.by == "catch_up":  # Its whole past follows.
                    seen[about.thread.id], running[about.thread.id] = set(), 0
                elif message.method in CONTENT and (found := fingerprint(value)) not in seen[thread]:
                    seen[thread].add(found)
                    running[thread] ^= found
                elif message.method == methods.TURN_COMPLETED and ends_a_turn_for_good(value):
                    digests[thread] = running[thread]
    return digests
