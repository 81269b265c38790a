"""Sending the spool to Kafka with a task for each partition, so that none holds up another."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

import uvloop

from itemfold.capture.markers import CLOSING_MESSAGE, loss_marker, too_large_marker
from itemfold.capture.spooling.spool import Spool
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.failures import is_invalid_timestamp, is_too_large
from itemfold.kafka.client.retrying import Retries
from itemfold.kafka.connection import Connection
from itemfold.kafka.raw_topic import RawTopic, raw_topic
from itemfold.wire.records import Record
from itemfold.wire.session_ids import partition_hash

log = logging.getLogger("itemfold")

BATCH_BYTES = 256 * 1024
SEND_SECONDS = 15
SCAN_SECONDS = 1.0
"""How often to look for what other processes have left."""
LOCK_POLL_SECONDS = 0.01
IN_FLIGHT_SECONDS = 0.4
"""How long a sender that stops or reconnects waits for the batches that it has begun."""
LONGEST_RETRY_SECONDS = 5.0
REPEAT_WARNING_SECONDS = 60
OLDEST_TIMESTAMP_MS = 24 * 3_600_000
_LOSSES = -1
"""Stands for a partition's number, as the key of the task that reports losses."""


class Reconnect(Exception):
    """A write has failed, and the next attempt knows what to do about it."""


