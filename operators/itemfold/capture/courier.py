"""Carrying the spool to Kafka, in a thread of its own, for as long as it takes."""

import asyncio
import logging
import math
import threading
import time
from contextlib import suppress
from itertools import takewhile

import uvloop

from itemfold.capture.spool import Spool
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.kafka.raw_topic import RawTopic, raw_topic
from itemfold.wire.codex import methods
from itemfold.wire.jsontext import encode
from itemfold.wire.records import Record

log = logging.getLogger("itemfold")

CLOSING_MESSAGE = encode({"method": methods.SESSION_CLOSED, "params": {}})

ROUND_BYTES = 256 * 1024
LINGER_SECONDS = 0.005
IDLE_SECONDS = 1.0
"""How often to look for what other processes have left."""
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 5.0
REPEAT_WARNING_SECONDS = 60
OLDEST_TIMESTAMP_MS = 24 * 3_600_000


async def send_round(spool: Spool, topic: RawTopic) -> bool:
    """Send the head of the spool, and return whether this process had any to send.

    A crash between the send and the removal sends the records again, and the operator knows them by sequence.
    """
    with spool.sending() as allowed:
        if not allowed or not (records := spool.head(ROUND_BYTES)):
            return False
        # A closed session forgets its sequences, so what came before the close must never be sent again after it.
        records = list(takewhile(lambda record: record.value != CLOSING_MESSAGE, records)) or records[:1]
        await topic.send(map(_within_retention, records))
        spool.remove_through(records[-1])
    return True


def _within_retention(record: Record) -> Record:
    """Kafka deletes by timestamp, so a record that waited for long is stamped as it is sent."""
    if (record.timestamp_ms or 0) < time.time() * 1000 - OLDEST_TIMESTAMP_MS:
        record.timestamp_ms = None
    return record


async def drain(spool: Spool, connection: Connection) -> None:
    """Empty the spool, or raise what stands in the way."""
    async with raw_topic(connection) as topic:
        while not spool.is_empty():
            if not await send_round(spool, topic):
                await asyncio.sleep(LINGER_SECONDS)


class Courier:
    """No method waits for Kafka."""

    def __init__(self, spool: Spool, connection: Connection) -> None:
        self._spool = spool
        self._connection = connection
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._warned_at = -math.inf
        self._news = asyncio.Event()
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()
        self._task = self._loop.create_task(self._carry_for_ever())
        self._thread = threading.Thread(target=self._run, name="itemfold-courier", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if not self._news.is_set():
            self._loop.call_soon_threadsafe(self._news.set)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()

    def _run(self) -> None:
        with self._runner, suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _carry_for_ever(self) -> None:
        while not self._task.cancelling():
            try:
                async with raw_topic(self._connection) as topic:
                    await self._carry(topic)
            except Exception as error:  # Whatever it was, the records are safe, and a new producer starts afresh.
                self._report(error)
                await asyncio.sleep(self._retry_seconds)
                self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)

    async def _carry(self, topic: RawTopic) -> None:
        while not self._task.cancelling():
            self._news.clear()
            while await send_round(self._spool, topic):
                self._report_recovery()
            if self._spool.is_empty():
                with suppress(TimeoutError):
                    async with asyncio.timeout(IDLE_SECONDS):
                        await self._news.wait()
            await asyncio.sleep(LINGER_SECONDS)

    def _report(self, error: Exception) -> None:
        if time.monotonic() - self._warned_at > REPEAT_WARNING_SECONDS:
            self._warned_at = time.monotonic()
            cause = error if isinstance(error, ItemfoldError) else type(error).__name__
            log.warning("events are waiting in %s: %s", self._spool.folder, cause)

    def _report_recovery(self) -> None:
        if self._warned_at > -math.inf:
            log.info("Kafka is taking events again")
        self._warned_at, self._retry_seconds = -math.inf, FIRST_RETRY_SECONDS
