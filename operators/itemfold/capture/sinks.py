"""Where a publisher's records go: through the spool to Kafka, or to a file."""

import logging
import os
import time
from pathlib import Path

from msgspec import Raw
from msgspec.json import encode

from itemfold.capture.courier import LINGER_SECONDS, Courier
from itemfold.capture.spool import NOTES, Spool, spool_folder
from itemfold.kafka.connection import Connection
from itemfold.wire.records import Record

log = logging.getLogger("itemfold")


class KafkaSink:
    def __init__(self, connection: Connection, spool_dir: Path | None, max_spool_bytes: int) -> None:
        _ = connection.ssl_context  # Bad TLS files should fail now, not in the background.
        self._spool = Spool(spool_folder(connection, spool_dir), max_spool_bytes)
        self._courier = Courier(self._spool, connection)
        self.notes: Path | None = self._spool.folder / NOTES

    def is_full(self) -> bool:
        return self._spool.is_full()

    def append(self, records: list[Record]) -> None:
        self._spool.append(records)
        self._courier.wake()

    def flush(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (waiting := self._spool.holds_own_records()) and time.monotonic() < deadline:
            time.sleep(LINGER_SECONDS)
        return not waiting

    def close(self) -> None:
        self._courier.stop()
        if self._spool.holds_own_records():
            advice = "the next tap sends them, and so does `itemfold tap --drain`"
            log.warning("%d events are still in %s: %s", self._spool.count(), self._spool.folder, advice)
        self._spool.close()


class FileSink:
    """Appends, so that a session's taps can share one recording."""

    notes: Path | None = None

    def __init__(self, path: Path) -> None:
        self._file = open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        # An earlier tap may have died in the middle of a line.
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as earlier:
                earlier.seek(-1, os.SEEK_END)
                if earlier.read(1) != b"\n":
                    self._file.write(b"\n")

    def is_full(self) -> bool:
        return False

    def append(self, records: list[Record]) -> None:
        for record in records:
            headers = {"direction": record.direction, "connection": record.connection, "sequence": record.sequence}
            self._file.write(
                encode({"session": record.session, **headers, "message": Raw(record.value or b"")}) + b"\n"
            )
        self._file.flush()

    def flush(self, seconds: float) -> bool:
        return True

    def close(self) -> None:
        try:
            self._file.close()
        except OSError as error:
            log.error("the end of the recording was not written: %s", error)
