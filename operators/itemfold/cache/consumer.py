"""Follows the output topics into the database, each batch in one transaction with its offsets."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable, Container, Coroutine
from contextlib import suppress
from typing import Any

from itemfold.blobs.store import Blobs
from itemfold.cache.activity import ORPHAN_SECONDS
from itemfold.cache.activity_access import RECHECK_SECONDS, why_unreadable
from itemfold.cache.activity_buffer import ActivityBuffer
from itemfold.cache.archive.archive import Archive, ArchiveSettings
from itemfold.cache.archive.objects import Event, Position
from itemfold.cache.blob_gc import BlobCollector
from itemfold.cache.database import checkpoint, file_of, size_bytes
from itemfold.cache.history import Histories
from itemfold.cache.lag import Backlog, LagTracker
from itemfold.cache.missed_erasures import MissedErasures
from itemfold.cache.retention import AT_ONCE, remove_old
from itemfold.cache.store import Store
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import Admin, open_admin, retry_transient
from itemfold.kafka.client.failures import KafkaError, is_fatal
from itemfold.kafka.client.reading import FetchedRecord, OffsetsGone, Reader, TopicPartition, open_reader
from itemfold.kafka.client.retrying import Retries
from itemfold.kafka.client.topic_ids import TopicInfo
from itemfold.kafka.connection import Connection
from itemfold.kafka.topics import require_topics
from itemfold.observe.logs import log
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.decoding import CACHED_TOPICS, WITH_ACTIVITY, Unreadable, decode_event
from itemfold.wire.session_ids import requested_id

BATCH_RECORDS = 250
"""Requests wait while a batch is stored, so batches are small."""
POLL_MS = 500
LINGER_MS = 20
"""An operator's partitions commit on one beat, so this gathers their transactions into one batch."""
CHECK_SECONDS = 1
CHECKPOINT_SECONDS = 0.3
SILENCE_SECONDS = 5
"""How long Kafka may fail to answer before the cache stops vouching for what it has."""


class OtherDeployment(ItemfoldError):
    """Reading on would mix two deployments' conversations, and mark every open one incomplete."""


