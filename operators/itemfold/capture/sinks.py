"""Where a publisher's records go: through the spool to Kafka, or to a file."""

import logging
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Raw, Struct
from msgspec.json import encode

from itemfold.capture.chains import Link, Role, chain, role_of
from itemfold.capture.losses import Losses
from itemfold.capture.markers import loss_marker
from itemfold.capture.owners import OWNERS, Owner
from itemfold.capture.spooling.sender import LINGER_SECONDS, Sender
from itemfold.capture.spooling.spool import OPEN_TURNS, Spool, spool_folder
from itemfold.kafka.connection import Connection
from itemfold.wire.records import Record

log = logging.getLogger("itemfold")


class KafkaSink:
    def __init__(self, connection: Connection, spool_dir: Path | None, max_bytes: int, compression: str | None) -> None:
        _ = connection.ssl_context  # Bad TLS files should fail now, not in the background.
        self._spool = Spool(spool_folder(connection, spool_dir), max_bytes)
        self._sender = Sender(self._spool, connection, compression)
        self.notes: Path | None = self._spool.folder / OPEN_TURNS
        self.owners: Path | None = None if self._spool.is_in_memory else self._spool.folder / OWNERS

    def is_full(self) -> bool:
        return self._spool.is_full()

    def append(self, records: list[Record], role: Role) -> None:
        self._spool.append(records, role)
        self._sender.wake()

    def note_loss(self, owner: Owner) -> None:
        """For when not even a marker could be stored."""
        self._spool.losses.note(owner)
        self._sender.wake()

    def flush(self, seconds: float) -> bool:
        spool, deadline = self._spool, time.monotonic() + seconds
        while (waiting := spool.unsent_sessions() or spool.losses.has_news) and time.monotonic() < deadline:
            time.sleep(LINGER_SECONDS)
        return not waiting

    def close(self) -> None:
        self._sender.stop()
        spool, unsent = self._spool, self._spool.unsent_sessions()
        if unsent and spool.is_in_memory:
            log.error("DROPPING %d events that waited in memory", spool.count())
            for owner in unsent:
                if owner.session:
                    spool.losses.note(owner)
        elif unsent:
            advice = "the next tap sends them, and so does `itemfold tap --drain`"
            log.warning("%d events are still in %s: %s", spool.count(), spool.folder, advice)
        spool.close()


class FileSink:
    """Appends, so that a session's taps can share one recording."""

    notes: Path | None = None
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

    def append(self, records: list[Record], role: Role) -> None:
        owner = Owner.of_record(records[0])
        link = chain(records, role, self._links[owner] if owner in self._links else self._earlier_link(owner))
        self._write(records)
        self._links[owner] = link
        if role == "end":
            self._closers.append(owner)
            self._links |= dict.fromkeys(filter(owner.shares_session_with, self._links))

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

    def flush(self, seconds: float) -> bool:
        return True

    def close(self) -> None:
        self._write_losses()
        self._file.close()


class _Method(Struct):
    method: str | None = None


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
