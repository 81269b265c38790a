"""What the intake tells the routes: whether the cache has caught up, and when a session has changed."""

import asyncio
from collections.abc import Iterable
from weakref import WeakValueDictionary

from itemfold.kafka.client.reading import Shard


class Freshness:
    def __init__(self) -> None:
        self.problem: str | None = "connecting to Kafka"
        """Why any session may be out of date. None once the cache has caught up."""
        self.replacing: dict[str, tuple[Shard, int]] = {}
        """Sessions whose replaced history may be only partly stored, and the partition and offset that settle it."""
        self._changes: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def is_behind(self, session: str) -> bool:
        return self.problem is not None or session in self.replacing

    async def changed(self, session: str) -> None:
        change = self._changes.setdefault(session, asyncio.Event())
        await change.wait()

    def announce(self, sessions: Iterable[str]) -> None:
        for session in sessions:
            if change := self._changes.pop(session, None):
                change.set()

    def caught_up(self) -> None:
        self.problem = None
        self.announce(list(self._changes))
