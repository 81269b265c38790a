"""The local copy of the archive's catalog: where each session's objects are, and whether it is loaded."""

import sqlite3
from hashlib import sha256
from typing import NamedTuple

from itemfold.cache.archive.objects import Entry, folder_of
from itemfold.cache.database import PAGE_BYTES


class Archived(NamedTuple):
    """A row of `archived`."""

    segment: str
    version: str
    origin: str
    names: str
    snapshot_bytes: int
    event_bytes: int
    is_cold: bool

    @property
    def objects(self) -> list[str]:
        return self.names.split()


def id_digest(public_id: str) -> bytes:
    """Digest an id. So few bytes sometimes match a session that lacks it, which costs only a load."""
    return sha256(public_id.encode(errors="replace")).digest()[:4]


class Catalog:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._execute = database, database.execute

    def find(self, session: str) -> Archived | None:
        query = f"SELECT {', '.join(Archived._fields)} FROM archived WHERE session = ?"
        return Archived._make(row) if (row := self._execute(query, (session,)).fetchone()) else None

    def find_cold(self, session: str) -> Archived | None:
        return known if (known := self.find(session)) and known.is_cold else None

    def where(self, condition: str, *values: object) -> list[str]:
        return [session for (session,) in self._execute(f"SELECT session FROM archived WHERE {condition}", values)]

    def awaited(self) -> list[str]:
        """Return the cold sessions whose summaries and digests are out of date until they are loaded."""
        changed = "SELECT session FROM archive_marks WHERE topic = 'rows' UNION SELECT session FROM archive_events"
        appended_to = self.where("is_cold = 1 AND event_bytes > 0")
        return list({*appended_to, *self.where(f"session IN ({changed}) AND +is_cold")})

    def with_thread(self, provider_id: str) -> list[str]:
        return self.where("id IN (SELECT id FROM archive_threads WHERE digest = ?)", id_digest(provider_id))

    def with_id(self, public_id: str) -> list[str]:
        """Return the sessions that may have a public id. It reads four bytes for each id in the archive."""
        return self.where("id IN (SELECT id FROM archive_ids WHERE instr(digests, ?))", id_digest(public_id))

    def objects_in(self, folder: str) -> set[str]:
        rows = self._execute("SELECT names FROM archived WHERE folder = ?", (folder,))
        return {name for (names,) in rows for name in names.split()}

    def add(self, entries: list[Entry], segment: str, *, is_cold: bool) -> None:
        """Add entries of sessions that the catalog lacks. One with no objects is never cold."""
        (last,) = self._execute("SELECT coalesce(max(id), 0) FROM archived").fetchone()
        rows, summaries, ids, threads = [], [], [], list[tuple[int, bytes]]()
        for key, each in enumerate(entries, last + 1):
            objects = " ".join(each.objects), each.snapshot_bytes, each.event_bytes, is_cold and bool(each.objects)
            rows.append((key, each.session, folder_of(each.session), segment, each.version, each.origin, *objects))
            if each.objects:
                summaries.append((key, PAGE_BYTES, each.summaries))
                ids.append((key, each.id_digests))
                threads += [(key, digest) for digest in each.thread_digests]
        self._database.executemany(f"INSERT INTO archived VALUES (?, ?, ?{', ?' * len(Archived._fields)})", rows)
        self._database.executemany("INSERT INTO archive_summaries VALUES (?, zeroblob(?), ?)", summaries)
        self._database.executemany("INSERT INTO archive_ids VALUES (?, ?)", ids)
        self._database.executemany("INSERT OR IGNORE INTO archive_threads VALUES (?, ?)", threads)

    def read_details(self, entry: Entry) -> None:
        """Fill in an entry's summaries and digests, as they were at the session's last snapshot."""
        query = "SELECT id, body, digests FROM archived JOIN archive_summaries USING (id) JOIN archive_ids USING (id)"
        key, entry.summaries, entry.id_digests = self._execute(
            f"{query} WHERE session = ?", (entry.session,)
        ).fetchone()
        entry.thread_digests = [
            row[0] for row in self._execute("SELECT digest FROM archive_threads WHERE id = ?", (key,))
        ]

    def count_cold(self) -> int:
        return int(self._execute("SELECT count(*) FROM archived WHERE is_cold = 1").fetchone()[0])

    def segments(self) -> set[str]:
        return {segment for (segment,) in self._execute("SELECT DISTINCT segment FROM archived")}

    def remove(self, session: str) -> None:
        self._execute("DELETE FROM archived WHERE session = ?", (session,))

    def move(self, session: str, segment: str) -> None:
        self._execute("UPDATE archived SET segment = ? WHERE session = ?", (segment, session))

    def set_cold(self, session: str, is_cold: bool) -> None:
        self._execute("UPDATE archived SET is_cold = ? WHERE session = ?", (is_cold, session))

    def forget_summaries(self, session: str) -> None:
        self._execute(
            "UPDATE archive_summaries SET body = x'' WHERE id = (SELECT id FROM archived WHERE session = ?)", (session,)
        )
