"""Reading partitions from offsets that the caller keeps. A reader joins no group, and commits nothing."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

import aiokafka
from aiokafka import AIOKafkaConsumer, errors

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.connecting import client_options, connected
from itemfold.kafka.client.internals.consuming import answered_at
from itemfold.kafka.connection import Connection

TopicPartition = tuple[str, int]
"""A topic, and one of its partitions."""


class FetchedRecord(Protocol):
    offset: int
    timestamp: int | None
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


class OffsetsGone(ItemfoldError):
    def __init__(self, tps: list[TopicPartition]) -> None:
        super().__init__(f"an offset of {tps[0][0]} is out of range")
        self.tps = tps


class Reader:
    """Reads partitions. It holds at most one fetch for each, and never moves past records by itself."""

    def __init__(self, consumer: AIOKafkaConsumer) -> None:
        self._consumer = consumer

    def read_from(self, offsets: Mapping[TopicPartition, int]) -> None:
        self._consumer.assign(_partitions(offsets))
        for tp, offset in offsets.items():
            self.seek(tp, offset)

    def seek(self, tp: TopicPartition, offset: int) -> None:
        self._consumer.seek(aiokafka.TopicPartition(*tp), offset)

    async def fetch(self, seconds: float, most: int | None = None) -> dict[TopicPartition, list[FetchedRecord]]:
        """Return the records that come within this time, or raise OffsetsGone."""
        try:
            fetched: dict[TopicPartition, list[FetchedRecord]] = await self._consumer.getmany(
                timeout_ms=seconds * 1000, max_records=most
            )
        except errors.OffsetOutOfRangeError as error:
            raise OffsetsGone(list(error.args[0])) from None
        return fetched

    async def position(self, tp: TopicPartition) -> int:
        """Return the next offset to read.

        Unlike the records' offsets, it passes transaction markers and aborted records.
        """
        return int(await self._consumer.position(aiokafka.TopicPartition(*tp)))

    def known_end(self, tp: TopicPartition) -> int | None:
        """Return the last stable offset at the latest fetch. None until the broker has accepted our offset."""
        end: int | None = self._consumer.last_stable_offset(aiokafka.TopicPartition(*tp))
        return end

    def answered_at(self, tp: TopicPartition) -> float | None:
        """Return when its leader last answered a fetch, by the monotonic clock."""
        return answered_at(self._consumer).get(tp)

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
async def open_reader(connection: Connection, *, committed: bool = True, wait_ms: int = 500) -> AsyncIterator[Reader]:
    """Open a reader. `wait_ms` is how long a broker may keep a fetch that has nothing to return."""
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
