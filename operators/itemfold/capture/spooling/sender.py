"""Carrying the spool to Kafka, in a thread of its own, for as long as it takes."""

import asyncio
import logging
import math
import threading
import time
from contextlib import suppress

import uvloop

from itemfold.capture.spooling.batch_sender import BatchSender, Reconnect
from itemfold.capture.spooling.spool import Spool
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.kafka.raw_topic import RawTopic, raw_topic

log = logging.getLogger("itemfold")

LINGER_SECONDS = 0.005
IDLE_SECONDS = 1.0
"""How often to look for what other processes have left."""
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 5.0
REPEAT_WARNING_SECONDS = 60


async def drain(spool: Spool, connection: Connection, compression: str | None) -> None:
    """Empty the spool, or raise what stands in the way."""
    batches = BatchSender(spool)
    while True:
        with suppress(Reconnect):
            async with raw_topic(connection, compression) as topic:
                while await batches.send(topic) or not spool.is_empty():
                    await asyncio.sleep(LINGER_SECONDS)
            return


class Sender:
    """No method waits for Kafka."""

    def __init__(self, spool: Spool, connection: Connection, compression: str | None) -> None:
        self._spool, self._batches, self._compression = spool, BatchSender(spool), compression
        self._connection = connection
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._warned_at = -math.inf
        self._news = asyncio.Event()
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()
        self._task = self._loop.create_task(self._carry_for_ever())
        self._thread = threading.Thread(target=self._run, name="itemfold-sender", daemon=True)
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
                async with raw_topic(self._connection, self._compression) as topic:
                    await self._carry(topic)
            except Reconnect:
                pass
            except Exception as error:  # Whatever it was, the records are safe, and a new producer starts afresh.
                self._report(error)
                self._spool.scrub()
                await asyncio.sleep(self._retry_seconds)
                self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)

    async def _carry(self, topic: RawTopic) -> None:
        while not self._task.cancelling():
            self._news.clear()
            while await self._batches.send(topic):
                self._report_recovery()
                self._spool.scrub()
            self._spool.scrub()
            if self._spool.is_empty():
                self._spool.tidy()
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
