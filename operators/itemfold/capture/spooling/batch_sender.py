"""Sending the head of the spool, so that no record and no partition holds up the others."""

import logging
import time
from itertools import takewhile

from msgspec.json import encode

from itemfold.capture.markers import loss_marker, too_large_marker
from itemfold.capture.spooling.queue import Queue
from itemfold.capture.spooling.spool import Spool
from itemfold.kafka.client.failures import is_invalid_timestamp, is_too_large
from itemfold.kafka.connection import Unreachable
from itemfold.kafka.raw_topic import RawTopic
from itemfold.wire.codex import methods
from itemfold.wire.records import Record

log = logging.getLogger("itemfold")

CLOSING_MESSAGE = encode({"method": methods.SESSION_CLOSED, "params": {}})

ROUND_BYTES = 256 * 1024
SEND_SECONDS = 15
SET_ASIDE_SECONDS = 20
OLDEST_TIMESTAMP_MS = 24 * 3_600_000


class Reconnect(Exception):
    """A write has failed, and the next round knows what to do about it."""


class BatchSender:
    """A crash between a send and its removal sends the records again, and the operator knows them by sequence."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._set_aside: dict[int, float] = {}
        """Partitions that took no write, and until when the others go first."""
        self._suspects: set[tuple[str | None, int | None]] = set()
        """Records of which Kafka refused one. They go one at a time."""
        self._refused: set[tuple[str | None, int | None]] = set()
        self._restamp = False
        self._next_look = 0.0

    async def send(self, topic: RawTopic) -> bool:
        """Return whether this process had anything to send."""
        await self._send_losses(topic)
        with self._spool.sending() as allowed:
            if not allowed or not (found := self._next(topic)):
                return False
            queue, records = found
            failures = await topic.send_by_partition(map(self._as_sent, records), SEND_SECONDS)
            sent = [record for record in records if topic.partition_of(record) not in failures]
            self._spool.remove(queue, sent)
        self._suspects -= set(map(_name, sent))
        self._refused -= set(map(_name, sent))
        mended = [
            self._mend(why, [r for r in records if topic.partition_of(r) == at], at) for at, why in failures.items()
        ]
        if failures:
            raise Reconnect if all(mended) else next(iter(failures.values()))
        return True

    def _next(self, topic: RawTopic) -> tuple[Queue, list[Record]] | None:
        self._set_aside = {at: until for at, until in self._set_aside.items() if until > time.monotonic()}
        found = self._spool.head(ROUND_BYTES, lambda record: topic.partition_of(record) in self._set_aside)
        if found is None:
            return None
        queue, records = found
        # A closed session forgets its sequences, so what came before the close must never be sent again after it.
        together = takewhile(lambda r: r.value != CLOSING_MESSAGE and _name(r) not in self._suspects, records)
        return queue, list(together) or records[:1]

    def _mend(self, failure: BaseException, share: list[Record], partition: int) -> bool:
        if is_invalid_timestamp(failure) and not self._restamp:
            self._restamp = True
        elif is_too_large(failure) and len(share) > 1:
            self._suspects.update(map(_name, share))
        elif is_too_large(failure) and _name(share[0]) not in self._refused:
            advice = "Raise the topic's max.message.bytes, or lower --max-record-bytes"
            log.error("DROPPING a record of session %r that Kafka refuses as too large. %s", share[0].session, advice)
            self._refused.add(_name(share[0]))
        else:
            if isinstance(failure, Unreachable):
                self._set_aside[partition] = time.monotonic() + SET_ASIDE_SECONDS
            return False
        return True

    def _as_sent(self, record: Record) -> Record:
        """Kafka deletes by timestamp, so a record that waited for long is stamped as it is sent."""
        if self._restamp or (record.timestamp_ms or 0) < time.time() * 1000 - OLDEST_TIMESTAMP_MS:
            record.timestamp_ms = None
        if _name(record) in self._refused:
            record.value = too_large_marker(record.value or b"")
        return record

    async def _send_losses(self, topic: RawTopic) -> None:
        """These need no room in the spool, and may overtake what is in it."""
        if time.monotonic() < self._next_look and not self._spool.losses.has_news:
            return
        self._next_look = time.monotonic() + 1
        for owner in self._spool.losses.owners():
            await topic.send([owner.record(loss_marker(None, "could not be stored"))])
            self._spool.losses.forget(owner)


def _name(record: Record) -> tuple[str | None, int | None]:
    return record.connection, record.sequence
