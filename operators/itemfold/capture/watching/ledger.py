"""What has been published of a home. It is written only after Kafka has the records."""

import fcntl
import os
import sqlite3
import time
from hashlib import sha256
from pathlib import Path

from itemfold.errors import ItemfoldError

FORMAT = 1
TRUST_SECONDS = 24 * 3600
"""After this long a family is sent whole again, since its session may have expired."""

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS files (
    name BLOB PRIMARY KEY, -- Without .zst, so that it is the same once archived or compressed.
    path BLOB NOT NULL, thread TEXT NOT NULL, parent TEXT,
    size INTEGER -- On disk, when all of it had been published.
);
CREATE INDEX IF NOT EXISTS files_by_thread ON files (thread);
CREATE INDEX IF NOT EXISTS files_by_parent ON files (parent);
CREATE TABLE IF NOT EXISTS sent (connection TEXT PRIMARY KEY, next INTEGER NOT NULL, at REAL NOT NULL);
PRAGMA user_version = {FORMAT};
"""
_ROOT = """
WITH RECURSIVE up(thread) AS (SELECT ? UNION SELECT parent FROM files JOIN up USING (thread))
SELECT thread FROM up JOIN files USING (thread)
ORDER BY EXISTS (SELECT 1 FROM files above WHERE above.thread = files.parent), thread LIMIT 1
"""
_FAMILY = """
WITH RECURSIVE down(thread) AS (SELECT ? UNION SELECT files.thread FROM files JOIN down ON parent = down.thread)
SELECT path, thread FROM down JOIN files USING (thread) ORDER BY name
"""


def name_of(path: Path) -> bytes:
    return os.fsencode(path.name.removesuffix(".zst"))


class Ledger:
    def __init__(self, folder: Path, home: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = folder / f"follow-{sha256(os.fsencode(home)).hexdigest()[:16]}.sqlite"
        self._lock = path.with_suffix(".lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.database = sqlite3.connect(path)
            if self.database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
                raise ItemfoldError(f"{path} is of a later itemfold. Upgrade, or delete it")
            self.database.executescript(_SCHEMA)
        except BlockingIOError:
            raise ItemfoldError(f"another process follows {home} for these topics") from None
        except sqlite3.Error as error:
            raise ItemfoldError(f"cannot use {path}: {error}. Deleting it is safe: all is sent again") from None
        self._execute = self.database.execute

    def known(self, path: Path) -> tuple[Path, str, int | None] | None:
        """Where this rollout last was, its thread, and its size when all of it had been published."""
        row = self._execute("SELECT path, thread, size FROM files WHERE name = ?", (name_of(path),)).fetchone()
        return (Path(os.fsdecode(row[0])), row[1], row[2]) if row else None

    def add(self, path: Path, thread: str, parent: str | None) -> None:
        self._execute("INSERT INTO files VALUES (?, ?, ?, ?, NULL)", (name_of(path), os.fsencode(path), thread, parent))

    def update(self, path: Path, size: int | None) -> None:
        self._execute("UPDATE files SET path = ?, size = ? WHERE name = ?", (os.fsencode(path), size, name_of(path)))

    def root_of(self, thread: str) -> str:
        return str(self._execute(_ROOT, (thread,)).fetchone()[0])

    def parent_of(self, thread: str) -> str | None:
        parent: str | None = self._execute("SELECT max(parent) FROM files WHERE thread = ?", (thread,)).fetchone()[0]
        return parent

    def family(self, root: str) -> dict[Path, str]:
        """Each file's thread."""
        return {Path(os.fsdecode(path)): thread for path, thread in self._execute(_FAMILY, (root,))}

    def next_to_send(self, connection: str) -> int:
        query = "SELECT next FROM sent WHERE connection = ? AND at > ?"
        return int((self._execute(query, (connection, time.time() - TRUST_SECONDS)).fetchone() or [0])[0])

    def note_sent(self, following: dict[str, int]) -> None:
        rows = [(*pair, time.time()) for pair in following.items()]
        self.database.executemany("INSERT OR REPLACE INTO sent VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        self.database.close()
        self._lock.close()
