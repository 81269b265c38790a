"""Fixes to the consumer, and the reading of a fetch's bytes."""

import asyncio
from typing import Any, Self

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.client import AIOKafkaClient
from aiokafka.consumer.fetcher import Fetcher, PartitionRecords
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords, _MemoryRecordsPy

from itemfold.kafka.client.internals.subclassing import checked_overrides

FETCH_BYTES = 4 * 1024 * 1024
"""The most to decompress of a partition at once. One megabyte from the broker can expand to hundreds."""


class _AnyBytes(bytearray):
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _AnyBytes(found) if isinstance(index, slice) else found

    def decode(self, encoding: str = "utf-8", errors: str = "surrogateescape") -> str:
        return super().decode(encoding, errors)


@checked_overrides
class _LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    _buffer: bytearray

    def _maybe_uncompress(self) -> None:
        super()._maybe_uncompress()
        if type(self._buffer) is not _AnyBytes:
            self._buffer = _AnyBytes(self._buffer)


@checked_overrides
class _LenientBatches(_MemoryRecordsPy):  # type: ignore[misc]
    """The slow reader. The fast one cannot get past a header whose name is not UTF-8."""

    def next_batch(self) -> Any:
        data = self._next_slice
        self._cache_next()
        return _LenientBatch(data)


@checked_overrides
class _Records(PartitionRecords):  # type: ignore[misc]
    def _contains_abort_marker(self, batch: Any) -> bool:
        """Tell an abort marker from other batches.

        Compaction leaves transaction markers as batches with no record, on which read_committed would raise.
        """
        marker = next(batch, None)
        return marker is not None and bool(ControlRecord.parse(marker.key) == ABORT_MARKER)

    def _consumer_record(self, _: TopicPartition, record: Any) -> Any:
        """Return the record as it is. Wrapping the C reader's record costs more than reading it."""
        return record


class FetchedBatches:
    """What one fetch gave for one partition. It is decompressed as it is taken."""

    def __init__(self, tp: TopicPartition, data: bytes, aborted: Any, offset: int, *, committed: bool) -> None:
        self.next_offset, self.has_more = offset, True
        self._tp, self._data, self._aborted, self._isolation = tp, data, aborted, int(committed)
        self._read_with(MemoryRecords)

    @classmethod
    def of(cls, tp: TopicPartition, data: bytes | None, aborted: Any, offset: int, *, committed: bool) -> Self | None:
        """Return None unless there is a whole batch. A broker cuts its answer anywhere."""
        return cls(tp, data, aborted, offset, committed=committed) if data and MemoryRecords(data).has_next() else None

    def _read_with(self, reader: Any) -> None:
        self._records = _Records(
            self._tp, reader(self._data), self._aborted, self.next_offset, None, None, True, self._isolation
        )
        # It refers to its owner. That cycle would keep the bytes for long, as the collector seldom runs.
        self._iterator, self._records._records_iterator = self._records._records_iterator, None

    def take(self, most: int | None) -> list[Any]:
        taken, room = list[Any](), FETCH_BYTES
        try:
            for record in self._iterator:
                taken.append(record)
                room -= len(record.value or b"")
                if len(taken) == most or room < 0:
                    break
            else:
                self.has_more = False
        except UnicodeDecodeError:
            self.next_offset = self._records.next_fetch_offset
            self._read_with(_LenientBatches)
        self.next_offset = self._records.next_fetch_offset
        return taken


@checked_overrides
class _Fetcher(Fetcher):  # type: ignore[misc]
    async def close(self) -> None:
        """Close without raising.

        A fetch that is waiting to retry would raise CancelledError out of `stop()`, and leave the client open.
        """
        tasks = [self._fetch_task, *self._pending_tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._pending_tasks.clear()
        if self._fetch_task.cancelled() or self._fetch_task.exception() is None:
            await super().close()


@checked_overrides
class _Coordinator(GroupCoordinator):  # type: ignore[misc]
    member_id: str

    async def _do_heartbeat(self) -> bool:
        """Send a heartbeat under the member's own id.

        A replaced static member would rejoin as new and replace its successor. Under its old id it is told.
        """
        member_id = self.member_id
        answered = await super()._do_heartbeat()
        if self._group_instance_id and not self.member_id:
            self.member_id = member_id
        return bool(answered)


def patch_consumer(consumer: AIOKafkaConsumer) -> None:
    consumer._fetcher.__class__ = _Fetcher
    if isinstance(consumer._coordinator, GroupCoordinator):
        consumer._coordinator.__class__ = _Coordinator


def client_of(consumer: AIOKafkaConsumer) -> AIOKafkaClient:
    return consumer._client
