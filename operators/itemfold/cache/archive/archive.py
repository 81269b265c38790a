"""Keeps the archive and the database in step, a round at a time."""

import asyncio
import random
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import NamedTuple

from msgspec import Struct

from itemfold.cache.archive.follower import Follower, MustRewind
from itemfold.cache.archive.garbage import sweep
from itemfold.cache.archive.objects import CATALOG, LOG, SESSION_FOLDERS, Entry, Gap, Manifest, Objects, folder_of
from itemfold.cache.archive.residency import Residency
from itemfold.cache.archive.sessions import LocalSessions
from itemfold.cache.archive.writer import UPLOADS_AT_ONCE, Commit
from itemfold.cache.database import Result, file_of, in_thread, release_free_pages, snapshot
from itemfold.cache.lag import LagTracker, wait_for_event
from itemfold.cache.store import Store
from itemfold.cache.tombstones import stored_tombstones
from itemfold.errors import ItemfoldError
from itemfold.observe.logs import log
from itemfold.observe.metrics import CacheMetrics
from itemfold.pricing.prices import LIST_PRICES, Prices
from itemfold.wire.session_ids import requested_id

RETRY_SECONDS = 1
REPORT_SECONDS = 30
FIRST_LOADS_SECONDS = 5


class ArchiveSettings(NamedTuple):
    location: str
    commit_seconds: float = 15
    idle_seconds: float = 600
    keep_days: float | None = None
    forget_gaps: bool = False
    prices: Prices = LIST_PRICES


class MissedRecords(Struct):
    """Records that left a topic before any cache had read them.

    - `topic`, `partition`, `offset`: Where the missed records begin.
    """

    topic: str
    partition: int
    offset: int


class ArchiveStatus(Struct):
    """The state of the archive.

    - `lag_seconds`: The age of the oldest change that the archive lacks.
    - `is_erasing`: True while an erased session is still being removed.
    - `missed`: The records that left the topics before any cache had read them.
    """

    lag_seconds: float
    is_erasing: bool
    missed: list[MissedRecords]


