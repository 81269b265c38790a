"""A cache's database that is filled from events at hand, and lasts as long as one command."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from itemfold.cache.database import open_database
from itemfold.cache.store import Store
from itemfold.wire.decoding import CachedTopic
from itemfold.wire.events import SessionEvent


@contextmanager
def loaded(
    events: Iterable[tuple[CachedTopic, SessionEvent]], session: str | None = None
) -> Iterator[sqlite3.Connection]:
    """Store one session's events, or all. Nothing stays on disk, however the process ends."""
    with open_database() as database:
        with database:
            store = Store(database)
            for topic, event in events:
                if session in (None, event.session):
                    store.apply(topic, event)
        yield database
