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
from itemfold.capture.spooling.courier import LINGER_SECONDS, Courier
from itemfold.capture.spooling.spool import NOTES, Spool, spool_folder
from itemfold.kafka.connection import Connection
from itemfold.wire.records import Record

log = logging.getLogger("itemfold")


class KafkaSink:
    def __init__(self, connection: Connection, spool_dir: Path | None, max_bytes: int, compression: str | None) -> None:
        _ = connection.ssl_context  # Bad TLS files should fail now, not in the background.
        self._spool = Spool(spool_folder(connection, spool_dir), max_bytes)
        self._courier = Courier(self._spool, connection, compression)
        self.notes: Path | None = self._spool.folder / NOTES

    def is_full(self) -> bool:
        return self._spool.is_full()

    def append(self, records: list[Record], role: Role) -> None:
        self._spool.append(records, role)
        self._courier.wake()

    def note_loss(self, session: str) -> None:
        """For when not even a marker could be stored."""
        self._spool.losses.note(session)
        self._courier.wake()

    def flush(self, seconds: float) -> bool:
        spool, deadline = self._spool, time.monotonic() + seconds
        while (waiting := spool.unsent_sessions() or spool.losses.has_news) and time.monotonic() < deadline:
            time.sleep(LINGER_SECONDS)
        return not waiting

    def close(self) -> None:
        self._courier.stop()
        spool, unsent = self._spool, self._spool.unsent_sessions()
        if unsent and spool.is_in_memory:
            log.error("DROPPING %d events that waited in memory", spool.count())
            for session in filter(None, unsent):
                spool.losses.note(session)
        elif unsent:
            advice = "the next tap sends them, and so does `itemfold tap --drain`"
            log.warning("%d events are still in %s: %s", spool.count(), spool.folder, advice)
        spool.close()


class FileSink:
    """Appends, so that a session's taps can share one recording."""

    notes: Path | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        self._losses = Losses(path.parent, f".{sha256(os.fsencode(path.name)).hexdigest()[:8]}.lost.")
        self._links: dict[str, Link | None] = {}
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
        session = records[0].session or ""
        link = chain(records, role, self._links[session] if session in self._links else self._earlier_link(session))
        self._write(records)
        self._links[session] = link

    def _earlier_link(self, session: str) -> Link | None:
        if not (session and self._earlier_bytes):
            return None
        start = encode({"session": session})[:-1] + b',"direction":'
        with self._earlier() as earlier, suppress(ValueError):
            end = len(earlier)
            while (at := earlier.rfind(start, 0, end)) >= 0:
                if at == 0 or earlier[at - 1 : at] == b"\n":
                    return _link_after(earlier[at : earlier.find(b"\n", at) % (len(earlier) + 1)])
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
            lines.append(encode({"session": r.session, **headers, "message": Raw(r.value or b"")}) + b"\n")
        rest, self._is_mid_line = memoryview(b"".join(lines)), True
        while rest:
            rest = rest[self._file.write(rest) :]
        self._is_mid_line = False

    def note_loss(self, session: str) -> None:
        self._losses.note(session)

    def _write_losses(self) -> None:
        with suppress(OSError):
            for session in self._losses.sessions():
                self._write([Record(session, loss_marker(None, "could not be stored"), direction="server")])
                self._losses.forget(session)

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


def _link_after(line: bytes) -> Link | None:
    """Raises ValueError for a line that is cut short, which marks its session anyway, or that has no chain."""
    written = msgspec.json.decode(line, type=_Written)
    role = role_of(written.message.method)
    if role == "link":
        return written.connection, written.sequence
    sequence, _, connection = written.previous.partition("@")
    return None if role == "end" else (connection or written.connection, int(sequence))
