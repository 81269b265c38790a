"""Writes what has changed to the archive. It runs in a thread, on a snapshot of the database."""

import secrets
import sqlite3
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from functools import partial
from itertools import chain, islice

from itemfold.cache.archive.catalog import Archived, Catalog, id_digest
from itemfold.cache.archive.journal import Journal
from itemfold.cache.archive.objects import CATALOG, Entry, Manifest, Objects, folder_of, new_name, pack
from itemfold.cache.archive.rows import SessionRows
from itemfold.cache.archive.sessions import wholeness
from itemfold.cache.archive.summaries import summarize
from itemfold.cache.listing import Listing
from itemfold.pricing.prices import Prices

SEGMENT_ENTRIES = 256
APPEND_FROM_BYTES = 64 * 1024
"""A larger session has its events appended until they are as large as its snapshot, so the work stays linear."""
FEWEST_OBJECTS, MOST_OBJECTS = 8, 100
"""How many objects a small session may have, and a large one. Each costs a request when the session is loaded."""
MOST_WITHOUT_EVENTS = 256
"""How many sessions without new events go in one commit, so that a migration does not hold up the rest."""
UPLOADS_AT_ONCE = 8


class Commit:
    def __init__(self, database: sqlite3.Connection, objects: Objects, pool: Executor, prices: Prices) -> None:
        self._prices = prices
        self._execute, self._objects, self._pool = database.execute, objects, pool
        self._database, self._rows = database, SessionRows(database)
        self._catalog, self._journal = Catalog(database), Journal(database)
        self._base = self._journal.state.base
        self._uploads: deque[Future[bool]] = deque()
        self.folders: set[str] = set()
        """The folders that this commit has written to."""
        self.replaced: list[tuple[str, list[str]]] = []
        """The folders and names of the objects that this commit makes needless."""
        self.settled: list[tuple[str, str, int]] = []
        """The marks that only this commit settles."""

    def write(self, *, forget_gaps: bool = False) -> Manifest:
        """Upload the sessions and the catalog, and then try to add the manifest."""
        changed = {session: self._catalog.find(session) for session in self._changed_sessions()}
        small = self._execute("SELECT segment FROM archived GROUP BY 1 HAVING count(*) < ?", (SEGMENT_ENTRIES // 2,))
        rewritten = {known.segment for known in changed.values() if known}
        rewritten |= {segment for (segment,) in small} if changed else set()
        kept = (e for segment in sorted(rewritten) for e in self._objects.entries(segment) if e.session not in changed)
        new = (entry for session, known in changed.items() if (entry := self._entry(session, known)))
        segments = [name for name in self._base.segments if name not in rewritten]
        segments += self.write_segments(chain(kept, new))
        manifest = Manifest(
            archive_id=self._base.archive_id or secrets.token_hex(8),
            number=self._base.number + 1,
            commit_id=secrets.token_hex(8),
            time=time.time(),
            offsets=self._journal.offsets(),
            gaps=([] if forget_gaps else self._base.gaps) + self._journal.state.gaps,
            segments=segments,
        )
        self._objects.commit(manifest)
        return manifest

    def write_segments(self, entries: Iterable[Entry]) -> list[str]:
        names, entries = [], iter(entries)
        while some := list(islice(entries, SEGMENT_ENTRIES)):
            names.append(self.upload(CATALOG, pack(some)[0]))
        while self._uploads:
            self._uploads.popleft().result()
        return names

    def upload(self, folder: str, content: bytes) -> str:
        name = new_name(self._base.number + 1)
        self.folders.add(folder)
        self._uploads.append(self._pool.submit(self._objects.backend.create, folder, name, content))
        if len(self._uploads) > UPLOADS_AT_ONCE:
            self._uploads.popleft().result()
        return name

    def _changed_sessions(self) -> set[str]:
        urgent = "SELECT session FROM archive_marks WHERE topic NOT IN ('pin', 'doubt')"
        waiting = "SELECT session FROM archive_marks WHERE topic IN ('pin', 'doubt')"
        others = f"SELECT * FROM ({waiting} LIMIT {MOST_WITHOUT_EVENTS})"
        return {row[0] for row in self._execute(f"{urgent} UNION {others} UNION SELECT session FROM archive_events")}

    def _entry(self, session: str, known: Archived | None) -> Entry | None:
        query = "SELECT session, topic, offset FROM archive_marks WHERE session = ? AND partition < 0"
        marks, version = self._journal.marks(session), secrets.token_hex(8)
        is_cold = bool(known and known.is_cold)
        self.settled += [row for row in self._execute(query, (session,)) if not (is_cold and row[1] == "rows")]
        resident = list(self._rows.dump(session, only_resident=True))
        if known and (is_cold or (not marks and _has_room(known))):
            entry = Entry(
                session, version, known.origin, known.objects, known.snapshot_bytes, known.event_bytes, resident
            )
            self._catalog.read_details(entry)
            content, size = pack(self._journal.events(session))
            if size:
                entry.objects.append(self.upload(folder_of(session), content))
                entry.event_bytes += size
            if not is_cold:
                entry.wholeness = wholeness(self._rows, session)
            return entry
        if known:
            self.replaced.append((folder_of(session), known.objects))
        origin = version if "pin" in marks else known.origin if known else ""
        entry = Entry(session, version, origin, [], 0, 0, resident)
        if any(table in ("epochs", "streams") for table, _, _ in resident):
            content, entry.snapshot_bytes = pack(self._rows.dump(session))
            entry.objects.append(self.upload(folder_of(session), content))
            self._describe(entry)
        return entry if resident else None

    def _describe(self, entry: Entry) -> None:
        identities = self._rows.values("identities", "public_id, provider_thread_id", entry.session)
        entry.id_digests = b"".join(id_digest(public_id) for public_id, _ in identities)
        entry.thread_digests = sorted({id_digest(thread) for _, thread in identities if thread})
        entry.wholeness = wholeness(self._rows, entry.session)
        entry.summaries = summarize(
            self._database, entry.session, partial(Listing(self._prices).summary_of, self._database)
        )


def _has_room(known: Archived) -> bool:
    most = min(FEWEST_OBJECTS + known.snapshot_bytes // APPEND_FROM_BYTES, MOST_OBJECTS)
    return APPEND_FROM_BYTES <= known.snapshot_bytes > known.event_bytes and len(known.objects) < most
