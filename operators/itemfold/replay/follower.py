"""Following `items` and `identities` into the database, each batch in one transaction with its offsets."""

import asyncio
import sqlite3
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient

from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection, connected
from itemfold.kafka.topic_ids import TopicShape, topic_shapes
from itemfold.kafka.topics import admin_client, require_topics
from itemfold.observe.logs import log
from itemfold.observe.metrics import CacheMetrics
from itemfold.replay.database import size_bytes
from itemfold.replay.history import Reader
from itemfold.replay.progress import Progress
from itemfold.replay.store import CACHED_TOPICS, Store, Unreadable, decode_event
from itemfold.wire.events import ItemsRetracted

BATCH_RECORDS = 250
"""Requests wait while a batch is stored, so batches are small."""
POLL_MS = 100
CHECK_SECONDS = 1
SILENCE_SECONDS = 5
"""How long Kafka may fail to answer before the cache stops vouching for what it has."""


class Follower:
    def __init__(
        self, connection: Connection, database: sqlite3.Connection, progress: Progress, metrics: CacheMetrics
    ) -> None:
        self._connection = connection
        self._database = database
        self._store = Store(database)
        self._progress = progress
        self._metrics = metrics
        self._names = {connection.topic(name): name for name in CACHED_TOPICS}
        self._shapes: dict[str, TopicShape] = {}
        self._stored: dict[TopicPartition, int] = {}
        self._goals: dict[TopicPartition, int] = {}
        metrics.sessions.set_function(Reader(database).session_count)
        metrics.size_bytes.set_function(lambda: size_bytes(database))

    async def run(self, stop: asyncio.Event) -> None:
        """Follow until stopped. Raises only if Kafka forbids reading, or this database has never reached it."""
        await _first_to_end(self._keep_following(), self._keep_erasing(), stop.wait())

    async def _keep_erasing(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            self._store.erase_deleted_text()

    async def _keep_following(self) -> None:
        while True:
            try:
                await self._connect_and_follow()
            except (ItemfoldError, errors.KafkaError, OSError) as error:
                cause = str(error) if isinstance(error, ItemfoldError) else f"Kafka: {error!r}"
                is_new = not self._database.execute("SELECT 1 FROM offsets").fetchone()
                if is_new or isinstance(error, errors.TopicAuthorizationFailedError):
                    raise ItemfoldError(cause) from None
                self._progress.problem = "cut off from Kafka"
                log.warning("cut off from Kafka", cause=cause)
                await asyncio.sleep(CHECK_SECONDS)

    async def _connect_and_follow(self) -> None:
        async with admin_client(self._connection) as admin:
            await require_topics(admin, self._names)
            self._shapes = await topic_shapes(admin, self._names)
            if len(self._shapes) < len(self._names):
                raise ItemfoldError("a topic was deleted")
            consumer = AIOKafkaConsumer(
                **self._connection.client_options(),
                isolation_level="read_committed",
                enable_auto_commit=False,
                auto_offset_reset="none",
                fetch_max_wait_ms=POLL_MS,
            )
            async with connected(consumer, self._connection):
                try:
                    await self._resume(consumer)
                    await _first_to_end(self._consume(consumer), self._watch(admin, consumer))
                finally:
                    self._progress.problem = "cut off from Kafka"  # Closing the clients can take a while.

    async def _resume(self, consumer: AIOKafkaConsumer) -> None:
        """Seek to the stored offsets, except where they belong to another topic of the same name."""
        partitions = [
            TopicPartition(topic, p) for topic, shape in self._shapes.items() for p in range(shape.partitions)
        ]
        self._progress.replacing.clear()  # Catching up covers them.
        consumer.assign(partitions)
        consumer.pause(*partitions)
        self._stored = await self._catch_up_from_start(consumer, partitions)
        with self._database:
            for name, number, topic_id, offset in self._database.execute("SELECT * FROM offsets").fetchall():
                partition = TopicPartition(self._connection.topic(name), number)
                if self._shapes[partition.topic].id == topic_id:
                    self._stored[partition] = offset
                else:
                    self._lose(partition, "the topic was recreated, or this is another cluster")
            self._database.execute("DELETE FROM offsets")
            self._save(self._stored)
        for partition, offset in self._stored.items():
            consumer.seek(partition, offset)
        consumer.resume(*partitions)

    async def _catch_up_from_start(
        self, consumer: AIOKafkaConsumer, partitions: list[TopicPartition]
    ) -> dict[TopicPartition, int]:
        """Count as behind until these partitions' present ends are stored. Returns their first offsets."""
        self._progress.problem = "catching up with Kafka"
        async with asyncio.timeout(SILENCE_SECONDS * 3):
            self._goals = self._goals | await consumer.end_offsets(partitions)
            return dict(await consumer.beginning_offsets(partitions))

    def _lose(self, partition: TopicPartition, cause: str) -> None:
        log.warning("events may be lost", topic=partition.topic, partition=partition.partition, cause=cause)
        # What `identities` has lost shows by itself, as a missing mapping.
        if self._names[partition.topic] == "items":
            self._store.doubt_partition(partition.partition)

    def _save(self, offsets: dict[TopicPartition, int]) -> None:
        rows = [(self._names[topic], p, self._shapes[topic].id, offset) for (topic, p), offset in offsets.items()]
        self._database.executemany("INSERT OR REPLACE INTO offsets VALUES (?, ?, ?, ?)", rows)
        self._stored.update(offsets)

    async def _consume(self, consumer: AIOKafkaConsumer) -> None:
        while True:
            try:
                batch = await consumer.getmany(timeout_ms=POLL_MS, max_records=BATCH_RECORDS)
            except errors.OffsetOutOfRangeError as error:
                await self._skip_to_start(consumer, list(error.args[0]))
                continue
            # Positions, unlike records' offsets, pass the transaction markers.
            positions = {partition: await consumer.position(partition) for partition in self._stored}
            sessions = self._commit(consumer, batch, {p: at for p, at in positions.items() if at != self._stored[p]})
            self._report(consumer, sessions)
            await asyncio.sleep(0)  # With records at hand, nothing above lets a request in.

    async def _skip_to_start(self, consumer: AIOKafkaConsumer, partitions: list[TopicPartition]) -> None:
        starts = await self._catch_up_from_start(consumer, partitions)
        with self._database:
            for partition, start in starts.items():
                self._lose(partition, "the stored offset is out of range")
                consumer.seek(partition, start)
            self._save(starts)

    def _commit(
        self,
        consumer: AIOKafkaConsumer,
        batch: dict[TopicPartition, list[ConsumerRecord]],
        offsets: dict[TopicPartition, int],
    ) -> set[str]:
        """Store a batch with its offsets, and return the sessions that it changed."""
        sessions = set()
        with self._database:
            for partition, records in batch.items():
                topic, stored = self._names[partition.topic], 0
                for record in records:
                    try:
                        event = decode_event(topic, record.value or b"")
                    except Unreadable:
                        self._skip(record)
                        continue
                    self._store.apply(topic, event, record.partition)
                    sessions.add(event.session)
                    stored += 1
                    if isinstance(event, ItemsRetracted) and event.reason == "replaced":
                        # The new items are in the same Kafka transaction, but may be in a later batch.
                        self._progress.replacing[event.session] = (partition, consumer.last_stable_offset(partition))
                self._metrics.events.labels(topic).inc(stored)
            self._save(offsets)
        return sessions

    def _skip(self, record: ConsumerRecord) -> None:
        log.warning("unreadable event", topic=record.topic, partition=record.partition, offset=record.offset)
        self._metrics.unreadable_events.inc()
        if record.key and self._names[record.topic] == "items":
            self._store.doubt_session(record.key.decode(errors="replace"))

    def _report(self, consumer: AIOKafkaConsumer, sessions: set[str]) -> None:
        progress, caught_up = self._progress, True
        for session, (partition, end) in list(progress.replacing.items()):
            if self._stored[partition] >= end:
                del progress.replacing[session]
                sessions.add(session)
        progress.announce(sessions)
        for partition, offset in self._stored.items():
            end = consumer.last_stable_offset(partition)  # None until the broker has accepted our offset.
            caught_up &= end is not None and offset >= self._goals[partition]
            lag = max(0, max(end or 0, self._goals[partition]) - offset)
            self._metrics.lag.labels(self._names[partition.topic], partition.partition).set(lag)
        if caught_up and progress.problem:
            log.info("caught up")
            progress.caught_up()

    async def _watch(self, admin: AIOKafkaAdminClient, consumer: AIOKafkaConsumer) -> None:
        """Raise when Kafka falls silent or a topic changes. The consumer would retry for ever, and say nothing."""
        shapes = self._shapes
        while shapes == self._shapes:
            await asyncio.sleep(CHECK_SECONDS)
            async with asyncio.timeout(SILENCE_SECONDS):
                shapes = await _shapes_from_any_broker(admin, list(self._names))
                if shapes == self._shapes:
                    await consumer.end_offsets(list(self._stored))
        raise ItemfoldError("a topic was deleted, recreated or given more partitions")


async def _shapes_from_any_broker(admin: AIOKafkaAdminClient, topics: list[str]) -> dict[str, TopicShape]:
    while True:
        with suppress(errors.KafkaError):
            return await topic_shapes(admin, topics)
        await asyncio.sleep(POLL_MS / 1000)


async def _first_to_end(*work: Coroutine[Any, Any, object]) -> None:
    """Run until one returns or raises, and cancel the rest."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
