"""Fills a cache's database from events at hand, for as long as one command lasts."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from itemfold.cache.database import open_database
from itemfold.cache.lag import LagTracker, Loading
from itemfold.cache.scope import sessions_asking_for
from itemfold.cache.store import Store
from itemfold.wire.decoding import CachedTopic
from itemfold.wire.events import SessionEvent
from itemfold.wire.session_ids import requested_id

EVENTS_AT_ONCE = 100
_FILES = ("files", 0)


@contextmanager
def loaded(
    events: Iterable[tuple[CachedTopic, SessionEvent]], session: str | None = None
) -> Iterator[sqlite3.Connection]:
    """Store the events under one requested id, or all. Nothing stays on disk, however the process ends."""
    with open_database() as database:
        with database:
            store = Store(database)
            for topic, event in events:
                if session is None or requested_id(session) == requested_id(event.session):
                    store.apply(topic, event)
        yield database


class Loader:
    """Fills a database that is being served, from events that come one session after another."""

    def __init__(
        self,
        database: sqlite3.Connection,
        events: Iterator[tuple[CachedTopic, SessionEvent]],
        lag: LagTracker,
        progress: Callable[[], Loading],
    ) -> None:
        self._database, self._store, self._events = database, Store(database), events
        self._lag, self._progress, self._session = lag, progress, ""
        self.is_done = False
        lag.unreadable = []
        lag.caught_up()

    def load(self, most: int | None) -> None:
        """Store so many events, or all, and tell the routes which session may have more to come."""
        earlier, count = self._session, 0
        with self._database:
            for topic, event in islice(self._events, most):
                self._store.apply(topic, event)
                self._session, count = event.session, count + 1
        self.is_done = most is None or count < most
        unfinished = [] if self.is_done else sessions_asking_for(self._database, requested_id(self._session))
        self._lag.loading = None if self.is_done else self._progress()
        self._lag.half_stored[_FILES] = set(unfinished)
        self._lag.announce([earlier])

    def replace(self, events: list[tuple[CachedTopic, SessionEvent]]) -> None:
        """Store whole sessions in place of what is stored of them."""
        with self._database:
            for session in {event.session for _, event in events}:
                epochs = self._database.execute("SELECT name FROM epochs WHERE session = ?", (session,)).fetchall()
                self._store.remove(session, [name for (name,) in epochs])
            for topic, event in events:
                self._store.apply(topic, event)

    async def load_the_rest(self, stop: asyncio.Event) -> None:
        """Load until done or stopped, in slices between which requests are answered."""
        while not (self.is_done or stop.is_set()):
            self.load(EVENTS_AT_ONCE)
            await asyncio.sleep(0)
