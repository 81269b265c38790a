"""Loads a cold session when it is asked for or gets an event, and evicts a loaded one that is idle."""

import asyncio
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cached_property
from itertools import chain

from itemfold.cache.archive.catalog import Archived, Catalog
from itemfold.cache.archive.journal import UNARCHIVED, Journal
from itemfold.cache.archive.objects import Damaged, Event, Objects
from itemfold.cache.archive.rows import SessionRows
from itemfold.cache.archive.sessions import LocalSessions, events_in, replay, rows_in
from itemfold.cache.archive.writer import APPEND_FROM_BYTES
from itemfold.cache.database import SETTINGS, file_of, snapshot
from itemfold.cache.lag import LagTracker
from itemfold.cache.migrations import migrate
from itemfold.cache.scope import EVERYTHING, Scope, sessions_asking_for
from itemfold.cache.store import Store
from itemfold.cache.tombstones import tombstone_of
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.decoding import decode_event
from itemfold.wire.erasures import erasure_of
from itemfold.wire.events import SessionEvent
from itemfold.wire.session_ids import requested_id

LOADS_AT_ONCE = 8
MOST_IDLE = 2000
"""Past this many loaded sessions, those used longest ago are evicted early."""
EARLIEST_SECONDS = 10

Admit = Callable[[SessionEvent, Event, int], bool]


