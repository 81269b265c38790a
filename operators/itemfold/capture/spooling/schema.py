"""The tables of a spool file, and the migration from format 1."""

import sqlite3
import time
from pathlib import Path

from itemfold.errors import ItemfoldError
from itemfold.wire.session_ids import partition_hash

FORMAT = 2
BUSY_SECONDS = 1.0

_TABLES = (
    """queue (
        position INTEGER PRIMARY KEY AUTOINCREMENT, hash INTEGER NOT NULL, session TEXT, labels BLOB,
        connection TEXT NOT NULL, sequence INTEGER NOT NULL, previous TEXT, direction TEXT NOT NULL,
        timestamp_ms INTEGER NOT NULL, value BLOB NOT NULL
    )""",
    "chains (session BLOB PRIMARY KEY, connection TEXT, sequence INTEGER, at_ms INTEGER) WITHOUT ROWID",
    """marks (
        owner BLOB, thread TEXT, digest BLOB, since_ms INTEGER, since_offset INTEGER, PRIMARY KEY (owner, thread)
    ) WITHOUT ROWID""",
)


def is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def prepare(database: sqlite3.Connection, file: Path | None) -> None:
    """Bring a new or older file to the current format."""
    ((version,),) = database.execute("PRAGMA user_version")
    if version > FORMAT:
        raise ItemfoldError(f"the spool in {file and file.parent} has format {version}: upgrade itemfold to send it")
    # No fsync for each record, the log shrinks again after a large one, and what is deleted is overwritten.
    database.executescript(
        "PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 8388608; PRAGMA secure_delete = ON"
    )
    if version < FORMAT:
        _use_write_ahead_log(database)
        with database:
            database.execute("BEGIN IMMEDIATE")
            for table in _TABLES:
                database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
    _move_format_1_records(database)


def _use_write_ahead_log(database: sqlite3.Connection) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    while True:  # SQLite does not wait its turn to change the journal mode.
        try:
            database.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;")
            return
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _move_format_1_records(database: sqlite3.Connection) -> None:
    """Move what format 1 has in `records` to the queue, a slice at a time, so that the move needs little room."""
    columns = {name for _, name, *_ in database.execute("PRAGMA table_info(records)")}
    while columns and database.execute("SELECT 1 FROM records LIMIT 1").fetchall():
        database.create_function("partition_hash", 1, lambda session: partition_hash(session or ""))
        previous, oldest = "previous" if "previous" in columns else "NULL", "FROM records ORDER BY place LIMIT 1000"
        with database:
            database.execute("BEGIN IMMEDIATE")
            database.execute(
                f"""INSERT INTO queue SELECT NULL, partition_hash(session), session, NULL, connection, sequence,
                {previous}, direction, timestamp_ms, value {oldest}"""
            )
            database.execute(f"DELETE FROM records WHERE place IN (SELECT place {oldest})")