class BatchSender:
    """Sends batches and removes them. A crash between the two sends one again, and the operator drops it."""

    def __init__(self, spool: Spool, connection: Connection, compression: str | None) -> None:
        self._spool, self._connection, self._compression = spool, connection, compression
        self.is_failing = False
        """Whether the latest attempt to connect or to write has failed."""
        self._warned_at = -math.inf
        self._topic: RawTopic | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._failures: list[Exception] = []
        self._failed = asyncio.Event()
        self._suspects: set[tuple[int, int]] = set()
        """The file and position of each record in a batch that Kafka refused. These are sent one at a time."""
        self._refused: set[tuple[int, int]] = set()
        self._restamp = False
        self._main: asyncio.Task[None] | None = None

    def run(self, is_stopped: Callable[[], bool]) -> None:
        """Send until another thread calls `stop`. `is_stopped` tells of a call that came before this one."""
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner, suppress(asyncio.CancelledError):
            self._main = runner.get_loop().create_task(self._keep_sending())
            if not is_stopped():
                runner.get_loop().run_until_complete(self._main)

    def stop(self) -> None:
        self._call(lambda: self._main and self._main.cancel())

    def wake(self, sessions: set[str]) -> None:
        """Start to send the partitions of these sessions, unless that is under way. Any thread may call it."""
        if topic := self._topic:
            self._call(lambda: self._start(topic, {partition_hash(session) % topic.partitions for session in sessions}))

    def _call(self, function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            if self._main:
                self._main.get_loop().call_soon_threadsafe(function)

    async def _keep_sending(self) -> None:
        """Send until cancelled, through any outage. The records are safe, and each new producer starts afresh."""
        async for attempt in Retries(self._note_failure, LONGEST_RETRY_SECONDS):
            with attempt:
                await self.send(until_empty=False)

    async def send(self, *, until_empty: bool) -> None:
        """Send what is in the spool, or raise what stands in the way."""
        while True:
            with suppress(Reconnect):
                return await self._connect_and_send(until_empty=until_empty)

    async def _connect_and_send(self, *, until_empty: bool) -> None:
        async with raw_topic(self._connection, self._compression) as topic:
            self._spool.use_partitions(topic.partitions)
            self._topic, self._failures, self._failed = topic, [], asyncio.Event()
            try:
                await self._scan(topic, until_empty=until_empty)
            finally:
                self._topic = None
                if self._tasks:  # What is in flight would otherwise be sent twice.
                    await asyncio.wait(self._tasks.values(), timeout=IN_FLIGHT_SECONDS)
                for task in self._tasks.values():
                    task.cancel()
                await asyncio.gather(*self._tasks.values(), return_exceptions=True)
                self._tasks.clear()
            if self._failures:
                raise self._failures[0]

    async def _scan(self, topic: RawTopic, *, until_empty: bool) -> None:
        while not self._failures:
            self._start(topic, self._spool.waiting_partitions() | ({_LOSSES} if self._spool.losses.owners() else set()))
            if until_empty:
                if self._tasks:
                    await asyncio.wait(self._tasks.values())
                return
            self._spool.scrub()
            self._spool.tidy()
            with suppress(TimeoutError):
                async with asyncio.timeout(SCAN_SECONDS):
                    await self._failed.wait()

    def _start(self, topic: RawTopic, partitions: set[int]) -> None:
        for partition in partitions - self._tasks.keys() if topic is self._topic else ():
            self._tasks[partition] = asyncio.create_task(self._work_on(topic, partition))

    async def _work_on(self, topic: RawTopic, partition: int) -> None:
        try:
            await (self._send_losses(topic) if partition == _LOSSES else self._send_partition(topic, partition))
        except Exception as error:
            self._failures.append(error)
            self._failed.set()
        finally:
            del self._tasks[partition]

    async def _send_partition(self, topic: RawTopic, partition: int) -> None:
        while self._topic:
            with self._spool.sending(partition) as allowed:
                while allowed and self._topic:
                    if not await self.send_batch(topic, partition):
                        return
            if not self._spool.head(partition, 1):
                return
            await asyncio.sleep(LOCK_POLL_SECONDS)

    async def send_batch(self, topic: RawTopic, partition: int) -> bool:
        """Send a partition's oldest records, and return whether it had any."""
        if not (found := self._spool.head(partition, BATCH_BYTES)):
            return False
        queue, records = found
        # A closed session forgets its sequences, so what came before the close must never be sent again after it.
        together = takewhile(
            lambda r: r.value != CLOSING_MESSAGE and (id(queue), r.offset) not in self._suspects, records
        )
        batch = {(id(queue), record.offset): record for record in list(together) or records[:1]}
        try:
            await topic.send_to(partition, [self._as_sent(*each) for each in batch.items()], SEND_SECONDS)
        except Exception as error:
            if self._adapt_to(error, batch):
                raise Reconnect from None
            raise
        queue.remove(partition, max(batch)[1])
        self._suspects.difference_update(batch)
        self._refused.difference_update(batch)
        if self._warned_at > -math.inf:
            log.info("Kafka is taking events again")
        self.is_failing, self._warned_at = False, -math.inf
        return True

    def _adapt_to(self, failure: Exception, batch: dict[tuple[int, int], Record]) -> bool:
        """Change how the batch goes next time, and return whether that can help."""
        if is_invalid_timestamp(failure) and not self._restamp:
            self._restamp = True
        elif is_too_large(failure) and len(batch) > 1:
            self._suspects.update(batch)
        elif is_too_large(failure) and self._refused.isdisjoint(batch):
            (record,) = batch.values()
            advice = "Raise the topic's max.message.bytes, or lower --max-record-bytes"
            log.error("DROPPING a record of session %r that Kafka refuses as too large. %s", record.session, advice)
            self._refused.update(batch)
            self._spool.newest().void_marks(record.session or "")
        else:
            return False
        return True

    def _as_sent(self, key: tuple[int, int], record: Record) -> Record:
        # Kafka deletes by timestamp, so a record that waited for long is stamped as it is sent.
        if self._restamp or (record.timestamp_ms or 0) < time.time() * 1000 - OLDEST_TIMESTAMP_MS:
            record.timestamp_ms = None
        if key in self._refused:
            record.value = too_large_marker(record.value or b"")
        return record

    async def _send_losses(self, topic: RawTopic) -> None:
        """Report the losses for which the spool had no room. These markers may overtake the spool's records."""
        for owner in self._spool.losses.owners():
            await topic.send([owner.record(loss_marker(None, "could not be stored"))])
            self._spool.losses.forget(owner)

    def _note_failure(self, error: Exception) -> bool:
        if self._main and self._main.cancelling():  # The client can turn a cancellation into an error of its own.
            raise asyncio.CancelledError
        self._spool.scrub()
        self.is_failing = True
        if time.monotonic() - self._warned_at > REPEAT_WARNING_SECONDS:
            self._warned_at = time.monotonic()
            cause = error if isinstance(error, ItemfoldError) else type(error).__name__
            log.warning("events are waiting in %s: %s", self._spool.folder, cause)
        return True