class CacheConsumer:
    def __init__(
        self,
        connection: Connection,
        database: sqlite3.Connection,
        lag: LagTracker,
        metrics: CacheMetrics,
        archive: ArchiveSettings,
        blobs: Blobs | None = None,
        buffer: ActivityBuffer | None = None,
    ) -> None:
        """Prepare to follow `items` and `identities` and, with a `buffer`, `activity` too whenever Kafka allows it."""
        self._buffer = buffer
        self._connection = connection
        self._database = database
        self._collector = BlobCollector(database, blobs, metrics, reads_activity=bool(buffer)) if blobs else None
        self._store = Store(database, self._collector)
        self.archive = Archive(database, self._store, archive, lag, metrics)
        self._missed = MissedErasures(connection, self.archive)
        self._lag = lag
        self._metrics = metrics
        self._names = {connection.topic(name): name for name in (WITH_ACTIVITY if buffer else CACHED_TOPICS)}
        self._topics: dict[str, TopicInfo] = {}
        self._stored: dict[TopicPartition, int] = {}
        self._catch_up_to: dict[TopicPartition, int | None] = {}
        """The partitions that are behind, each with the offset to reach, or None until its leader has named one."""
        self._once_current: set[TopicPartition] = set()
        """The partitions that this process has read to their end, and on which it has found no backlog since."""
        self._answered_at: dict[TopicPartition, float] = {}
        self._reported_lag: dict[TopicPartition, int] = {}
        self._before: dict[TopicPartition, int] = {}
        """Where the latest batch of each partition ended."""
        metrics.sessions.set_function(Histories(database).session_count)
        metrics.size_bytes.set_function(lambda: size_bytes(database))

    async def run(self, stop: asyncio.Event) -> None:
        """Follow until stopped. Raises only if Kafka forbids reading, or this database has never reached it."""
        await _first_to_end(
            self._keep_following(),
            self._keep_checkpointing(),
            self._keep_tidying(CHECK_SECONDS, self._collect_blobs),
            self._keep_tidying(CHECK_SECONDS, self._remove_old),
            self._keep_tidying(ORPHAN_SECONDS, self._delete_orphans),
            self.archive.keep_loading(),
            self.archive.keep_committing(stop),
        )

    async def _keep_checkpointing(self) -> None:
        path, erased_at = file_of(self._database), 0.0
        assert path
        while True:
            await asyncio.sleep(CHECKPOINT_SECONDS)
            await asyncio.to_thread(checkpoint, path)
            if time.monotonic() - erased_at > CHECK_SECONDS:
                erased_at = time.monotonic()
                self._store.erase_deleted_text()

    async def _keep_tidying(self, seconds: float, tidy: Callable[[], Awaitable[None]]) -> None:
        """Do a chore at intervals, while the cache has caught up. One that needs an absent archive is put off."""
        while True:
            await asyncio.sleep(seconds)
            if self._lag.is_current:
                with suppress(OSError):
                    await tidy()

    async def _collect_blobs(self) -> None:
        if self._collector:
            swept = {requested_id(session) for (session,) in self._database.execute("SELECT session FROM sweeps")}
            await self.archive.sessions.load(swept)  # A sweep has to see all that the folder's other owners use.
            await self._collector.collect()

    async def _remove_old(self) -> None:
        days = self.archive.settings.keep_days
        while days and self._lag.is_current and await remove_old(self.archive, days) == AT_ONCE:
            await asyncio.sleep(0)

    async def _delete_orphans(self) -> None:
        with self._database:
            self._store.forget_orphans()

    async def _keep_following(self) -> None:
        while True:
            async for attempt in Retries(self._may_go_on_after, CHECK_SECONDS):
                with attempt:
                    await self._connect_and_follow()

    def _may_go_on_after(self, error: Exception) -> bool:
        if isinstance(error, OtherDeployment) or not isinstance(error, ItemfoldError | KafkaError | OSError):
            return False
        cause = str(error) if isinstance(error, ItemfoldError) else f"Kafka: {error!r}"
        is_new = not self._database.execute("SELECT 1 FROM offsets").fetchone()
        may_do_without = is_fatal(error) and self._connection.topic("activity") in error.args
        if (is_new or is_fatal(error)) and not may_do_without:
            raise ItemfoldError(cause) from None
        self._lag.problem = "cut off from Kafka"
        log.warning("cut off from Kafka", cause=cause)
        return True

    async def _connect_and_follow(self) -> None:
        async with open_admin(self._connection) as admin:
            await self._choose_topics(admin)
            await retry_transient(lambda: require_topics(admin, self._names))
            self._topics = await retry_transient(lambda: admin.describe(self._names))
            if len(self._topics) < len(self._names):
                raise ItemfoldError("a topic was deleted")
            await self.archive.connect(self._names.values(), self._start_over)
            async with open_reader(self._connection, wait_ms=POLL_MS, linger_ms=LINGER_MS) as reader:
                try:
                    self._resume(reader)
                    watches = self._watch(admin), self._await_activity(admin), self.archive.must_rewind.wait()
                    await _first_to_end(self._consume(reader), self._missed.keep_checking(), *watches)
                finally:
                    self._lag.problem = "cut off from Kafka"  # Closing the clients can take a while.

    def _start_over(self) -> None:
        self._lag.start_over("reading the archive's catalog")
        self._once_current.clear()

    async def _choose_topics(self, admin: Admin) -> None:
        """Leave `activity` out while it cannot be read, and say so."""
        if not self._buffer:
            return
        self._buffer.lack = lack = await why_unreadable(self._connection, admin)
        self._names = {self._connection.topic(name): name for name in (CACHED_TOPICS if lack else WITH_ACTIVITY)}
        self._metrics.activity_unreadable.set(bool(lack))
        if self._collector:
            self._collector.reads_activity = not lack
        if lack:
            log.warning("no live feeds, and transcripts are made from items", fix=lack)

    async def _await_activity(self, admin: Admin) -> None:
        """Return once `activity`, having been left out, can be read."""
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            if self._buffer and self._buffer.lack and not await why_unreadable(self._connection, admin):
                return

    def _resume(self, reader: Reader) -> None:
        """Seek to the stored offsets, except where they belong to another topic of the same name."""
        partitions = [(topic, number) for topic, info in self._topics.items() for number in range(info.partitions)]
        self._lag.problem = "catching up with Kafka"
        self._lag.partitions = max(info.partitions for info in self._topics.values())
        self._lag.half_stored.clear()  # Catching up covers them.
        self._stored, self._catch_up_to = dict.fromkeys(partitions, 0), dict.fromkeys(partitions)
        self._answered_at = dict.fromkeys(partitions, time.monotonic())
        is_left_out = bool(self._buffer and self._buffer.lack)
        with self._database:
            for name, number, topic_id, offset in self._database.execute("SELECT * FROM offsets").fetchall():
                tp = self._connection.topic(name), number
                if tp[0] not in self._topics:
                    if not self._buffer:  # It once read `activity`, and has been told not to.
                        self._database.execute("DELETE FROM streams")
                elif self._topics[tp[0]].id == topic_id:
                    self._stored[tp] = offset
                elif f"/{tp[0]}/" not in topic_id and not self.archive.settings.forget_gaps:
                    raise OtherDeployment(
                        f"the state directory or the archive was made from another topic than {tp[0]}. Check --prefix, "
                        "--state-dir and --archive. To move them to this prefix, start once with --forget-gaps"
                    )
                else:
                    self.archive.local.note_gap(Position(name, number, topic_id, offset))
                    _warn_of_loss(tp, "the topic was recreated, or this is another cluster")
            self._database.execute("DELETE FROM offsets WHERE topic != 'activity' OR ?", (not is_left_out,))
            self._save(self._stored)
        self._missed.note_gaps()
        self._report_backlog()
        reader.read_from(self._stored)

    def _save(self, offsets: dict[TopicPartition, int]) -> None:
        rows = [(self._names[topic], p, self._topics[topic].id, offset) for (topic, p), offset in offsets.items()]
        self._database.executemany("INSERT OR REPLACE INTO offsets VALUES (?, ?, ?, ?)", rows)
        self._stored.update(offsets)

    async def _consume(self, reader: Reader) -> None:
        while True:
            try:
                batch = await reader.fetch(POLL_MS / 1000, BATCH_RECORDS)
            except OffsetsGone as error:
                await self._skip_to_start(reader, error.tps)
                continue
            moved = {tp: position for tp, position in reader.positions.items() if position != self._stored[tp]}
            sessions = self._commit(batch, moved) if moved else set()
            self._lag.announce(sessions | self._note_transactions(reader, batch, moved))
            self._report(reader, batch)
            if self._buffer:
                self._buffer.trim()
            await asyncio.sleep(0)  # With records at hand, nothing above lets a request in.

    async def _skip_to_start(self, reader: Reader, tps: list[TopicPartition]) -> None:
        self._catch_up_to |= dict.fromkeys(tps)
        self._lag.behind |= {number for _, number in tps}
        self._once_current.difference_update(tps)
        self._report_backlog()
        async with asyncio.timeout(SILENCE_SECONDS * 3):
            starts = await reader.starts(tps)
        with self._database:
            for tp, start in starts.items():
                name, topic_id = self._names[tp[0]], self._topics[tp[0]].id
                self.archive.local.note_gap(Position(name, tp[1], topic_id, self._stored[tp]))
                if self._stored[tp]:
                    _warn_of_loss(tp, "the stored offset is out of range")
                reader.seek(tp, start)
            self._save(starts)
        self._missed.note_gaps()
        if await self.archive.is_ahead_in_a_gap():
            self.archive.must_rewind.set()
            await asyncio.Future()  # Until the connection is closed.

    def _commit(self, batch: dict[TopicPartition, list[FetchedRecord]], offsets: dict[TopicPartition, int]) -> set[str]:
        """Store a batch with its offsets, and return the sessions that it changed."""
        sessions = set()
        with self._database, self.archive.sessions.admitting() as admit:
            for tp, records in batch.items():
                topic, stored = self._names[tp[0]], 0
                for record in records:
                    try:
                        event = decode_event(topic, record.value or b"")
                    except Unreadable:
                        self._skip(tp, record)
                        continue
                    if admit(event, Event(topic, tp[1], record.value or b""), record.offset):
                        self._store.apply(topic, event, tp[1])
                    if self._buffer and topic == "activity":
                        self._buffer.add(event)
                    sessions.add(event.session)
                    stored += 1
                self._metrics.events.labels(topic).inc(stored)
            self._save(offsets)
        return sessions

    def _note_transactions(
        self, reader: Reader, batch: dict[TopicPartition, list[FetchedRecord]], moved: dict[TopicPartition, int]
    ) -> set[str]:
        """Note which sessions have a half-stored transaction, and return those that are now whole.

        A transaction ends in a marker, which takes an offset. So one whose records have no gap after them may go on.
        """
        half_stored, whole = self._lag.half_stored, set[str]()
        for tp in [tp for tp in moved if self._names[tp[0]] == "items"]:
            records, following, open_sessions = batch.get(tp, []), moved[tp], set[str]()
            is_at_end = following >= (reader.known_end(tp) or 0)
            for record in () if is_at_end else reversed(records):
                if record.offset + 1 != following:
                    break
                open_sessions.add((record.key or b"").decode(errors="replace"))
                following = record.offset
            if not is_at_end and following == self._before.get(tp):
                open_sessions |= half_stored.get(tp, set())
            whole |= half_stored.pop(tp, set()) - open_sessions
            if open_sessions:
                half_stored[tp] = open_sessions
            self._before[tp] = moved[tp]
        return whole

    def _skip(self, tp: TopicPartition, record: FetchedRecord) -> None:
        log.warning("unreadable event", topic=tp[0], partition=tp[1], offset=record.offset)
        self._metrics.unreadable_events.inc()
        if record.key and self._names[tp[0]] == "items":
            self.archive.local.note_unreadable(requested_id(record.key.decode(errors="replace")), tp[1], record.offset)

    def _report(self, reader: Reader, batch: Container[TopicPartition]) -> None:
        now, silent = time.monotonic(), set()
        for tp, offset in self._stored.items():
            answered_at, end = reader.answered_at(tp), reader.known_end(tp)
            self._answered_at[tp] = now if tp in batch else max(self._answered_at[tp], answered_at or 0)
            if now - self._answered_at[tp] > SILENCE_SECONDS:
                silent.add(tp)
                self._catch_up_to[tp] = None
            elif tp in self._catch_up_to and answered_at and end is not None:
                self._catch_up_to[tp] = goal = end if (known := self._catch_up_to[tp]) is None else known
                if offset >= goal:
                    del self._catch_up_to[tp]
                    self._once_current.add(tp)
                else:
                    self._once_current.discard(tp)
            if self._reported_lag.get(tp) != (records := max(0, (end or 0) - offset)):
                self._metrics.lag.labels(self._names[tp[0]], tp[1]).set(records)
                self._reported_lag[tp] = records
        self._report_backlog()
        if len(silent) == len(self._stored):
            raise ItemfoldError("no partition's leader answers")
        lag, behind = self._lag, {number for _, number in self._catch_up_to}
        has_gained, lag.behind = bool(lag.behind - behind), behind
        if lag.problem and self._catch_up_to.keys() <= silent and not self._missed.is_checking:
            log.info("caught up", silent_partitions=sorted(behind))
            lag.caught_up()
        elif has_gained and not lag.problem:
            lag.caught_up()

    def _report_backlog(self) -> None:
        numbers = frozenset(number for _, number in self._catch_up_to.keys() - self._once_current)
        self._lag.backlog = Backlog(numbers, self._lag.partitions, self._missed.suspects)

    async def _watch(self, admin: Admin) -> None:
        """Raise when a topic changes. The reader would go on, and say nothing."""
        topics = self._topics
        while topics == self._topics:
            await asyncio.sleep(CHECK_SECONDS)
            with suppress(KafkaError):
                topics = await admin.describe(self._names)
        raise ItemfoldError("a topic was deleted, recreated or given more partitions")


def _warn_of_loss(tp: TopicPartition, cause: str) -> None:
    log.warning("events may be lost", topic=tp[0], partition=tp[1], cause=cause)


async def _first_to_end(*work: Coroutine[Any, Any, object]) -> None:
    """Run until one returns or raises, and cancel the rest."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
