"""All use of aiokafka's internals, each with the fault or the cost that it avoids.

Only itemfold's own clients change: an object's class is swapped for a subclass, and aiokafka's stay as they are.
Importing this fails if a later aiokafka has dropped something that it relies on.
"""

import asyncio
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, codec, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import CoordinationType
from aiokafka.consumer.fetcher import Fetcher, FetchResult, PartitionRecords
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.producer.sender import EndTxnHandler, Sender
from aiokafka.producer.transaction_manager import TransactionManager
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.util import calc_crc32c

from itemfold.errors import ItemfoldError

Subclass = TypeVar("Subclass", bound=type)


def replaces_what_it_names(subclass: Subclass) -> Subclass:
    """A method that aiokafka no longer has, or no longer calls by that name, would silently do nothing."""
    (base,) = subclass.__bases__
    if gone := [name for name, value in vars(subclass).items() if callable(value) and not hasattr(base, name)]:
        raise ItemfoldError(
            f"this aiokafka has no {base.__name__}.{gone[0]}. Install the version that itemfold asks for"
        )
    return subclass


@replaces_what_it_names
class _Records(PartitionRecords):  # type: ignore[misc]
    def _contains_abort_marker(self, batch: Any) -> bool:
        """Compaction leaves transaction markers as batches with no record, on which read_committed would raise."""
        marker = next(batch, None)
        return marker is not None and bool(ControlRecord.parse(marker.key) == ABORT_MARKER)

    def _consumer_record(self, _: TopicPartition, record: Any) -> Any:
        """Wrapping the C reader's record costs more than reading it."""
        return record

    def __iter__(self) -> Iterator[Any]:
        return self._records_iterator  # type: ignore[no-any-return]


class _FetchResults(OrderedDict[TopicPartition, Any]):
    def __setitem__(self, partition: TopicPartition, result: Any) -> None:
        if isinstance(result, FetchResult):
            result._partition_records.__class__ = _Records
        super().__setitem__(partition, result)


@replaces_what_it_names
class _Fetcher(Fetcher):  # type: ignore[misc]
    async def close(self) -> None:
        """A fetch that is waiting to retry would raise CancelledError out of `stop()`, and leave the client open."""
        tasks = [self._fetch_task, *self._pending_tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._pending_tasks.clear()
        if self._fetch_task.cancelled() or self._fetch_task.exception() is None:
            await super().close()


@replaces_what_it_names
class _Coordinator(GroupCoordinator):  # type: ignore[misc]
    member_id: str

    async def _do_heartbeat(self) -> bool:
        """A replaced static member would rejoin as new and replace its successor. Under its old id it is told."""
        member_id = self.member_id
        answered = await super()._do_heartbeat()
        if self._group_instance_id and not self.member_id:
            self.member_id = member_id
        return bool(answered)


@replaces_what_it_names
class _Transactions(TransactionManager):  # type: ignore[misc]
    def increment_sequence_number(self, partition: TopicPartition, increment: int) -> None:
        """After 2^31 records the sequence would turn negative, where the broker expects zero."""
        self._sequence_numbers[partition] = (self._sequence_numbers[partition] + increment) % 2**31

    def is_in_transaction(self) -> bool:
        """A producer fenced between two sends would raise IllegalOperation, which hides the cause."""
        if (ended := self._transaction_waiter) and ended.done():
            ended.result()
        return bool(super().is_in_transaction())


@replaces_what_it_names
class _Sender(Sender):  # type: ignore[misc]
    async def _do_txn_commit(self, outcome: Any) -> None:
        """Fail the producer if a commit gets no answer, where aiokafka would send it again and carry on.

        The request does not say which transaction it ends, so a late first copy would commit half of the next.
        """
        await self._message_accumulator.flush_for_commit()
        if self._txn_manager.is_empty_transaction():
            self._txn_manager.complete_transaction()
            return
        node = await self._find_coordinator(CoordinationType.TRANSACTION, self._txn_manager.transactional_id)
        handler = EndTxnHandler(self, outcome)
        response = await self.client.send(node, handler.create_request(), group=handler.group)
        if (backoff := handler.handle_response(response)) is not None:
            await asyncio.sleep(backoff)


def mend(client: object) -> None:
    """Call this once a client has started, and before it is used."""
    if isinstance(client, AIOKafkaConsumer):
        fetcher = client._fetcher
        fetcher.__class__, fetcher._records = _Fetcher, _FetchResults(fetcher._records)
        if isinstance(client._coordinator, GroupCoordinator):
            client._coordinator.__class__ = _Coordinator
    elif isinstance(client, AIOKafkaProducer):
        client._sender.__class__, client._txn_manager.__class__ = _Sender, _Transactions


async def abandon(producer: AIOKafkaProducer) -> None:
    """End a producer whose `stop()` did not finish, which would keep its connections and retry for ever."""
    producer._message_accumulator.fail_all(errors.ProducerClosed())
    # The sender takes a cancellation as a request to wait for its own tasks, and passes the next one on to them.
    while (sender := producer._sender.sender_task) and not sender.done():
        sender.cancel()
        await asyncio.wait([sender], timeout=0.01)
    await producer.client.close()


async def send_request(admin: AIOKafkaAdminClient, request: object, node: int | None = None) -> Any:
    """For what the admin client has no call for, or answers wrongly."""
    return await admin._send_request(request, node)


# Where things are in a record batch.
_LENGTH, _CRC, _ATTRIBUTES, _RECORDS = 8, 17, 21, 61
_LZ4 = 3


@replaces_what_it_names
class _FastLz4(BatchBuilder):  # type: ignore[misc]
    _buffer: Any

    def _build(self) -> Any:
        """aiokafka's own level is LZ4's high-compression mode, which takes ten times as long."""
        if self._buffer is None:
            plain = memoryview(super()._build())
            batch = self._buffer = bytearray(plain[:_RECORDS]) + memoryview(
                codec.lz4_encode(bytes(plain[_RECORDS:]), 0)
            )
            batch[_ATTRIBUTES + 1] |= _LZ4
            struct.pack_into(">i", batch, _LENGTH, len(batch) - _LENGTH - 4)
            struct.pack_into(">I", batch, _CRC, calc_crc32c(memoryview(batch)[_ATTRIBUTES:]))
        return self._buffer


class Batch:
    """Records for one partition, appended straight to the C writer."""

    __slots__ = ("_batch", "count", "write")

    def __init__(self, producer: AIOKafkaProducer, *, lz4: bool) -> None:
        self._batch = producer.create_batch()
        if lz4:
            self._batch.__class__ = _FastLz4
        self.count = 0
        self.write: Callable[..., object] = self._batch._builder.append
        """Takes `count`, timestamp, key, value and headers. It returns None when the batch is full."""

    def finished(self) -> Any:
        self._batch._relative_offset = self.count
        return self._batch
