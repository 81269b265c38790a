"""Tracks which sessions may be out of date, and wakes the routes that wait for one to change."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec import Struct

from itemfold.cache.history import CacheReason, Histories
from itemfold.cache.scope import EVERYTHING
from itemfold.kafka.client.reading import TopicPartition
from itemfold.kafka.client.writing import partition_of
from itemfold.wire.session_ids import requested_id


class Backlog(NamedTuple):
    """What is not served, because its erasure may be among the records that the cache has not read."""

    numbers: frozenset[int]
    """The partitions on which the cache is catching up."""
    partitions: int
    suspects: frozenset[str] = frozenset()
    """The requested ids that missed records may have erased. A later event of a session shows that they did not."""

    def has(self, session: str, histories: Histories) -> bool:
        if requested_id(session) in self.suspects and histories.is_in_doubt(session):
            return True
        if not self.numbers:
            return False
        return not self.numbers.isdisjoint([partition_of(session, self.partitions), *histories.partitions(session)])


_NOTHING_READ = Backlog(frozenset({0}), 1)


class Loading(Struct):
    """How far `itemfold inspect` has come with its files.

    - `file`, `files`: How many files it has opened, and how many there are.
    """

    file: int
    files: int


class LagTracker:
    def __init__(self) -> None:
        self.problem: str | None = "connecting to Kafka"
        """Why any session may be out of date. None once the cache has caught up with all that it can reach."""
        self.partitions = 1
        self.behind: set[int] = set()
        """Partitions whose leaders do not answer, or have not for a while."""
        self.backlog = _NOTHING_READ
        self.half_stored: dict[TopicPartition, set[str]] = {}
        """The sessions that may have more events in a transaction of which a part is stored."""
        self.loading: Loading | None = None
        """Set while files are being loaded. Any session that is unknown may be among them."""
        self.unreadable: list[str] | None = None
        """What could not be read of the files. None unless the events come from files."""
        self._changes: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    @property
    def why_not_ready(self) -> str | None:
        return f"still loading file {self.loading.file:,} of {self.loading.files:,}" if self.loading else self.problem

    @property
    def is_current(self) -> bool:
        return not (self.problem or self.behind)

    def is_behind(self, session: str, histories: Histories) -> bool:
        if self.problem or self.is_half_stored(session, histories) or (self.loading and not histories.knows(session)):
            return True
        partitions = [partition_of(session, self.partitions), *histories.partitions(session)] if self.behind else []
        return any(partition in self.behind for partition in partitions)

    def reasons(self, session: str, histories: Histories) -> list[CacheReason]:
        """Return what the cache's own lag adds to every verdict on a session."""
        return ["cache_behind"] if self.is_behind(session, histories) else []

    def is_half_stored(self, session: str, histories: Histories) -> bool:
        """Return whether the session's latest transaction is half stored, if the reader may know of the session."""
        is_so = any(session in sessions for sessions in list(self.half_stored.values()))
        return is_so and (histories.scope == EVERYTHING or histories.knows(session))

    async def changed(self, session: str, seconds: float) -> None:
        """Wait until the session changes, but no longer than this."""
        await wait_for_event(self._changes.setdefault(session, asyncio.Event()), seconds)

    def announce(self, sessions: Iterable[str]) -> None:
        for session in {name for each in sessions for name in (each, requested_id(each))}:
            if change := self._changes.pop(session, None):
                change.set()

    def start_over(self, problem: str) -> None:
        """Withhold every session until its partition has been read again."""
        self.problem, self.backlog = problem, _NOTHING_READ

    def caught_up(self) -> None:
        self.problem = None
        if self.backlog is _NOTHING_READ:
            self.backlog = Backlog(frozenset(), self.partitions)
        self.announce(list(self._changes))


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
