"""Reading partitions from offsets that the caller keeps. A reader joins no group, and commits nothing."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

import aiokafka
from aiokafka import AIOKafkaConsumer

from itemfold.kafka.client.connecting import client_options, connected
from itemfold.kafka.client.fetching import Fetcher, Queue, wait_at_most
from itemfold.kafka.client.fetching import OffsetsGone as OffsetsGone
from itemfold.kafka.client.internals.consuming import client_of
from itemfold.kafka.connection import Connection, Unreachable

RANGE_RECORDS = 2000

TopicPartition = tuple[str, int]
"""A topic, and one of its partitions."""


class FetchedRecord(Protocol):
    offset: int
    timestamp: int | None
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


class Reader:
    """Reads partitions. It holds at most one fetch for each, and never moves past records by itself."""

    def __init__(self, consumer: AIOKafkaConsumer, fetcher: Fetcher) -> None:
        self._consumer, self._fetcher = consumer, fetcher
        self._queues: dict[TopicPartition, Queue] = {}
        self._filled: dict[TopicPartition, Queue] = {}
        """The queues that have news, oldest first."""
        self._news = asyncio.Event()

    def share(self) -> "Reader":
        """Return a reader for other partitions, which shares this one's requests. Close it after use."""
        return Reader(self._consumer, self._fetcher)

    def close(self) -> None:
        self.read_from({})

    def read_from(self, offsets: Mapping[TopicPartition, int]) -> None:
        for tp in list(self._queues):
            self._drop(tp)
        for tp, offset in offsets.items():
            self.seek(tp, offset)

    def seek(self, tp: TopicPartition, offset: int) -> None:
        self._drop(tp)
        queue = self._queues[tp] = Queue(aiokafka.TopicPartition(*tp), offset, self._note_news)
        self._fetcher.add(queue)

    def _drop(self, tp: TopicPartition) -> None:
        if queue := self._queues.pop(tp, None):
            self._fetcher.remove(queue)
            self._filled.pop(tp, None)

    def _note_news(self, queue: Queue) -> None:
        if self._queues.get(queue.tp) is queue:
            self._filled[queue.tp] = queue
            self._news.set()

    def wake(self) -> None:
        """End the wait of a `fetch` that is under way."""
        self._news.set()

    async def fetch(self, seconds: float, most: int | None = None) -> dict[TopicPartition, list[FetchedRecord]]:
        """Return the records that come within this time, or raise OffsetsGone.

        It returns early, and empty, if only a position has moved or an end has become known.
        """
        if not self._filled and seconds > 0:
            self._news.clear()
            await wait_at_most(self._news, seconds)
        batch: dict[TopicPartition, list[FetchedRecord]] = {}
        for tp, queue in list(self._filled.items()):
            try:
                records = self._fetcher.take(queue, most)
            except Exception as error:
                if not batch:
                    del self._filled[tp]
                    raise
                queue.waiting = error  # The others' records have to be returned first.
                break
            if queue.waiting is None:
                del self._filled[tp]
            if records:
                batch[tp] = records
                if most is not None and not (most := most - len(records)):
                    break
        return batch

    async def read_range(
        self, tp: TopicPartition, start: int, end: int, stalled_seconds: float = 15
    ) -> AsyncIterator[list[FetchedRecord]]:
        """Yield a partition's records between two offsets, in a list at least once a second."""
        self.read_from({tp: start})
        queue, moved_at = self._queues[tp], time.monotonic()
        # By position, not by records: markers and aborted records take up offsets too.
        while (position := queue.position) < end:
            records = (await self.fetch(1, RANGE_RECORDS)).get(tp, [])
            if queue.position == position and time.monotonic() - moved_at > stalled_seconds:
                raise Unreachable(f"Kafka sent nothing of {tp[0]}/{tp[1]} for {stalled_seconds} s")
            yield records if queue.position <= end else [record for record in records if record.offset < end]
            if queue.position > position:
                moved_at = time.monotonic()
            await asyncio.sleep(0)

    @property
    def positions(self) -> dict[TopicPartition, int]:
        """The next offsets to read. Unlike the records' offsets, they pass transaction markers and aborted records."""
        return {tp: queue.position for tp, queue in self._queues.items()}

    def known_end(self, tp: TopicPartition) -> int | None:
        """Return the last stable offset at the latest fetch. None until the broker has accepted our offset."""
        return self._queues[tp].end

    def answered_at(self, tp: TopicPartition) -> float | None:
        """Return when its leader last answered a fetch, by the monotonic clock."""
        return self._queues[tp].answered_at

    async def starts(self, tps: Iterable[TopicPartition]) -> dict[TopicPartition, int]:
        return dict(await self._consumer.beginning_offsets(_partitions(tps)))

    async def ends(self, tps: Iterable[TopicPartition]) -> dict[TopicPartition, int]:
        return dict(await self._consumer.end_offsets(_partitions(tps)))

    async def offsets_at(self, tps: list[TopicPartition], time_ms: int) -> dict[TopicPartition, int]:
        """Return the offset of each partition's first record from that time on, or else its end."""
        ends = await self.ends(tps)
        found = await self._consumer.offsets_for_times(dict.fromkeys(_partitions(tps), time_ms))
        return {tp: at.offset if (at := found[tp]) else ends[tp] for tp in tps}


def _partitions(tps: Iterable[TopicPartition]) -> list[aiokafka.TopicPartition]:
    return [aiokafka.TopicPartition(*tp) for tp in tps]


@asynccontextmanager
async def open_reader(
    connection: Connection, *, committed: bool = True, wait_ms: int = 500, linger_ms: int = 0
) -> AsyncIterator[Reader]:
    """Open a reader. `Fetcher` describes the two times."""
    consumer = AIOKafkaConsumer(
        **client_options(connection),
        isolation_level="read_committed" if committed else "read_uncommitted",
        enable_auto_commit=False,
    )
    async with connected(consumer, connection):
        fetcher = Fetcher(client_of(consumer), committed=committed, wait_ms=wait_ms, linger_ms=linger_ms)
        try:
            yield Reader(consumer, fetcher)
        finally:
            await fetcher.close()
