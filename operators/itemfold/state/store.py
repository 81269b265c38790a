"""A copy of one partition of the state topic, in SQLite.

Writes join an open transaction, so they can be read back at once, and last only after `commit`. The operator
commits here only what Kafka has committed.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from itemfold.errors import ItemfoldError
from itemfold.state.format import Changes, CorruptState, last_seen, prefix_of, session_of, unframe

_BUFFERED_KEYS = 10_000
_AFTER_ANY_ADDRESS = b"\xff"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

_SCHEMA = """
PRAGMA page_size = 8192;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = FAST;
PRAGMA journal_size_limit = 16777216;
CREATE TABLE IF NOT EXISTS records (key BLOB NOT NULL UNIQUE, seen_ms INTEGER, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS idle ON records (seen_ms, key) WHERE seen_ms IS NOT NULL;
CREATE TABLE IF NOT EXISTS provenance (only INTEGER PRIMARY KEY, json BLOB NOT NULL);
"""
_UPSERT = """
INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE SET seen_ms = excluded.seen_ms, value = excluded.value
"""


class StoreCheckpoint(msgspec.Struct, frozen=True):
    """Which log the store copies, and how far."""

    topic_id: str
    """It includes the cluster's id."""
    partition: int
    next_offset: int
    current_at_ms: int
    """A wall-clock time at which the store had every deletion that concerns it."""
    scrubbed: int = 0
    """How many erasures there had been when the file was last rewritten."""


class LocalStore:
    """With no path, the store is a temporary file that goes when it is closed."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._committing = threading.Lock()
        self._buffer: Changes = {}
        self._buffered_sessions: set[bytes] = set()
        with self._reporting_damage():
            self._db = sqlite3.connect(path or "", check_same_thread=False)
            try:
                self._db.executescript(_SCHEMA)
            except BaseException:
                self._db.close()
                raise

    @staticmethod
    def delete(path: Path) -> None:
        for suffix in ("", "-wal", "-shm"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
            if code & 0xFF in _DAMAGE:
                raise CorruptState(getattr(error, "sqlite_errorname", "unreadable")) from None
            raise ItemfoldError(
                f"cannot use the local store {self._path or ''}: {error}. Check its free space and owner"
            ) from None
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
            raise CorruptState("a stored value has the wrong shape") from None

    def write(self, changes: Changes) -> None:
        self._buffer |= changes
        self._buffered_sessions.update(map(prefix_of, changes))
        if len(self._buffer) > _BUFFERED_KEYS:
            self.flush()

    def flush(self) -> None:
        changes = self._buffer.items()
        with self._reporting_damage():
            self._db.executemany(_UPSERT, [(k, last_seen(k, v), v) for k, v in changes if v is not None])
            self._db.executemany("DELETE FROM records WHERE key = ?", [(k,) for k, v in changes if v is None])
        self._buffer.clear()
        self._buffered_sessions.clear()

    def records(self, prefix: bytes) -> list[tuple[bytes, bytes]]:
        """Return the records of the session with this key prefix, in key order."""
        if prefix in self._buffered_sessions:
            self.flush()
        query = "SELECT key, CAST(value AS BLOB) FROM records WHERE key >= ? AND key < ? ORDER BY key"
        with self._reporting_damage():
            return self._db.execute(query, (prefix, prefix + _AFTER_ANY_ADDRESS)).fetchall()

    def all_under(self, prefix: bytes) -> list[tuple[bytes, bytes]]:
        self.flush()
        return self.records(prefix)

    def get(self, key: bytes) -> bytes | None:
        found = self.all_under(key)
        return found[0][1] if found else None

    def least_recently_seen(self, count: int) -> list[tuple[int, str]]:
        """List the sessions that have been idle longest, each with when it was last seen."""
        self.flush()
        query = "SELECT key, value FROM records WHERE seen_ms IS NOT NULL ORDER BY seen_ms, key LIMIT ?"
        with self._reporting_damage():
            heads = self._db.execute(query, (count,)).fetchall()
            # From the checked value, not the index: damage must never expire a session.
            return [(last_seen(key, value) or 0, session_of(key)) for key, value in heads if unframe(key, value)]

    def session_ids(self, after: bytes, count: int) -> list[tuple[bytes, str]]:
        """Return a page of sessions, each with the key to pass as `after` for the next."""
        self.flush()
        query = "SELECT key FROM records WHERE key > ? AND seen_ms IS NOT NULL ORDER BY key LIMIT ?"
        with self._reporting_damage():
            return [(key, session_of(key)) for (key,) in self._db.execute(query, (after, count))]

    def checkpoint(self) -> StoreCheckpoint | None:
        with self._reporting_damage():
            found = self._db.execute("SELECT json FROM provenance").fetchone()
            return msgspec.json.decode(found[0], type=StoreCheckpoint) if found else None

    def commit(self, checkpoint: StoreCheckpoint) -> None:
        """Commit what has been written.

        It waits for the disk, so it may run in another thread. Only `close` may be called meanwhile.

        Then `flush` first: in a thread, every row would wait its turn for the interpreter.
        """
        with self._committing, self._reporting_damage():
            self.flush()
            self._db.execute("INSERT OR REPLACE INTO provenance VALUES (0, ?)", (msgspec.json.encode(checkpoint),))
            self._db.commit()

    def scrub(self) -> None:
        """Rewrite the file, whose free space and log keep deleted bytes. Call it as `commit`, and right after one."""
        with self._committing, self._reporting_damage():
            self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")

    def size_bytes(self) -> int:
        with self._reporting_damage():
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return int(self._db.execute(query).fetchone()[0])

    def close(self) -> None:
        """Close the file. What was written since the last commit is lost."""
        with self._committing:
            self._db.close()
