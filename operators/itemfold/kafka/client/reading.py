"""Reading partitions from offsets that the caller keeps. A reader joins no group, and commits nothing."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

from aiokafka import AIOKafkaConsumer, TopicPartition, errors

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.connecting import client_options, connected
from itemfold.kafka.client.internals.consuming import answered_at
from itemfold.kafka.connection import Connection

Shard = tuple[str, int]
"""A topic, and one of its partitions."""


class Fetched(Protocol):
    offset: int
    timestamp: int | None
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


class OffsetsGone(ItemfoldError):
    def __init__(self, shards: list[Shard]) -> None:
        super().__init__(f"an offset of {shards[0][0]} is out of range")
        self.shards = shards


class Reader:
    """It holds at most one fetch for each partition, and never moves past records by itself."""

    def __init__(self, consumer: AIOKafkaConsumer) -> None:
        self._consumer = consumer

    def read_from(self, offsets: Mapping[Shard, int]) -> None:
        self._consumer.assign(_partitions(offsets))
        for shard, offset in offsets.items():
            self.seek(shard, offset)

    def seek(self, shard: Shard, offset: int) -> None:
        self._consumer.seek(TopicPartition(*shard), offset)

    async def fetch(self, seconds: float, most: int | None = None) -> dict[Shard, list[Fetched]]:
        """Raises OffsetsGone."""
        try:
            fetched: dict[Shard, list[Fetched]] = await self._consumer.getmany(
                timeout_ms=seconds * 1000, max_records=most
            )
        except errors.OffsetOutOfRangeError as error:
            raise OffsetsGone(list(error.args[0])) from None
        return fetched

    async def position(self, shard: Shard) -> int:
        """Unlike the records' offsets, it passes transaction markers and aborted records."""
        return int(await self._consumer.position(TopicPartition(*shard)))

    def known_end(self, shard: Shard) -> int | None:
        """The last stable offset at the latest fetch. None until the broker has accepted our offset."""
        end: int | None = self._consumer.last_stable_offset(TopicPartition(*shard))
        return end

    def answered_at(self, shard: Shard) -> float | None:
        """When its leader last answered a fetch, by the monotonic clock."""
        return answered_at(self._consumer).get(shard)

    async def starts(self, shards: Iterable[Shard]) -> dict[Shard, int]:
        return dict(await self._consumer.beginning_offsets(_partitions(shards)))

    async def ends(self, shards: Iterable[Shard]) -> dict[Shard, int]:
        return dict(await self._consumer.end_offsets(_partitions(shards)))

    async def offsets_at(self, shards: list[Shard], time_ms: int) -> dict[Shard, int]:
        """Of each one's first record from that time on, or else its end."""
        ends = await self.ends(shards)
        found = await self._consumer.offsets_for_times(dict.fromkeys(_partitions(shards), time_ms))
        return {shard: at.offset if (at := found[shard]) else ends[shard] for shard in shards}


def _partitions(shards: Iterable[Shard]) -> list[TopicPartition]:
    return [TopicPartition(*shard) for shard in shards]


@asynccontextmanager
async def open_reader(connection: Connection, *, committed: bool = True, wait_ms: int = 500) -> AsyncIterator[Reader]:
    """`wait_ms` is how long a broker may keep a fetch that has nothing to return."""
    consumer = AIOKafkaConsumer(
        **client_options(connection),
        isolation_level="read_committed" if committed else "read_uncommitted",
        auto_offset_reset="none",
        enable_auto_commit=False,
        fetch_max_wait_ms=wait_ms,
        consumer_timeout_ms=1000,
    )
    async with connected(consumer, connection):
        yield Reader(consumer)
