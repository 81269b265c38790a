"""Following `items` and `identities` into the database, each batch in one transaction with its offsets."""

import asyncio
import sqlite3
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from itemfold.cache.database import size_bytes
from itemfold.cache.freshness import Freshness
from itemfold.cache.history import Histories
from itemfold.cache.store import CACHED_TOPICS, Store, Unreadable, decode_event
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import Admin, open_admin
from itemfold.kafka.client.failures import KafkaError, needs_a_person
from itemfold.kafka.client.reading import Fetched, OffsetsGone, Reader, Shard, open_reader
from itemfold.kafka.client.topic_ids import TopicShape
from itemfold.kafka.connection import Connection
from itemfold.kafka.topics import require_topics
from itemfold.observe.logs import log
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.events import ItemsRetracted

BATCH_RECORDS = 250
"""Requests wait while a batch is stored, so batches are small."""
POLL_MS = 100
CHECK_SECONDS = 1
SILENCE_SECONDS = 5
"""How long Kafka may fail to answer before the cache stops vouching for what it has."""


class Intake:
    def __init__(
        self, connection: Connection, database: sqlite3.Connection, freshness: Freshness, metrics: CacheMetrics
    ) -> None:
        self._connection = connection
        self._database = database
        self._store = Store(database)
        self._freshness = freshness
        self._metrics = metrics
        self._names = {connection.topic(name): name for name in CACHED_TOPICS}
        self._shapes: dict[str, TopicShape] = {}
        self._stored: dict[Shard, int] = {}
        self._goals: dict[Shard, int] = {}
        metrics.sessions.set_function(Histories(database).session_count)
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
            except (ItemfoldError, KafkaError, OSError) as error:
                cause = str(error) if isinstance(error, ItemfoldError) else f"Kafka: {error!r}"
                is_new = not self._database.execute("SELECT 1 FROM offsets").fetchone()
                if is_new or needs_a_person(error):
                    raise ItemfoldError(cause) from None
                self._freshness.problem = "cut off from Kafka"
                log.warning("cut off from Kafka", cause=cause)
                await asyncio.sleep(CHECK_SECONDS)

    async def _connect_and_follow(self) -> None:
        async with open_admin(self._connection) as admin:
            await require_topics(admin, self._names)
            self._shapes = await admin.shapes(self._names)
            if len(self._shapes) < len(self._names):
                raise ItemfoldError("a topic was deleted")
            async with open_reader(self._connection, wait_ms=POLL_MS) as reader:
                try:
                    await self._resume(reader)
                    await _first_to_end(self._consume(reader), self._watch(admin, reader))
                finally:
                    self._freshness.problem = "cut off from Kafka"  # Closing the clients can take a while.

    async def _resume(self, reader: Reader) -> None:
        """Seek to the stored offsets, except where they belong to another topic of the same name."""
        partitions = [(topic, number) for topic, shape in self._shapes.items() for number in range(shape.partitions)]
        self._freshness.replacing.clear()  # Catching up covers them.
        self._stored = await self._catch_up_from_start(reader, partitions)
        with self._database:
            for name, number, topic_id, offset in self._database.execute("SELECT * FROM offsets").fetchall():
                shard = self._connection.topic(name), number
                if self._shapes[shard[0]].id == topic_id:
                    self._stored[shard] = offset
                else:
                    self._lose(shard, "the topic was recreated, or this is another cluster")
            self._database.execute("DELETE FROM offsets")
            self._save(self._stored)
        reader.read_from(self._stored)

    async def _catch_up_from_start(self, reader: Reader, partitions: list[Shard]) -> dict[Shard, int]:
        """Count as behind until these partitions' present ends are stored. Returns their first offsets."""
        self._freshness.problem = "catching up with Kafka"
        async with asyncio.timeout(SILENCE_SECONDS * 3):
            self._goals = self._goals | await reader.ends(partitions)
            return await reader.starts(partitions)

    def _lose(self, shard: Shard, cause: str) -> None:
        log.warning("events may be lost", topic=shard[0], partition=shard[1], cause=cause)
        # What `identities` has lost shows by itself, as a missing mapping.
        if self._names[shard[0]] == "items":
            self._store.doubt_partition(shard[1])

    def _save(self, offsets: dict[Shard, int]) -> None:
        rows = [(self._names[topic], p, self._shapes[topic].id, offset) for (topic, p), offset in offsets.items()]
        self._database.executemany("INSERT OR REPLACE INTO offsets VALUES (?, ?, ?, ?)", rows)
        self._stored.update(offsets)

    async def _consume(self, reader: Reader) -> None:
        while True:
            try:
                batch = await reader.fetch(POLL_MS / 1000, BATCH_RECORDS)
            except OffsetsGone as error:
                await self._skip_to_start(reader, error.shards)
                continue
            # Positions, unlike records' offsets, pass the transaction markers.
            positions = {shard: await reader.position(shard) for shard in self._stored}
            sessions = self._commit(reader, batch, {p: at for p, at in positions.items() if at != self._stored[p]})
            self._report(reader, sessions)
            await asyncio.sleep(0)  # With records at hand, nothing above lets a request in.

    async def _skip_to_start(self, reader: Reader, partitions: list[Shard]) -> None:
        starts = await self._catch_up_from_start(reader, partitions)
        with self._database:
            for shard, start in starts.items():
                self._lose(shard, "the stored offset is out of range")
                reader.seek(shard, start)
            self._save(starts)

    def _commit(
        self,
        reader: Reader,
        batch: dict[Shard, list[Fetched]],
        offsets: dict[Shard, int],
    ) -> set[str]:
        """Store a batch with its offsets, and return the sessions that it changed."""
        sessions = set()
        with self._database:
            for shard, records in batch.items():
                topic, stored = self._names[shard[0]], 0
                for record in records:
                    try:
                        event = decode_event(topic, record.value or b"")
                    except Unreadable:
                        self._skip(shard, record)
                        continue
                    self._store.apply(topic, event, shard[1])
                    sessions.add(event.session)
                    stored += 1
                    if isinstance(event, ItemsRetracted) and event.reason == "replaced":
                        # The new items are in the same Kafka transaction, but may be in a later batch.
                        self._freshness.replacing[event.session] = (shard, reader.known_end(shard) or 0)
                self._metrics.events.labels(topic).inc(stored)
            self._save(offsets)
        return sessions

    def _skip(self, shard: Shard, record: Fetched) -> None:
        log.warning("unreadable event", topic=shard[0], partition=shard[1], offset=record.offset)
        self._metrics.unreadable_events.inc()
        if record.key and self._names[shard[0]] == "items":
            self._store.doubt_session(record.key.decode(errors="replace"))

    def _report(self, reader: Reader, sessions: set[str]) -> None:
        freshness, caught_up = self._freshness, True
        for session, (shard, end) in list(freshness.replacing.items()):
            if self._stored[shard] >= end:
                del freshness.replacing[session]
                sessions.add(session)
        freshness.announce(sessions)
        for shard, offset in self._stored.items():
            known_end = reader.known_end(shard)
            caught_up &= known_end is not None and offset >= self._goals[shard]
            lag = max(0, max(known_end or 0, self._goals[shard]) - offset)
            self._metrics.lag.labels(self._names[shard[0]], shard[1]).set(lag)
        if caught_up and freshness.problem:
            log.info("caught up")
            freshness.caught_up()

    async def _watch(self, admin: Admin, reader: Reader) -> None:
        """Raise when Kafka falls silent or a topic changes. The consumer would retry for ever, and say nothing."""
        shapes = self._shapes
        while shapes == self._shapes:
            await asyncio.sleep(CHECK_SECONDS)
            async with asyncio.timeout(SILENCE_SECONDS):
                shapes = await _shapes_from_any_broker(admin, list(self._names))
                if shapes == self._shapes:
                    await reader.ends(list(self._stored))
        raise ItemfoldError("a topic was deleted, recreated or given more partitions")


async def _shapes_from_any_broker(admin: Admin, topics: list[str]) -> dict[str, TopicShape]:
    while True:
        with suppress(KafkaError):
            return await admin.shapes(topics)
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
