"""One partition's transactional producer. Starting it fences the partition's previous owner."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import zip_longest
from typing import Any
from urllib.parse import quote

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.structs import OffsetAndMetadata

from itemfold.kafka.config import OperatorConfig
from itemfold.kafka.connection import connected
from itemfold.kafka.headers import Headers, cloudevent_headers
from itemfold.kafka.shortcuts import Batch
from itemfold.kafka.topics import RAW, STATE, Layout
from itemfold.state.format import Changes
from itemfold.wire.events import Event, Topic
from itemfold.wire.jsontext import encode

COMMIT_SECONDS = 30
BATCH_BYTES = 512 * 1024
PARTITION_COUNT_NOTE = "partitions="
"""Starts the metadata of each group offset, so that any instance can tell that the count has changed."""


class Transactions:
    """Collects outputs in memory, and sends nothing until `commit`. After any failure it must be thrown away."""

    def __init__(self, producer: AIOKafkaProducer, config: OperatorConfig, layout: Layout, partition: int) -> None:
        self.size_bytes = 0
        self._producer, self._config, self._layout, self._partition = producer, config, layout, partition
        self._batches: dict[str, list[Batch]] = {}
        self._source = f"/itemfold/{quote(config.settings.namespace, safe='')}" if config.cloudevents else None

    def add(self, events: Sequence[tuple[Topic, Event]], timestamp_ms: int, headers: Headers) -> None:
        for topic, event in events:
            all_headers = headers + cloudevent_headers(self._source, topic, event) if self._source else headers
            self._append(
                topic, event.session.encode() if event.session else None, encode(event), timestamp_ms, all_headers
            )

    def _append(self, topic: str, key: bytes | None, value: bytes | None, timestamp_ms: int, headers: Headers) -> None:
        self.size_bytes += len(value) if value else 0
        batches = self._batches.get(topic)
        if not batches or (batch := batches[-1]).write(batch.count, timestamp_ms, key, value, headers) is None:
            batch = Batch(self._producer.create_batch())
            batch.write(0, timestamp_ms, key, value, headers)
            self._batches.setdefault(topic, []).append(batch)
        batch.count += 1

    async def commit(self, changes: Changes, next_offset: int) -> int:
        """Commit the outputs, the state changes and the input offset together. Return the state's next offset."""
        now_ms = int(time.time() * 1000)
        for key, value in changes.items():
            self._append(STATE, key, value, now_ms, [])
        try:
            # aiokafka retries for ever.
            async with asyncio.timeout(COMMIT_SECONDS):
                return await self._commit(next_offset)
        except AssertionError as error:
            raise errors.IllegalStateError("aiokafka's transaction state is broken") from error
        finally:
            self._batches, self.size_bytes = {}, 0

    async def _commit(self, next_offset: int) -> int:
        producer, topic = self._producer, self._config.connection.topic
        await producer.begin_transaction()
        deliveries: list[asyncio.Future[Any]] = []
        try:
            # A batch for every topic comes first, so that one request adds them all to the transaction.
            for batches in zip_longest(*self._batches.values()):
                for name, batch in zip(self._batches, batches, strict=True):
                    if batch is not None:
                        sent = await producer.send_batch(batch.finished(), topic(name), partition=self._partition)
                        deliveries.append(sent)
                        if name == STATE:
                            last_state = sent
            offset = OffsetAndMetadata(next_offset, f"{PARTITION_COUNT_NOTE}{self._layout.partitions}")
            offsets = {TopicPartition(topic(RAW), self._partition): offset}
            deliveries.append(asyncio.create_task(producer.send_offsets_to_transaction(offsets, self._config.group_id)))
            # aiokafka would commit a transaction in which a send has failed.
            await asyncio.gather(*deliveries)
        finally:
            for delivery in deliveries:
                if not delivery.cancel() and not delivery.cancelled():
                    delivery.exception()
        await producer.commit_transaction()
        return int(last_state.result().offset + self._batches[STATE][-1].count)


@asynccontextmanager
async def transactions(config: OperatorConfig, layout: Layout, partition: int) -> AsyncIterator[Transactions]:
    producer = AIOKafkaProducer(
        **config.connection.client_options(),
        transactional_id=config.transactional_id(partition),
        compression_type=config.compression,
        max_batch_size=min(BATCH_BYTES, layout.max_message_bytes // 2),
        retry_backoff_ms=50,
    )
    async with connected(producer, config.connection):
        yield Transactions(producer, config, layout, partition)


def was_fenced(error: BaseException) -> bool:
    return isinstance(error, errors.ProducerFenced | errors.InvalidProducerEpoch)
