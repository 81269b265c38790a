"""What has been published of a home. It is written only after Kafka has the records."""

import os
import sqlite3
from hashlib import sha256
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from itemfold.capture.owners import Owner
from itemfold.capture.rollouts.reader import ReadPosition
from itemfold.errors import ItemfoldError
from itemfold.wire.records import NO_PREVIOUS

_MIGRATIONS = [
    """
    CREATE TABLE files (name BLOB PRIMARY KEY, path BLOB NOT NULL, thread TEXT NOT NULL, parent TEXT, size INTEGER);
    CREATE INDEX files_by_thread ON files (thread);
    CREATE INDEX files_by_parent ON files (parent);
    CREATE TABLE sent (connection TEXT PRIMARY KEY, next INTEGER NOT NULL, at REAL NOT NULL);
    """,
    # A count of records says nothing of their content, so each family is sent whole at its next change.
    """
    DROP TABLE sent;
    CREATE TABLE families (root TEXT, owner BLOB, progress BLOB NOT NULL, PRIMARY KEY (root, owner));
    ALTER TABLE files ADD modified INTEGER;
    UPDATE files SET name = path;
    ALTER TABLE files DROP path;
    """,
]
_ROOT = """
WITH RECURSIVE up(thread) AS (SELECT ? UNION SELECT parent FROM files JOIN up USING (thread))
SELECT thread FROM up JOIN files USING (thread)
ORDER BY EXISTS (SELECT 1 FROM files above WHERE above.thread = files.parent), thread LIMIT 1
"""
_FAMILY = """
WITH RECURSIVE down(thread) AS (SELECT ? UNION SELECT files.thread FROM files JOIN down ON parent = down.thread)
SELECT name FROM down JOIN files USING (thread) ORDER BY name
"""


class Progress(msgspec.Struct):
    """How far a family has been sent to one owner."""

    position: ReadPosition = {}
    logs: dict[str, str] = {}
    """For each thread, the digest at the end of its last chunk."""
    last_record: str = NO_PREVIOUS
    sent_at: float = 0
    is_whole: bool = False
    """All that the files had was sent, and the reader held nothing back."""


class Ledger:
    """The files of one home, and how far each family has been sent. One process at a time may open it."""

    def __init__(self, folder: Path, home: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = folder / f"follow-{sha256(os.fsencode(home)).hexdigest()[:16]}.sqlite"
        self._lock = FileLock(path.with_suffix(".lock"), blocking=False, fallback_to_soft=False)
        try:
            self._lock.acquire()
            self.database = sqlite3.connect(path)
            self._execute = self.database.execute
            if (version := self._execute("PRAGMA user_version").fetchone()[0]) > len(_MIGRATIONS):
                raise ItemfoldError(f"{path} is of a later itemfold. Upgrade, or delete it")
            self.database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            for number, script in enumerate(_MIGRATIONS[version:], version + 1):
                self.database.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT")
        except Timeout:
            raise ItemfoldError(f"another process follows {home} for these topics. Stop it first") from None
        except sqlite3.Error as error:
            raise ItemfoldError(f"cannot use {path}: {error}. Deleting it is safe: all is sent again") from None

    def is_published(self, path: Path, stat: os.stat_result) -> bool:
        query = "SELECT 1 FROM files WHERE name = ?1 AND size = ?2 AND coalesce(modified, ?3) = ?3"
        return bool(self._execute(query, (os.fsencode(path), stat.st_size, stat.st_mtime_ns)).fetchone())

    def add(self, path: Path, thread: str, parent: str | None) -> None:
        """Note a file as one that has news."""
        self._execute("REPLACE INTO files VALUES (?, ?, ?, NULL, NULL)", (os.fsencode(path), thread, parent))

    def note_published(self, files: dict[Path, os.stat_result]) -> None:
        rows = [(stat.st_size, stat.st_mtime_ns, os.fsencode(path)) for path, stat in files.items()]
        self.database.executemany("UPDATE files SET size = ?, modified = ? WHERE name = ?", rows)

    def root_of(self, thread: str) -> str:
        return str(self._execute(_ROOT, (thread,)).fetchone()[0])

    def parent_of(self, thread: str) -> str | None:
        parent: str | None = self._execute("SELECT max(parent) FROM files WHERE thread = ?", (thread,)).fetchone()[0]
        return parent

    def family(self, root: str) -> list[Path]:
        return [Path(os.fsdecode(name)) for (name,) in self._execute(_FAMILY, (root,))]

    def progress(self, root: str, owner: Owner) -> Progress:
        query = "SELECT progress FROM families WHERE root = ? AND owner = ?"
        row = self._execute(query, (root, bytes(owner))).fetchone()
        return msgspec.json.decode(row[0], type=Progress) if row else Progress()

    def save(self, root: str, owner: Owner, progress: Progress) -> None:
        self._execute("REPLACE INTO families VALUES (?, ?, ?)", (root, bytes(owner), msgspec.json.encode(progress)))

    def close(self) -> None:
        self.database.close()
        self._lock.release()
