"""Fixes to the consumer, and a shorter way to its records."""

import asyncio
import time
import weakref
from collections import OrderedDict
from functools import partial
from typing import Any, cast

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.consumer.fetcher import Fetcher, FetchResult, PartitionRecords
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy

from itemfold.kafka.client.internals.subclassing import checked_overrides

FETCH_BYTES = 4 * 1024 * 1024
"""Of one partition at a time, after decompression: a megabyte from the broker can hold hundreds."""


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


@checked_overrides
class _FetchResult(FetchResult):  # type: ignore[misc]
    _partition_records: Any
    as_fetched: tuple[bytes, list[Any]]

    def getall(self, max_records: int | None = None) -> list[Any]:
        if not self.check_assignment(self._topic_partition) or not self.has_more():
            return []
        records, taken, room = self._partition_records, list[Any](), FETCH_BYTES
        try:
            for record in records._records_iterator:
                taken.append(record)
                room -= len(record.value or b"")
                if len(taken) == max_records or room < 0:
                    self._update_position()
                    return taken
        except UnicodeDecodeError:
            records._records, records._aborted_transactions = _LenientBatches(self.as_fetched[0]), self.as_fetched[1]
            records._aborted_producers, records._records_iterator = set(), records._unpack_records()
            self._update_position()
            return taken or _FetchResult.getall(self, max_records)
        self._update_position()
        self._partition_records = None
        return taken


class _Fetches(OrderedDict[TopicPartition, Any]):
    """The fetcher's buffer, which also keeps each answer's bytes and time."""

    def __init__(self) -> None:
        super().__init__()
        self.answered_at: dict[tuple[str, int], float] = {}
        self._data: dict[tuple[str, int], bytes] = {}

    def note_response(self, response: Any) -> None:
        found = [(topic, *row) for topic, rows in response.topics for row in rows]
        self._data = {(topic, number): rest[-1] for topic, number, code, *rest in found if not code}
        self.answered_at |= dict.fromkeys(self._data, time.monotonic())

    def __setitem__(self, partition: TopicPartition, result: Any) -> None:
        if isinstance(result, FetchResult):
            records = result._partition_records
            # The fetcher knows a result by its exact type.
            result.getall = partial(_FetchResult.getall, cast(_FetchResult, weakref.proxy(result)))
            records.__class__ = _Records
            result.as_fetched = self._data.pop(partition), list(records._aborted_transactions)
        super().__setitem__(partition, result)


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
    fetcher, fetches = consumer._fetcher, _Fetches()
    fetcher.__class__, fetcher._records, consumer._client.on_fetch = _Fetcher, fetches, fetches.note_response
    if isinstance(consumer._coordinator, GroupCoordinator):
        consumer._coordinator.__class__ = _Coordinator


def answered_at(consumer: AIOKafkaConsumer) -> dict[tuple[str, int], float]:
    """Return when each partition's leader last answered a fetch, by the monotonic clock."""
    times: dict[tuple[str, int], float] = consumer._fetcher._records.answered_at
    return times
