"""Says whether what the cache serves is up to date, which takes a working operator as well as Kafka."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from itemfold.cache.lag import LagTracker
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.failures import KafkaError
from itemfold.kafka.connection import Connection
from itemfold.kafka.status import PartitionStatus, read_status

CHECK_SECONDS = 2
REFUSED_SECONDS = 15
STALLED_SECONDS = 5
"""Longer than a commit or a rebalance takes."""
OperatorState = Literal["running", "stalled", "unknown"]


class Freshness(Struct):
    """Whether answers are up to date.

    - `source`: `files` under `itemfold inspect`.
    - `stale`: Null, or a sentence that says why answers may be out of date.
    - `operator`: `unknown` on files, and if the cache may not describe the operator's group.
    - `unreadable`: The files that `itemfold inspect` could not read.
    """

    source: Literal["kafka", "files"]
    stale: str | None
    operator: OperatorState
    unreadable: list[str]


class OperatorWatch:
    """Asks Kafka whether the operator makes progress, but only while somebody wants to know."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._is_wanted = connection, asyncio.Event()
        self._state: OperatorState = "unknown"
        self._checked_at = 0.0
        self._waiting_since: dict[tuple[int, int | None], float] = {}
        """By partition and committed offset, for those that have records to fold, or no owner."""

    def state(self) -> OperatorState:
        self._is_wanted.set()
        return self._state if time.monotonic() - self._checked_at < REFUSED_SECONDS else "unknown"

    async def run_with(self, _: object) -> AsyncIterator[None]:
        """Run for as long as a web application does."""
        task = asyncio.create_task(self._keep_checking())
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def _keep_checking(self) -> None:
        while await self._is_wanted.wait():
            self._is_wanted.clear()
            try:
                async with asyncio.timeout(STALLED_SECONDS):
                    self._note((await read_status(self._connection)).partitions)
            except (ItemfoldError, KafkaError, OSError) as error:
                self._state, self._waiting_since = "unknown", {}
                await asyncio.sleep(CHECK_SECONDS if isinstance(error, OSError) else REFUSED_SECONDS)
            else:
                await asyncio.sleep(CHECK_SECONDS)

    def _note(self, partitions: list[PartitionStatus]) -> None:
        now = self._checked_at = time.monotonic()
        waiting = [(each.partition, each.committed) for each in partitions if each.lag or not each.owner]
        self._waiting_since = {key: self._waiting_since.get(key, now) for key in waiting}
        is_stalled = any(now - since > STALLED_SECONDS for since in self._waiting_since.values())
        self._state = "stalled" if is_stalled else "running" if all(each.owner for each in partitions) else "unknown"


def freshness(lag: LagTracker, watch: OperatorWatch | None) -> Freshness:
    if lag.unreadable is not None:
        return Freshness("files", None, "unknown", lag.unreadable)
    operator = watch.state() if watch and not lag.problem else "unknown"
    causes = {
        f"The cache is {lag.problem}.": lag.problem,
        "The cache is behind on some of Kafka's partitions.": lag.behind,
        "The operator is down or stuck, so new records are not being folded.": operator == "stalled",
    }
    return Freshness("kafka", next((cause for cause, is_so in causes.items() if is_so), None), operator, [])