class Residency:
    def __init__(
        self, local: LocalSessions, objects: Objects, pool: Executor, lag: LagTracker, metrics: CacheMetrics
    ) -> None:
        self._local, self._objects, self._pool, self._lag, self._metrics = local, objects, pool, lag, metrics
        self._database, self._catalog, self._journal = local.database, local.catalog, local.journal
        self._path, self._started = file_of(local.database), time.monotonic()
        self._used_at: dict[str, float] = {}
        self._readers: Counter[str] = Counter()
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._scratch_lock, self._scanner = threading.Lock(), ThreadPoolExecutor(1, "itemfold-ids")
        self.has_waiting_events = asyncio.Event()
        self.on_missing: Callable[[], object] = lambda: None
        """Called when an object has gone. Another replica has probably replaced it."""

    @contextmanager
    def admitting(self) -> Iterator[Admit]:
        """Give a function that notes an event and its offset, and says whether to store it. Use it in a transaction."""
        state, marks = self._journal.state, dict[tuple[str, str, int], int]()
        archived_below = {(at.topic, at.partition): at.offset for at in state.base.offsets}
        archived_below |= {(gap.start.topic, gap.start.partition): 0 for gap in state.gaps}

        def admit(event: SessionEvent, record: Event, offset: int) -> bool:
            session, tp = requested_id(event.session), (record.topic, record.partition)
            if offset < archived_below.get(tp, 0) and "pin" not in self._journal.marks(session):
                return False
            if erases := bool(erasure_of(event)):
                self._local.erased.add(session)
                tombstone = tombstone_of(session, "erased")
                self._database.execute("INSERT OR IGNORE INTO tombstones VALUES (?)", (tombstone,))
                marks[tombstone, *tp] = offset
            elif (session, *tp) in marks:
                marks[session, *tp] = offset
                return True
            known, self._used_at[session] = self._catalog.find(session), time.monotonic()
            if known and known.is_cold:
                self._journal.append(session, record, offset)
                self.has_waiting_events.set()
                return False
            if erases:
                self._local.note_removal(session)
            if known and known.snapshot_bytes >= APPEND_FROM_BYTES and not erases:
                self._journal.append(session, record, offset)
            else:
                marks[session, *tp] = offset
            return True

        yield admit
        for key, offset in marks.items():
            self._journal.mark(*key, offset)

    @asynccontextmanager
    async def using(
        self, scope: Scope = EVERYTHING, *, session: str = "", public_id: str = "", thread_id: str = ""
    ) -> AsyncIterator[bool]:
        """Keep a session loaded, found by its id, a public id or a provider's thread id.

        It gives whether any had to be loaded, and raises OSError.
        """
        # Where a harness names no thread, the session's id stands for one.
        found = [requested_id(session or thread_id), *(self._catalog.with_thread(thread_id) if thread_id else ())]
        if public_id and not (found := self._loaded_with(public_id)):
            found = await asyncio.get_running_loop().run_in_executor(self._scanner, self._with_id, public_id)
        held = [each for each in found if self._is_for(scope, each)]
        self._readers.update(held)
        try:
            was_cold = await self.load(held)
            if thread_id or (public_id and not self._loaded_with(public_id)):
                with suppress(OSError if held else Damaged):
                    await self.load(awaited := self._catalog.awaited())  # Their newest ids are not in the catalog.
                    was_cold |= bool(awaited) and self._has_thread(thread_id)
            yield was_cold
        finally:
            self._readers.subtract(held)
            for each in held:
                self._used_at[each] = time.monotonic()
                if not self._readers[each]:
                    del self._readers[each]

    def is_waiting(self, session: str) -> bool:
        """Return whether a session is cold, and has events that came after its snapshot."""
        known = self._catalog.find_cold(session)
        return bool(known and (known.event_bytes or self._journal.has_events(session)))

    def _has_thread(self, provider_id: str) -> bool:
        query = "SELECT 1 FROM identities WHERE provider_thread_id = ?"
        return self._database.execute(query, (provider_id,)).fetchone() is not None

    def _loaded_with(self, public_id: str) -> list[str]:
        query = "SELECT session FROM identities JOIN epochs ON epochs.id = epoch WHERE public_id = ?"
        return [requested_id(session) for (session,) in self._database.execute(query, (public_id,))]

    def _with_id(self, public_id: str) -> list[str]:
        assert self._path
        with snapshot(self._path) as database:
            return Catalog(database).with_id(public_id)

    def _is_for(self, scope: Scope, session: str) -> bool:
        """Return whether a reader may see any of a session. Loading another tenant's would reveal that it exists."""
        in_scope, values = scope.condition(self._database)
        query = f"SELECT 1 FROM epochs WHERE session = ? AND {in_scope}"
        names = sessions_asking_for(self._database, session)
        is_in_scope = any(self._database.execute(query, (name, *values)).fetchone() for name in names)
        return is_in_scope or self.is_waiting(session)  # Its waiting events may begin the reader's epoch.

    async def load(self, sessions: Iterable[str]) -> bool:
        """Load those of these sessions that are cold, and return whether any was. A damaged one stops no other."""
        cold = [each for each in sessions if self._catalog.find_cold(each)]
        failure: BaseException | None = None
        for start in range(0, len(cold), LOADS_AT_ONCE):
            loads = [asyncio.shield(self._start(each)) for each in cold[start : start + LOADS_AT_ONCE]]
            for failure in filter(None, await asyncio.gather(*loads, return_exceptions=True)):
                if not isinstance(failure, Damaged | FileNotFoundError):
                    raise failure
        if failure:
            raise failure
        return bool(cold)

    def _start(self, session: str) -> asyncio.Task[None]:
        if session not in self._loads:
            self._loads[session] = asyncio.create_task(self._load(session))
            self._loads[session].add_done_callback(lambda _: self._loads.pop(session))
        return self._loads[session]

    async def _load(self, session: str) -> None:
        while known := self._catalog.find_cold(session):
            if self._journal.state.is_rewinding:
                raise OSError("the catalog is being read")
            try:
                self._restore(session, known, await self._fetch(session, known.objects))
            except OSError as error:
                if self._catalog.find(session) != known:
                    continue
                if isinstance(error, FileNotFoundError):
                    self.on_missing()
                without_snapshot = [b"", *await self._fetch(session, known.objects[1:])]
                if not self._is_erased_whole(session, without_snapshot):
                    raise
                self._restore(session, known, without_snapshot)

    async def _fetch(self, session: str, names: list[str]) -> list[bytes]:
        return await asyncio.get_running_loop().run_in_executor(self._pool, self._objects.contents, session, names)

    def _restore(self, session: str, known: Archived, contents: list[bytes]) -> None:
        if self._catalog.find(session) == known and not self._journal.state.is_rewinding:
            with self._database:
                self._local.load(session, contents)
            self._used_at[session] = time.monotonic()
            self._metrics.archive_loads.inc()
            self._lag.announce([session, *sessions_asking_for(self._database, session)])

    def _is_erased_whole(self, session: str, contents: list[bytes]) -> bool:
        """Return whether later events erase all that a session has, so that its snapshot does not matter."""
        later = chain(events_in(contents), self._journal.events(session))
        closes = (decode_event(topic, body) for topic, _, body in later if topic == "items" and b'"erased"' in body)
        erased = {erasure.session for erasure in map(erasure_of, closes) if erasure and not erasure.only}
        return bool(erased) and erased.issuperset(sessions_asking_for(self._database, session))

    async def evict(self, idle_seconds: float) -> None:
        loaded = self._catalog.where(f"is_cold = 0 AND snapshot_bytes AND session NOT IN ({UNARCHIVED})")
        loaded.sort(key=lambda session: self._used_at.get(session, self._started), reverse=True)
        for newer, session in enumerate(loaded):
            seconds = idle_seconds if newer < MOST_IDLE else min(idle_seconds, EARLIEST_SECONDS)
            if time.monotonic() - self._used_at.get(session, self._started) < seconds or self._readers[session]:
                continue
            if self._journal.is_unarchived(session):
                continue
            with self._database:
                if (known := self._catalog.find(session)) and known.event_bytes:
                    self._journal.mark(session, "rows")
                else:
                    self._local.evict(session)
            await asyncio.sleep(0)
        oldest = time.monotonic() - idle_seconds
        self._used_at = {session: at for session, at in self._used_at.items() if at > oldest}

    @contextmanager
    def opened(self, session: str) -> Iterator[sqlite3.Connection]:
        """Give a thread a database that has the whole session, without loading it. It blocks, and raises OSError."""
        assert self._path
        session = requested_id(session)
        with snapshot(self._path) as database:
            if not (known := Catalog(database).find_cold(session)):
                yield database
                return
            waiting = list(Journal(database).events(session))
        contents = self._objects.contents(session, known.objects)
        with self._scratch_lock:
            database, rows = self._scratch
            try:
                rows.restore(rows_in(contents))
                replay(Store(database), session, [*events_in(contents), *waiting])
                yield database
            finally:
                database.rollback()

    @cached_property
    def _scratch(self) -> tuple[sqlite3.Connection, SessionRows]:
        database = sqlite3.connect("", check_same_thread=False)
        database.executescript(f"{SETTINGS} PRAGMA cache_size = -8192;")
        migrate(database, None)
        return database, SessionRows(database)
