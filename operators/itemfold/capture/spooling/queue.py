"""One SQLite file of the spool."""

import sqlite3
import threading
import time
from contextlib import closing, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from itemfold.capture.chains import Link, Outgoing, link_up
from itemfold.capture.owners import Owner
from itemfold.capture.sent import OpenSince, SentMark
from itemfold.capture.spooling.schema import BUSY_SECONDS, prepare
from itemfold.wire.records import Record
from itemfold.wire.session_ids import partition_hash

REMEMBERED_DAYS = 400
_WHOLE_SESSION = ""
"""Stands for a thread in `marks`. Such a row voids the session's marks that began before the row's time."""


class _Database:
    """A connection that threads take turns on."""

    def __init__(self, file: Path | None) -> None:
        self.lock = threading.RLock()
        self.connection = sqlite3.connect(file or ":memory:", timeout=BUSY_SECONDS, check_same_thread=False)

    def rows(self, query: str, *values: object) -> list[Any]:
        with self.lock:
            return self.connection.execute(query, values).fetchall()

    def change(self, statement: str, *values: object) -> None:
        with self.lock, self.connection:
            self.connection.execute(statement, values)


class Queue:
    """Records in the order of their capture. It is safe for threads and processes, and in memory with no file.

    The sender reads through a connection of its own, which never waits for an append nor makes one wait.
    """

    def __init__(self, file: Path | None) -> None:
        self._file, self._writer = file, _Database(file)
        try:
            prepare(self._writer.connection, file)
            self._reader = _Database(file) if file else self._writer
        except BaseException:
            self._writer.connection.close()
            raise
        ((self._page_bytes,),) = self._writer.rows("PRAGMA page_size")
        self._partitions = 1
        self._unremoved: dict[int, int] = {}
        """By partition, the position up to which Kafka has records that could not be removed yet."""

    def size_bytes(self) -> int:
        return int(self._writer.rows("PRAGMA page_count")[0][0] * self._page_bytes)

    def count(self) -> int:
        return int(self._reader.rows("SELECT count(*) FROM queue")[0][0])

    # Appending

    def append(self, batch: list[Outgoing], older: "list[Queue]") -> None:
        """Append all of the records or none, and set their `offset` and `previous`.

        A chain may have begun in one of the `older` files, which come newest first.
        """
        database, queues = self._writer.connection, [self, *older]
        with self._writer.lock, database:
            database.execute("BEGIN IMMEDIATE")
            links = link_up(batch, partial(_latest_link, queues), partial(_owners_of, queues))
            for each in batch:
                owner, r = each.owner, each.record
                row = r.connection, r.sequence, r.previous, r.direction, r.timestamp_ms, r.value
                where = partition_hash(owner.session), r.session, msgspec.json.encode(r.labels) if r.labels else None
                inserted = database.execute("INSERT INTO queue VALUES (NULL,?,?,?,?,?,?,?,?,?)", (*where, *row))
                r.offset = inserted.lastrowid or 0
                if each.mark and each.thread:
                    self._put_mark(owner, each.thread, each.mark)
                if each.role == "end":
                    self._put_mark(Owner(owner.session), _WHOLE_SESSION, SentMark(0, OpenSince()))
            if any(each.role != "aside" for each in batch):
                now = batch[-1].record.timestamp_ms
                rows = [(_key(owner), *(link or (None, None)), now) for owner, link in links.items() if owner.session]
                database.executemany("INSERT OR REPLACE INTO chains VALUES (?, ?, ?, ?)", rows)

    def last_link_ms(self, owner: Owner) -> int | None:
        """Return when the record was captured that the owner's next one will name."""
        rows = self._reader.rows("SELECT at_ms FROM chains WHERE session = ? AND connection NOT NULL", _key(owner))
        return int(rows[0][0]) if rows else None

    def end_chain(self, owner: Owner, last_ms: int) -> None:
        """Have the owner's next record name none, unless there has been one since `last_ms`."""
        self._writer.change("UPDATE chains SET connection = NULL WHERE session = ? AND at_ms = ?", _key(owner), last_ms)

    # What was sent of each rollout

    def _put_mark(self, owner: Owner, thread: str, mark: SentMark) -> None:
        row = _key(owner), thread, mark.digest.to_bytes(16), mark.since.time_ms, mark.since.offset
        self._writer.rows("INSERT OR REPLACE INTO marks VALUES (?, ?, ?, ?, ?)", *row)

    def mark(self, owner: Owner, thread: str) -> SentMark | None:
        """Return how much of a thread's rollout has gone through this file to its owner."""
        query = "SELECT digest, since_ms, since_offset FROM marks WHERE owner = ? AND thread = ?"
        voided = self._reader.rows(query, _key(Owner(owner.session)), _WHOLE_SESSION)
        for digest, since_ms, offset in self._reader.rows(query, _key(owner), thread):
            if not voided or voided[0][1] < since_ms:
                return SentMark(int.from_bytes(digest), OpenSince(since_ms, offset))
        return None

    def void_marks(self, session: str) -> None:
        """Note that a session has not had all that was appended for it."""
        with suppress(sqlite3.OperationalError), self._writer.lock, self._writer.connection:
            self._put_mark(Owner(session), _WHOLE_SESSION, SentMark(0, OpenSince()))

    # Sending

    def index_by_partition(self, partitions: int) -> None:
        """Say how many partitions there are. Only the sender learns that, so it is the sender that adds the index."""
        if partitions != self._partitions:
            self._partitions, self._unremoved = partitions, {}
            with suppress(sqlite3.OperationalError):  # Reading is only slower without it.
                self._writer.change(f"CREATE INDEX IF NOT EXISTS by_{partitions} ON queue (hash % {partitions})")

    @property
    def _partition(self) -> str:
        return f"hash % {self._partitions}" if self._partitions > 1 else "0"

    def waiting_partitions(self) -> set[int]:
        found, query = [-1], f"SELECT min({self._partition}) FROM queue WHERE {self._partition} > ?"
        while (partition := self._reader.rows(query, found[-1])[0][0]) is not None:
            found.append(partition)
        return set(found[1:])

    def head(self, partition: int, enough_bytes: int) -> list[Record]:
        """Return a partition's oldest records. Each one's `offset` is its position."""
        records = []
        columns = "session, value, position, timestamp_ms, direction, connection, sequence, previous, labels"
        values = partition, self._unremoved.get(partition, 0)
        with self._reader.lock, closing(self._reader.connection.execute(self._oldest(columns), values)) as rows:
            for *start, direction, connection, sequence, previous, labels in rows:
                records.append(record := Record(*start))
                record.direction, record.connection, record.sequence = direction, connection, sequence
                record.previous, record.labels = previous, msgspec.json.decode(labels) if labels else None
                if (enough_bytes := enough_bytes - len(record.value or b"")) <= 0:
                    break
        return records

    def oldest(self, key_hash: int) -> tuple[int, int] | None:
        """Return the position and the time of the oldest record in the partition that has this hash."""
        partition = key_hash % self._partitions
        query = self._oldest("position, timestamp_ms") + " LIMIT 1"
        return next(iter(self._reader.rows(query, partition, self._unremoved.get(partition, 0))), None)

    def _oldest(self, columns: str) -> str:
        return f"SELECT {columns} FROM queue WHERE {self._partition} = ? AND position > ? ORDER BY position"

    def holds(self, session: str, position: int) -> bool:
        is_sent = position <= self._unremoved.get(partition_hash(session) % self._partitions, 0)
        return not is_sent and bool(self._reader.rows("SELECT 1 FROM queue WHERE position = ?", position))

    def remove(self, partition: int, last: int) -> None:
        """Remove a partition's records up to this position. If the file is locked or full, `tidy` does it later."""
        self._unremoved[partition] = last
        with suppress(sqlite3.OperationalError):
            self._writer.change(f"DELETE FROM queue WHERE {self._partition} = ? AND position <= ?", partition, last)
            del self._unremoved[partition]

    def tidy(self) -> None:
        for partition, last in list(self._unremoved.items()):
            self.remove(partition, last)
        too_old = (time.time() - REMEMBERED_DAYS * 86_400) * 1000
        self._writer.change("DELETE FROM chains WHERE at_ms < ?", too_old)
        self._writer.change("DELETE FROM marks WHERE since_ms < ?", too_old)

    def empty_log(self) -> None:
        """Empty the write-ahead log, which still has the text of removed records. It waits for no lock."""
        if self._file and self._file.with_name(f"{self._file.name}-wal").stat().st_size:
            with closing(sqlite3.connect(self._file, timeout=0)) as database:
                # The first does the slow part, without holding up appends.
                database.executescript("PRAGMA wal_checkpoint(PASSIVE); PRAGMA wal_checkpoint(TRUNCATE);")

    def close(self) -> None:
        for database in (self._reader, self._writer):
            with database.lock:
                database.connection.close()


def _latest_link(queues: list[Queue], owner: Owner) -> Link | None:
    """Return the link from the first file that knows the owner. A closed session has none there."""
    for queue in queues:
        for link in queue._writer.rows("SELECT connection, sequence FROM chains WHERE session = ?", _key(owner)):
            return link if link[0] else None
    return None


def _owners_of(queues: list[Queue], session: str) -> set[Owner]:
    start, query = _key(Owner(session)), "SELECT session FROM chains WHERE session BETWEEN ? AND ?"
    keys = (key for queue in queues for (key,) in queue._writer.rows(query, start, start + b"\xff"))
    return {Owner.of(session, msgspec.json.decode(key[len(start) :] or b"{}")) for key in keys}


def _key(owner: Owner) -> bytes:
    return sha256(owner.session.encode()).digest()[:16] + (msgspec.json.encode(owner.labels) if owner.pairs else b"")
