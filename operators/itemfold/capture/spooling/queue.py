"""One SQLite file of the spool."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import msgspec

from itemfold.capture.chains import Link, Role, chain
from itemfold.capture.owners import Owner
from itemfold.errors import ItemfoldError
from itemfold.wire.records import Record

FORMAT = 2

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
_COLUMNS = "connection, sequence, session, direction, timestamp_ms, value, previous, labels"
_SAME_RECORD = "place = ? AND connection = ? AND sequence = ?"
CHAIN_DAYS = 400

BUSY_SECONDS = 1.0


def is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


class Queue:
    """Safe for threads and processes. With no file it is in memory."""

    def __init__(self, file: Path | None) -> None:
        self._file, self._lock = file, threading.RLock()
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
        if version < FORMAT:
            self._migrate()
        # No fsync for each record, the log shrinks again after a large one, and what is deleted is overwritten.
        self._database.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 8388608; PRAGMA secure_delete = ON;"
        )

    def _has_chains(self) -> bool:
        return bool(self._number("SELECT count(*) FROM sqlite_schema WHERE name = 'chains'"))

    def _migrate(self) -> None:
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
                for statement in (_SCHEMA, "ALTER TABLE records ADD previous TEXT", _CHAINS):
                    self._database.execute(statement)
            if self._number("PRAGMA user_version") < FORMAT:
                self._database.execute("ALTER TABLE records ADD labels BLOB")
                self._database.execute(f"PRAGMA user_version = {FORMAT}")

    def _number(self, query: str, *values: object) -> int:
        with self._lock:
            return int(self._database.execute(query, values).fetchall()[0][0])

    def size_bytes(self) -> int:
        return self._number("PRAGMA page_count") * self._page_bytes

    def count(self) -> int:
        return self._number("SELECT count(*) FROM records")

    def holds(self, record: Record) -> bool:
        return bool(self._number(f"SELECT count(*) FROM records WHERE {_SAME_RECORD}", *_key(record)))

    def latest_link(self, owner: Owner) -> tuple[Link | None] | None:
        """None if this file knows nothing of the owner. Inside, None means that its session was closed."""
        with self._lock:
            query = "SELECT connection, sequence FROM chains WHERE session = ?"
            row = self._database.execute(query, (_chain_key(owner),)).fetchall()
        return (row[0] if row[0][0] else None,) if row else None

    def owners_of(self, session: str) -> set[Owner]:
        """Those that have a chain under this id."""
        start = _chain_key(Owner(session))
        with self._lock:
            query = "SELECT session FROM chains WHERE session BETWEEN ? AND ?"
            keys = self._database.execute(query, (start, start + b"\xff")).fetchall()
        return {Owner.of(session, msgspec.json.decode(key[len(start) :] or b"{}")) for (key,) in keys}

    def append(self, records: list[Record], role: Role, older: "list[Queue]") -> None:
        """Append all of one owner's records or none, and set their `offset` and `previous`.

        A chain may have begun in one of the `older` files, which come newest first.
        """
        execute, owner, queues = self._database.execute, Owner.of_record(records[0]), [self, *older]
        labels = msgspec.json.encode(owner.labels) if owner.pairs else None
        with self._lock, self._database:
            execute("BEGIN IMMEDIATE")
            known = next(filter(None, (queue.latest_link(owner) for queue in queues)), (None,))
            link = chain(records, role, known[0])
            for r in records:
                row = r.connection, r.sequence, r.session, r.direction, r.timestamp_ms, r.value, r.previous, labels
                r.offset = execute(f"INSERT INTO records ({_COLUMNS}) VALUES (?,?,?,?,?,?,?,?)", row).lastrowid or 0
            others = (other for queue in queues for other in queue.owners_of(owner.session)) if role == "end" else ()
            for each in (
                {owner, *filter(owner.shares_session_with, others)} if owner.session and role != "aside" else ()
            ):
                values = _chain_key(each), *(link or (None, None)), records[-1].timestamp_ms
                execute("INSERT OR REPLACE INTO chains VALUES (?, ?, ?, ?)", values)

    def forget_old_chains(self) -> None:
        with self._lock, self._database:
            self._database.execute("DELETE FROM chains WHERE at_ms < ?", ((time.time() - CHAIN_DAYS * 86_400) * 1000,))

    def head(self, enough_bytes: int, skips: Callable[[Record], bool]) -> list[Record]:
        """The oldest records. Each one's `offset` is its place."""
        records = []
        columns = "place, connection, sequence, session, direction, timestamp_ms, previous, labels"
        query = f"SELECT {columns} FROM records ORDER BY place"
        with self._lock, closing(self._database.execute(query)) as rows:
            for place, connection, sequence, session, direction, timestamp_ms, previous, labels in rows:
                record = Record(session, None, place, timestamp_ms, direction=direction, connection=connection)
                record.sequence, record.previous = sequence, previous
                if skips(record):
                    continue
                record.labels = msgspec.json.decode(labels) if labels else None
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

    def empty_log(self) -> None:
        """Empty the write-ahead log, which still has the text of removed records. It waits for no lock."""
        if self._file and self._file.with_name(f"{self._file.name}-wal").stat().st_size:
            with closing(sqlite3.connect(self._file, timeout=0)) as database:
                # The first does the slow part, without holding up appends.
                database.executescript("PRAGMA wal_checkpoint(PASSIVE); PRAGMA wal_checkpoint(TRUNCATE);")

    def close(self) -> None:
        with self._lock:
            self._database.close()


def _key(record: Record) -> tuple[int, str | None, int | None]:
    return record.offset, record.connection, record.sequence


def _chain_key(owner: Owner) -> bytes:
    return sha256(owner.session.encode()).digest()[:16] + (msgspec.json.encode(owner.labels) if owner.pairs else b"")
