"""One SQLite file of the spool."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from hashlib import sha256
from pathlib import Path

from itemfold.capture.chains import Link, Role, chain
from itemfold.errors import ItemfoldError
from itemfold.wire.records import Record

FORMAT = 1

# Version 0.1 opens this too, and passes over `previous` and `chains`.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    place INTEGER PRIMARY KEY,
    connection TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    session TEXT,
    direction TEXT NOT NULL,
    timestamp_ms INTEGER NOT NULL,
    value BLOB NOT NULL
)"""
_CHAINS = (
    "CREATE TABLE chains (session BLOB PRIMARY KEY, connection TEXT, sequence INTEGER, at_ms INTEGER) WITHOUT ROWID"
)
_COLUMNS = "connection, sequence, session, direction, timestamp_ms, value, previous"
_SAME_RECORD = "place = ? AND connection = ? AND sequence = ?"
CHAIN_DAYS = 400

BUSY_SECONDS = 1.0


def is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


class Queue:
    """Safe for threads and processes. With no file it is in memory."""

    def __init__(self, file: Path | None) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(file or ":memory:", timeout=BUSY_SECONDS, check_same_thread=False)
        try:
            self._prepare(file)
        except BaseException:
            self._database.close()
            raise
        self._page_bytes = self._number("PRAGMA page_size")

    def _prepare(self, file: Path | None) -> None:
        if (version := self._number("PRAGMA user_version")) > FORMAT:
            raise ItemfoldError(
                f"the spool in {file and file.parent} has format {version}: upgrade itemfold to send it"
            )
        if not self._has_chains():
            self._create()
        # No fsync for each record, and the log shrinks again after a large one.
        self._database.executescript("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 8388608;")

    def _has_chains(self) -> bool:
        return bool(self._number("SELECT count(*) FROM sqlite_schema WHERE name = 'chains'"))

    def _create(self) -> None:
        deadline = time.monotonic() + BUSY_SECONDS
        while True:  # SQLite does not wait its turn to change the journal mode.
            try:
                self._database.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;")
                break
            except sqlite3.OperationalError as error:
                if not is_busy(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            if not self._has_chains():
                for statement in (
                    _SCHEMA,
                    "ALTER TABLE records ADD previous TEXT",
                    _CHAINS,
                    f"PRAGMA user_version = {FORMAT}",
                ):
                    self._database.execute(statement)

    def _number(self, query: str, *values: object) -> int:
        with self._lock:
            return int(self._database.execute(query, values).fetchall()[0][0])

    def size_bytes(self) -> int:
        return self._number("PRAGMA page_count") * self._page_bytes

    def count(self) -> int:
        return self._number("SELECT count(*) FROM records")

    def holds(self, record: Record) -> bool:
        return bool(self._number(f"SELECT count(*) FROM records WHERE {_SAME_RECORD}", *_key(record)))

    def latest_link(self, session: str) -> tuple[Link | None] | None:
        """None if this file knows nothing of the session. Inside, None means that it was closed."""
        with self._lock:
            return self._latest_link(session)

    def _latest_link(self, session: str) -> tuple[Link | None] | None:
        query = "SELECT connection, sequence FROM chains WHERE session = ?"
        row = self._database.execute(query, (_digest(session),)).fetchall()
        return (row[0] if row[0][0] else None,) if row else None

    def append(self, records: list[Record], role: Role, earlier: Callable[[str], Link | None]) -> None:
        """Append all of one session's records or none, and set their `offset` and `previous`."""
        execute, session = self._database.execute, records[0].session
        with self._lock, self._database:
            execute("BEGIN IMMEDIATE")
            known = self._latest_link(session) if session else (None,)
            link = chain(records, role, known[0] if known else earlier(session or ""))
            for r in records:
                row = r.connection, r.sequence, r.session, r.direction, r.timestamp_ms, r.value, r.previous
                r.offset = execute(f"INSERT INTO records ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0
            if session and role != "aside":
                values = _digest(session), *(link or (None, None)), records[-1].timestamp_ms
                execute("INSERT OR REPLACE INTO chains VALUES (?, ?, ?, ?)", values)

    def forget_old_chains(self) -> None:
        with self._lock, self._database:
            self._database.execute("DELETE FROM chains WHERE at_ms < ?", ((time.time() - CHAIN_DAYS * 86_400) * 1000,))

    def head(self, enough_bytes: int, skips: Callable[[Record], bool]) -> list[Record]:
        """The oldest records. Each one's `offset` is its place."""
        records = []
        query = (
            "SELECT place, connection, sequence, session, direction, timestamp_ms, previous FROM records ORDER BY place"
        )
        with self._lock, closing(self._database.execute(query)) as rows:
            for place, connection, sequence, session, direction, timestamp_ms, previous in rows:
                record = Record(session, None, place, timestamp_ms, direction=direction, connection=connection)
                record.sequence, record.previous = sequence, previous
                if skips(record):
                    continue
                (record.value,) = self._database.execute(
                    "SELECT value FROM records WHERE place = ?", (place,)
                ).fetchone()
                records.append(record)
                if (enough_bytes := enough_bytes - len(record.value or b"")) <= 0:
                    break
        return records

    def remove(self, records: Iterable[Record]) -> None:
        """Places come again once the file is empty, and another sender may have emptied it."""
        with self._lock, self._database:
            self._database.executemany(f"DELETE FROM records WHERE {_SAME_RECORD}", map(_key, records))

    def close(self) -> None:
        with self._lock:
            self._database.close()


def _key(record: Record) -> tuple[int, str | None, int | None]:
    return record.offset, record.connection, record.sequence


def _digest(session: str) -> bytes:
    return sha256(session.encode()).digest()[:16]