class Archive:
    def __init__(
        self,
        database: sqlite3.Connection,
        store: Store,
        settings: ArchiveSettings,
        lag: LagTracker,
        metrics: CacheMetrics,
    ) -> None:
        self.settings, self._database, self._metrics = settings, database, metrics
        self._objects, self.local = Objects(settings.location), LocalSessions(database, store)
        self._pool = ThreadPoolExecutor(3 * UPLOADS_AT_ONCE, "itemfold-archive")
        self._journal, self._follower = self.local.journal, Follower(self.local, self._read)
        self.sessions = Residency(self.local, self._objects, self._pool, lag, metrics)
        self.using, self.opened = self.sessions.using, self.sessions.opened
        self.must_rewind = asyncio.Event()
        """Asks the consumer to stop and call `connect`."""
        self._lock, self._is_connected, self._is_wanted = asyncio.Lock(), False, False
        self._has_missed_an_object, self._forget_gaps = False, settings.forget_gaps
        self._unswept = set(SESSION_FOLDERS)
        """Folders that may have erased text. At the start, any: the last process may have been killed."""
        self._folders, self._reported = cycle(SESSION_FOLDERS), ("", 0.0)
        self.sessions.on_missing = self._note_missing_object
        metrics.archive_lag.set_function(self._journal.lag_seconds)
        metrics.archive_gaps.set_function(lambda: len(self.gaps))
        metrics.cold_sessions.set_function(self.local.catalog.count_cold)

    @property
    def gaps(self) -> list[Gap]:
        """The gaps that may have had whole sessions or ids."""
        state = self._journal.state
        return [gap for gap in state.base.gaps + state.gaps if gap.start.topic != "activity"]

    def may_have_lost(self, session: str | None) -> bool:
        """Return whether what is unknown may have been in missed records, or in unreadable ones of this session."""
        if self.gaps or session is None:
            return bool(self.gaps)
        tombstones = partial(stored_tombstones, self._database, requested_id(session))
        return bool(tombstones("unreadable")) and not tombstones("erased")

    def is_reading_catalog(self) -> bool:
        return self._journal.state.is_rewinding

    def status(self) -> ArchiveStatus:
        missed = [MissedRecords(gap.start.topic, gap.start.partition, gap.start.offset) for gap in self.gaps]
        return ArchiveStatus(self._journal.lag_seconds(), bool(self.local.erased or self._unswept), missed)

    def _note_missing_object(self) -> None:
        self._has_missed_an_object = self._is_wanted = True

    async def connect(self, topics: Collection[str], on_rewind: Callable[[], object]) -> None:
        """Take over the archive's offsets if it is ahead. Call this before reading the topics from the stored offsets.

        It raises OSError only if the database cannot be used without the archive.
        """
        self._follower.topics = topics
        while True:
            try:
                async with self._lock:
                    await self._connect(on_rewind)
                break
            except OSError as error:
                state = self._journal.state
                if isinstance(error, FileNotFoundError):  # Another replica has committed meanwhile.
                    self._report(error)
                    await asyncio.sleep(RETRY_SECONDS)
                elif state.is_rewinding or self.must_rewind.is_set() or not (state.base.number or self._is_connected):
                    raise ItemfoldError(
                        f"cannot read the archive at {self.settings.location}: {error}. Check --archive"
                    ) from None
                else:
                    self._report(error)
                    break
        with suppress(TimeoutError):  # Until those in use are loaded, the list calls them behind.
            await asyncio.wait_for(self.load_the_awaited(), FIRST_LOADS_SECONDS)
        self._is_connected = self._is_wanted = True

    async def _connect(self, on_rewind: Callable[[], object]) -> None:
        head = await self._head()
        if not self._is_connected:
            self._follower.join(head)
        self._check(head)
        if not head.number:
            return
        if not self.must_rewind.is_set() and self._follower.has_read(head):
            with suppress(MustRewind):
                await self._follower.follow(head)
                return
        on_rewind()
        log.info("reading the archive's catalog", segments=len(head.segments))
        await self._follower.rewind(head)
        self.must_rewind.clear()

    async def is_ahead_in_a_gap(self) -> bool:
        """Return whether the archive has records that this cache has just missed, if it can be asked."""
        with suppress(OSError):
            return self._follower.fills_a_gap(await self._head())
        return False

    def _check(self, head: Manifest) -> None:
        if self._journal.state.base.number and not head.continues(self._journal.state.base):
            raise OSError("it has been emptied or replaced")

    async def keep_committing(self, stop: asyncio.Event) -> None:
        """Do a round at each interval, at once after an erasure, and a last one when stopped."""
        is_last, due = False, 0.0
        while not is_last:
            await wait_for_event(stop, min(RETRY_SECONDS, self.settings.commit_seconds))
            is_last = stop.is_set()
            if self._is_connected and (is_last or self._is_wanted or self.local.erased or time.monotonic() > due):
                self._is_wanted, started = False, time.monotonic()
                # Replicas that commit at the same moment would waste each other's work.
                due = started + self.settings.commit_seconds * random.uniform(0.7, 1) if await self.round(stop) else 0

    async def round(self, stop: asyncio.Event | None = None) -> bool:
        """Follow, commit, sweep and evict. Return whether nothing is left to do for now."""
        try:
            async with self._lock:
                erased = {each for each in self.local.erased if not self.sessions.is_waiting(each)}
                self.local.erased -= erased
                self._unswept |= {folder_of(session) for session in erased}
                if self.must_rewind.is_set() or not await self._follow() or not await self._commit():
                    return False
                await self._sweep()
        except MustRewind:
            self.must_rewind.set()
            return False
        except OSError as error:
            self._report(error)
            return False
        if not (stop and stop.is_set()):
            await self.sessions.evict(self.settings.idle_seconds)
            await release_free_pages(self._database)
        return not self._journal.has_backlog()

    async def _follow(self) -> bool:
        """Take in what other replicas have committed. Return False if this cache has yet to read as far."""
        is_stuck, self._has_missed_an_object = self._has_missed_an_object, False
        head = await self._head()
        self._check(head)
        has_read, base = self._follower.has_read(head), self._journal.state.base
        if self._follower.fills_a_gap(head) or (is_stuck and not has_read and head.number != base.number):
            raise MustRewind
        if has_read and head.number != base.number:
            await self._follower.follow(head)
        return has_read

    async def _commit(self) -> bool:
        """Commit what has changed. Return False if another replica was first."""
        if not (self._journal.has_changes() or self._forget_gaps):
            return True
        path = file_of(self._database)
        assert path
        with snapshot(path) as database:
            commit = Commit(database, self._objects, self._pool, self.settings.prices)
            try:
                manifest = await in_thread(self._pool, partial(commit.write, forget_gaps=self._forget_gaps))
                is_won = await self._head() == manifest
            except OSError:
                self._unswept |= commit.folders
                raise
        if not is_won:
            self._unswept |= commit.folders
            return False
        await self._follower.follow(manifest, is_own=True)
        with self._database:
            self._journal.settle_own(commit.settled)
        self._forget_gaps = False
        await self._each([partial(self._objects.backend.delete, *replaced) for replaced in commit.replaced])
        return True

    async def _sweep(self) -> None:
        """Sweep where there may be erased text, and one more folder in turn for what other replicas left."""
        head, owed = self._journal.state.base, set(self._unswept)
        used = {CATALOG: set(head.segments), LOG: set()}
        for folder in owed - {CATALOG} | {next(self._folders)}:
            used[folder] = self.local.catalog.objects_in(folder)
        await self._each([partial(sweep, self._objects, folder, head, names) for folder, names in used.items()])
        self._unswept -= owed

    async def keep_loading(self) -> None:
        """Load the cold sessions for which events wait."""
        while True:
            await wait_for_event(self.sessions.has_waiting_events, RETRY_SECONDS)
            self.sessions.has_waiting_events.clear()
            if not await self.load_the_awaited():
                await asyncio.sleep(RETRY_SECONDS)

    async def load_the_awaited(self) -> bool:
        try:
            await self.sessions.load([] if self._journal.state.is_rewinding else self.local.catalog.awaited())
        except OSError as error:
            self._report(error)
            return False
        return True

    def _report(self, error: OSError) -> None:
        self._metrics.archive_failures.inc()
        if (cause := error.strerror or str(error)) != self._reported[0] or time.monotonic() > self._reported[1]:
            self._reported = cause, time.monotonic() + REPORT_SECONDS
            log.warning("cannot use the archive", cause=cause)

    async def _head(self) -> Manifest:
        return await in_thread(self._pool, self._objects.head)

    async def _read(self, segments: list[str]) -> AsyncIterator[tuple[str, list[Entry]]]:
        for start in range(0, len(segments), UPLOADS_AT_ONCE):
            some = segments[start : start + UPLOADS_AT_ONCE]
            entries = await self._each([partial(self._objects.entries, name) for name in some])
            for pair in zip(some, entries, strict=True):
                yield pair
                await asyncio.sleep(0)

    async def _each(self, work: list[Callable[[], Result]]) -> list[Result]:
        results = []
        for start in range(0, len(work), UPLOADS_AT_ONCE):
            some = work[start : start + UPLOADS_AT_ONCE]
            results += await asyncio.gather(*(in_thread(self._pool, each) for each in some))
        return results
