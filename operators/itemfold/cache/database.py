"""The cache's SQLite file: its tables, and how it is opened."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from itemfold.blobs.store import digests_in
from itemfold.errors import ItemfoldError
from itemfold.wire.jsontext import encode

FILE_NAME = "cache.sqlite"
VERSION = 3

PAGE_BYTES = 512
"""Also the padding in front of each item, which keeps its text on overflow pages.

`secure_delete` zeroes those when they are freed. It misses the copies that a b-tree page keeps of rows that moved.
"""

SCHEMA = """
CREATE TABLE offsets (
    topic TEXT, partition INTEGER,
    topic_id TEXT NOT NULL,
    next INTEGER NOT NULL,
    PRIMARY KEY (topic, partition)
);
CREATE TABLE epochs (
    id INTEGER PRIMARY KEY,
    session TEXT NOT NULL, name TEXT NOT NULL,
    partition INTEGER,
    next_items_seq INTEGER NOT NULL DEFAULT 0,
    next_identities_seq INTEGER NOT NULL DEFAULT 0,
    identities_gap INTEGER NOT NULL DEFAULT 0,
    in_doubt INTEGER NOT NULL DEFAULT 0, -- Events may be lost after the last one stored. The next seq will tell.
    UNIQUE (session, name)
);
CREATE TABLE closing ( -- Epochs that one topic has closed, and this one has not.
    session TEXT, epoch TEXT, topic TEXT,
    PRIMARY KEY (session, epoch, topic)
) WITHOUT ROWID;
CREATE TABLE identities (
    public_id TEXT PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE,
    kind TEXT NOT NULL,
    provider_id TEXT, provider_thread_id TEXT, provider_turn_id TEXT
);
CREATE INDEX identities_by_epoch ON identities (epoch);
CREATE INDEX turns_by_provider_id ON identities (epoch, provider_id) WHERE kind = 'turn';
CREATE TABLE completed_turns (
    epoch INTEGER REFERENCES epochs ON DELETE CASCADE, turn_id TEXT,
    PRIMARY KEY (epoch, turn_id)
) WITHOUT ROWID;
CREATE TABLE timelines (
    id INTEGER PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE, name TEXT NOT NULL,
    replaced INTEGER NOT NULL DEFAULT 0,
    UNIQUE (epoch, name)
);
CREATE TABLE flaws (
    timeline INTEGER REFERENCES timelines ON DELETE CASCADE, reason TEXT,
    PRIMARY KEY (timeline, reason)
) WITHOUT ROWID;
CREATE TABLE items ( -- One revision, never changed, so that forks can share it.
    id INTEGER PRIMARY KEY,
    item_id TEXT NOT NULL, call_id TEXT, response_id TEXT,
    padding BLOB NOT NULL,
    body BLOB NOT NULL
);
CREATE TABLE places ( -- What a fork took from its parent is at negative positions.
    timeline INTEGER REFERENCES timelines ON DELETE CASCADE, position INTEGER,
    item INTEGER NOT NULL,
    PRIMARY KEY (timeline, position)
) WITHOUT ROWID;
CREATE INDEX places_by_item ON places (item);
CREATE TRIGGER release_item AFTER DELETE ON places
WHEN NOT EXISTS (SELECT 1 FROM places WHERE item = old.item)
BEGIN DELETE FROM items WHERE id = old.item; END;
"""

TO_FORMAT_2 = """
ALTER TABLE items ADD COLUMN typed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE items ADD COLUMN blobs INTEGER NOT NULL DEFAULT 0;
CREATE TABLE sweeps ( -- Closed sessions whose blobs are still to be deleted.
    session TEXT PRIMARY KEY, closed_ms INTEGER NOT NULL, due REAL NOT NULL, erased INTEGER NOT NULL
) WITHOUT ROWID;
ALTER TABLE flaws ADD COLUMN inherited INTEGER NOT NULL DEFAULT 0;
UPDATE flaws SET inherited = 1 WHERE timeline IN (SELECT timeline FROM places WHERE position < 0);
CREATE TABLE compactions (
    id INTEGER PRIMARY KEY,
    timeline INTEGER NOT NULL REFERENCES timelines ON DELETE CASCADE, name TEXT NOT NULL,
    position INTEGER NOT NULL,
    result INTEGER, -- A row of `items` with the whole replacement as its body. Null until it is captured.
    UNIQUE (timeline, name)
);
CREATE TABLE forks ( -- A fork reads its parent's places in place, for as long as the parent leaves them alone.
    timeline INTEGER PRIMARY KEY REFERENCES timelines ON DELETE CASCADE,
    parent INTEGER NOT NULL,
    cut INTEGER NOT NULL,
    below INTEGER NOT NULL -- It has its own copies of those from here up to the cut.
);
ALTER TABLE items ADD COLUMN turn_id TEXT;
ALTER TABLE epochs ADD COLUMN last_ms INTEGER NOT NULL DEFAULT 0;
ALTER TABLE epochs ADD COLUMN tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE epochs ADD COLUMN echoes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE epochs ADD COLUMN saved_bytes INTEGER NOT NULL DEFAULT 0;
CREATE INDEX epochs_by_time ON epochs (last_ms, session);
CREATE TABLE labels (epoch INTEGER PRIMARY KEY REFERENCES epochs ON DELETE CASCADE, padding BLOB, body BLOB NOT NULL);
CREATE TABLE label_digests (
    epoch INTEGER REFERENCES epochs ON DELETE CASCADE, digest BLOB,
    PRIMARY KEY (epoch, digest)
) WITHOUT ROWID;
CREATE TABLE branches (
    id INTEGER PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE, after_turn TEXT,
    padding BLOB, started BLOB NOT NULL -- Its `timeline.started`.
);
CREATE INDEX branches_by_epoch ON branches (epoch);
CREATE TABLE turns (
    id INTEGER PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE, turn_id TEXT NOT NULL,
    timeline TEXT NOT NULL, started_ms INTEGER,
    reverted INTEGER NOT NULL DEFAULT 0,
    padding BLOB, ending BLOB, -- Its `turn.completed`.
    UNIQUE (epoch, turn_id)
);
CREATE TABLE streams ( -- An epoch on `activity`. It is served only while `epochs` has it too.
    id INTEGER PRIMARY KEY,
    session TEXT NOT NULL, epoch TEXT NOT NULL,
    next_seq INTEGER NOT NULL,
    whole_from INTEGER NOT NULL, -- The seq after the latest gap.
    stored_at REAL NOT NULL,
    UNIQUE (session, epoch)
);
CREATE TABLE activity (
    stream INTEGER NOT NULL REFERENCES streams ON DELETE CASCADE, seq INTEGER NOT NULL,
    turn_id TEXT,
    part_of TEXT, -- Set on what a later event will say whole, or say again.
    padding BLOB, body BLOB NOT NULL,
    UNIQUE (stream, seq)
);
CREATE INDEX activity_by_turn ON activity (stream, turn_id, seq);
CREATE INDEX activity_by_whole ON activity (stream, part_of) WHERE part_of IS NOT NULL;
CREATE INDEX forks_by_parent ON forks (parent, below);
CREATE INDEX compactions_by_result ON compactions (result);
CREATE TRIGGER release_result AFTER DELETE ON compactions
WHEN NOT EXISTS (SELECT 1 FROM compactions WHERE result = old.result)
BEGIN DELETE FROM items WHERE id = old.result; END;
"""

TO_FORMAT_3 = """
CREATE TABLE blob_references ( -- They outlive their epoch until its blobs have been swept.
    session TEXT, epoch TEXT, digest TEXT,
    PRIMARY KEY (session, epoch, digest)
) WITHOUT ROWID;
INSERT OR IGNORE INTO blob_references
SELECT session, epochs.name, value
FROM (SELECT timeline, item FROM places UNION ALL SELECT timeline, result FROM compactions)
JOIN items ON items.id = item AND blobs JOIN timelines ON timelines.id = timeline JOIN epochs ON epochs.id = epoch
JOIN json_each(digests_in(body));
INSERT OR IGNORE INTO blob_references
SELECT session, epoch, value FROM activity JOIN streams ON streams.id = stream JOIN json_each(digests_in(body));
"""

STEPS = (SCHEMA, TO_FORMAT_2, TO_FORMAT_3)
"""What takes each format to the next. A new database goes through all of them."""

SETTINGS = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL; -- A commit that a power cut loses takes its offsets with it, and is read again.
PRAGMA wal_autocheckpoint = 32768;
PRAGMA cache_size = -65536;
PRAGMA temp_store = MEMORY;
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
"""


