"""Opens the cache's SQLite file."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from itemfold.cache.migrations import migrate
from itemfold.errors import ItemfoldError

FILE_NAME = "cache.sqlite"
Result = TypeVar("Result")

PAGE_BYTES = 512
"""Also the padding in front of each item, which keeps its text on overflow pages.

`secure_delete` zeroes those when they are freed. It misses the copies that a b-tree page keeps of rows that moved.
"""

SETTINGS = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL; -- A commit that a power cut loses takes its offsets with it, and is read again.
PRAGMA wal_autocheckpoint = 32768;
PRAGMA cache_size = -32768;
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
    lock = FileLock(directory / "cache.lock", timeout=0, mode=0o600, fallback_to_soft=False) if directory else None
    try:
        with lock or nullcontext(), closing(sqlite3.connect(path or "", timeout=0)) as database:
            database.executescript(SETTINGS)
            migrate(database, path)
            empty_log(database)
            yield database
    except Timeout:
        raise _in_use(path) from None
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_BUSY":
            raise _in_use(path) from None
        if name in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            raise ItemfoldError(f"{path} is damaged. Move it away, and the cache rebuilds from its archive") from None
        raise ItemfoldError(f"cannot use {path}: {error}") from None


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


async def in_thread(pool: Executor, work: Callable[..., Result], *arguments: object) -> Result:
    """Call a function in a thread. A caller that is cancelled still waits, as it may be about to close a snapshot."""
    running = asyncio.get_running_loop().run_in_executor(pool, work, *arguments)
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])


def empty_log(database: sqlite3.Connection) -> bool:
    """Truncate the write-ahead log, which may hold deleted text. Return False if an open snapshot prevents that."""
    return not database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


def checkpoint(path: Path) -> None:
    """Copy the write-ahead log into the file, from a thread. Otherwise a commit does that, while all requests wait."""
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(PASSIVE)")


async def release_free_pages(database: sqlite3.Connection) -> None:
    """Shrink the file, a little at a time, while over a quarter is free. One that an earlier release made cannot."""
    while database.execute("PRAGMA auto_vacuum").fetchone()[0]:
        if database.execute("PRAGMA freelist_count").fetchone()[0] * PAGE_BYTES <= size_bytes(database) / 4:
            break
        database.executescript("PRAGMA incremental_vacuum(500)")
        await asyncio.sleep(0)


def size_bytes(database: sqlite3.Connection) -> int:
    pages: int = database.execute("PRAGMA page_count").fetchone()[0]
    return pages * PAGE_BYTES
