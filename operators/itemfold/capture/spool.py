"""Records on their way to Kafka, in one SQLite queue for each topic on the machine.

Every tap and publisher appends to the same queue, and whichever holds the sending lock sends from its
head. So a session's records reach Kafka in the order they were captured, whichever process captured
them, and what a dead process left is sent by the next.
"""

import fcntl
import hashlib
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.kafka.topics import RAW
from itemfold.wire.records import Record

FORMAT = 1
MAX_SPOOL_BYTES = 1024 * 1024 * 1024
BUSY_SECONDS = 5
NOTES = "turns"
"""The folder, beside the queue, with a note for each turn that is running."""

SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS records (
    place INTEGER PRIMARY KEY,
    connection TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    session TEXT,
    direction TEXT NOT NULL,
    timestamp_ms INTEGER NOT NULL,
    value BLOB NOT NULL
);
PRAGMA user_version = {FORMAT};
"""
COLUMNS = "connection, sequence, session, direction, timestamp_ms, value"


def spool_folder(connection: Connection, root: Path | None) -> Path:
    """Where the records for this cluster and prefix wait. They can never be sent anywhere else."""
    root = root or Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "itemfold/spool"
    servers = ",".join(sorted(server.strip() for server in connection.bootstrap_servers.split(",")))
    return root / f"{connection.topic(RAW)}-{hashlib.sha256(servers.encode()).hexdigest()[:16]}"


class Spool:
    """Safe for threads and processes. What `append` has returned from survives the death of the process."""

    def __init__(self, folder: Path, max_bytes: int = MAX_SPOOL_BYTES) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._last_appended: tuple[int | None, str | None] = None, None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = folder / "spool.sqlite"
        try:
            self._database = sqlite3.connect(file, timeout=BUSY_SECONDS, check_same_thread=False)
            self._prepare()
        except sqlite3.Error as error:
            raise ItemfoldError(f"cannot open the spool {file}: {error}. If it is damaged, move it aside") from None
        self._page_bytes = self._number("PRAGMA page_size")
        self._sending = (folder / "sending.lock").open("a")

    def _prepare(self) -> None:
        # SQLite does not wait its turn to change the journal mode.
        with (self.folder / "setup.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            version = self._number("PRAGMA user_version")
            if version > FORMAT:
                raise ItemfoldError(f"the spool in {self.folder} has format {version}: upgrade itemfold to send it")
            if version == 0:
                self._database.executescript(SCHEMA)
        # No fsync for each record, and the log shrinks again after a large one.
        self._database.executescript("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 8388608;")

    def _number(self, query: str, *values: object) -> int:
        with self._lock:
            return int(self._database.execute(query, values).fetchall()[0][0])

    def is_full(self) -> bool:
        return self._number("PRAGMA page_count") * self._page_bytes >= self._max_bytes

    def append(self, records: Iterable[Record]) -> None:
        """Append all of them or none."""
        with self._lock:
            last = self._last_appended
            with self._database:
                for r in records:
                    row = r.connection, r.sequence, r.session, r.direction, r.timestamp_ms, r.value
                    cursor = self._database.execute(f"INSERT INTO records ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)", row)
                    last = cursor.lastrowid, r.connection
            self._last_appended = last

    def count(self) -> int:
        return self._number("SELECT count(*) FROM records")

    def is_empty(self) -> bool:
        return not self._number("SELECT EXISTS (SELECT 1 FROM records)")

    def holds_own_records(self) -> bool:
        """Whether anything that was appended through this object is still unsent."""
        query = "SELECT count(*) FROM records WHERE place = ? AND connection = ?"
        return bool(self._number(query, *self._last_appended))

    @contextmanager
    def sending(self) -> Iterator[bool]:
        """Try for the right to read the head and remove it. One process has it at a time."""
        try:
            fcntl.flock(self._sending, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
            return
        try:
            yield True
        finally:
            fcntl.flock(self._sending, fcntl.LOCK_UN)

    def head(self, enough_bytes: int) -> list[Record]:
        """The oldest records. Each one's `offset` is its place in the spool."""
        records = []
        query = f"SELECT place, {COLUMNS} FROM records ORDER BY place"
        with self._lock, closing(self._database.execute(query)) as rows:
            for place, connection, sequence, session, direction, timestamp_ms, value in rows:
                headers = {"direction": direction, "connection": connection, "sequence": sequence}
                records.append(Record(session, value, place, timestamp_ms, **headers))
                if (enough_bytes := enough_bytes - len(value)) <= 0:
                    break
        return records

    def remove_through(self, record: Record) -> None:
        with self._lock, self._database:
            self._database.execute("DELETE FROM records WHERE place <= ?", (record.offset,))

    def close(self) -> None:
        with self._lock:
            self._database.close()
        self._sending.close()
