"""Writing records in order, or in transactions."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import aiokafka
from aiokafka import AIOKafkaProducer, errors
from aiokafka.structs import OffsetAndMetadata

from itemfold.kafka.client.connecting import client_options, connected
from itemfold.kafka.client.internals.producing import Batch
from itemfold.kafka.client.reading import TopicPartition
from itemfold.kafka.connection import Connection
from itemfold.wire.session_ids import partition_hash

Headers = list[tuple[str, bytes]]


def partition_of(key: str, partitions: int) -> int:
    """Return the partition that Java's producer would choose."""
    return partition_hash(key) % partitions


class Batches:
    """One partition's records, in memory until they are sent."""

    __slots__ = ("_new", "all")

    def __init__(self, new: Callable[[], Batch]) -> None:
        self._new = new
        self.all = [new()]

    def add(self, key: bytes | None, value: bytes | None, timestamp_ms: int | None, headers: Headers) -> None:
        batch = self.all[-1]
        if batch.write(batch.count, timestamp_ms, key, value, headers) is None:
            self.all.append(batch := self._new())  # An empty batch takes a record of any size.
            batch.write(0, timestamp_ms, key, value, headers)
        batch.count += 1


class GroupOffset(NamedTuple):
    group: str
    tp: TopicPartition
    offset: int
    note: str


class Writer:
    """Writes batches to Kafka. After any failure it must be thrown away."""

    def __init__(self, producer: AIOKafkaProducer, *, lz4: bool) -> None:
        self._producer, self._lz4 = producer, lz4

    def batches(self) -> Batches:
        return Batches(partial(Batch, self._producer, lz4=self._lz4))

    async def send_in_order(self, tp: TopicPartition, batches: Batches, seconds_each: float) -> None:
        """Send a partition's batches.

        One batch is in flight at a time, so nothing can overtake a record that failed.
        """
        for batch in batches.all:
            async with asyncio.timeout(seconds_each):
                await (await self._send(tp, batch))

    async def commit(
        self, written: Mapping[TopicPartition, Batches], read: GroupOffset | None
    ) -> dict[TopicPartition, int]:
        """Commit the records and any group offset together. Return the offset after each partition's records."""
        try:
            await self._producer.begin_transaction()
            last = await self._send_all(written, read)
            await self._producer.commit_transaction()
        except AssertionError as error:
            raise errors.IllegalStateError("aiokafka's transaction state is broken") from error
        return {tp: sent.result().offset + written[tp].all[-1].count for tp, sent in last.items()}

    async def _send_all(
        self, written: Mapping[TopicPartition, Batches], read: GroupOffset | None
    ) -> dict[TopicPartition, asyncio.Future[Any]]:
        deliveries: list[asyncio.Future[Any]] = []
        last = {}
        try:
            # A batch for every partition comes first, so that one request adds them all to the transaction.
            for batches in zip_longest(*(each.all for each in written.values())):
                for tp, batch in zip(written, batches, strict=True):
                    if batch is not None:
                        last[tp] = await self._send(tp, batch)
                        deliveries.append(last[tp])
            if read:
                offsets = {aiokafka.TopicPartition(*read.tp): OffsetAndMetadata(read.offset, read.note)}
                deliveries.append(asyncio.create_task(self._producer.send_offsets_to_transaction(offsets, read.group)))
            # aiokafka would commit a transaction in which a send has failed.
            await asyncio.gather(*deliveries)
        finally:
            for delivery in deliveries:
                if not delivery.cancel() and not delivery.cancelled():
                    delivery.exception()
        return last

    async def _send(self, tp: TopicPartition, batch: Batch) -> asyncio.Future[Any]:
        delivery: asyncio.Future[Any] = await self._producer.send_batch(batch.finished(), tp[0], partition=tp[1])
        return delivery


@asynccontextmanager
async def open_writer(
    connection: Connection, compression: str | None, batch_bytes: int, transactional_id: str | None = None
) -> AsyncIterator[Writer]:
    """Open a writer. With a transactional id, opening it fences every earlier writer that had that id."""
    producer = AIOKafkaProducer(
        **client_options(connection),
        enable_idempotence=True,
        transactional_id=transactional_id,
        compression_type=None if compression == "lz4" else compression,
        max_batch_size=batch_bytes,
        retry_backoff_ms=50,
    )
    async with connected(producer, connection):
        yield Writer(producer, lz4=compression == "lz4")