@contextmanager
def open_database(directory: Path | None = None) -> Iterator[sqlite3.Connection]:
    """Open the cache in this directory, locked against other processes.

    With no directory it is an empty one, whose file SQLite unlinks as it creates it.
    """
    path = directory / FILE_NAME if directory else None
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)
    try:
        with _locked(directory), closing(sqlite3.connect(path or "", timeout=0)) as database:
            _prepare(database, path)
            yield database
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_BUSY":
            raise _in_use(path) from None
        if name in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            raise ItemfoldError(f"{path} is damaged. Move it away, and the cache rebuilds from Kafka") from None
        raise ItemfoldError(f"cannot use {path}: {error}") from None


@contextmanager
def _locked(directory: Path | None) -> Iterator[None]:
    with ExitStack() as stack:
        if directory:
            handle = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, handle)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _in_use(directory / FILE_NAME) from None
        yield


def _in_use(path: Path | None) -> ItemfoldError:
    return ItemfoldError(f"another process is using {path}. Give each cache its own --state-dir")


def file_of(database: sqlite3.Connection) -> Path | None:
    name = database.execute("PRAGMA database_list").fetchone()[2]
    return Path(name) if name else None


@contextmanager
def snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """Open the database as it is now, for another thread, while events go on being stored."""
    with closing(sqlite3.connect(path, check_same_thread=False)) as database:
        database.executescript("PRAGMA query_only = ON; PRAGMA cache_size = -8192;")
        database.execute("BEGIN").execute("SELECT count(*) FROM offsets").fetchall()
        yield database


def _prepare(database: sqlite3.Connection, path: Path | None) -> None:
    database.executescript(SETTINGS)
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise ItemfoldError(f"{path} has format {version}, and this itemfold reads up to {VERSION}. Upgrade itemfold")
    if version < VERSION:
        database.create_function("digests_in", 1, lambda body: encode(list(digests_in(body))).decode())
        database.executescript(f"BEGIN; {''.join(STEPS[version:])} PRAGMA user_version = {VERSION}; COMMIT;")
    empty_log(database)


def empty_log(database: sqlite3.Connection) -> bool:
    """Truncate the write-ahead log, which may hold deleted text. Return False if an open snapshot prevents that."""
    return not database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


def size_bytes(database: sqlite3.Connection) -> int:
    pages: int = database.execute("PRAGMA page_count").fetchone()[0]
    return pages * PAGE_BYTES
