"""Fixes to the producer, and a shorter way to build its batches."""

import asyncio
import struct
from collections.abc import Callable
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition, codec, errors
from aiokafka.client import CoordinationType
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.producer.sender import EndTxnHandler, Sender
from aiokafka.producer.transaction_manager import TransactionManager
from aiokafka.record.util import calc_crc32c

from itemfold.kafka.client.internals.subclassing import checked_overrides


@checked_overrides
class _Transactions(TransactionManager):  # type: ignore[misc]
    def increment_sequence_number(self, partition: TopicPartition, increment: int) -> None:
        """Wrap the sequence around to zero.

        After 2^31 records the sequence would turn negative, where the broker expects zero.
        """
        self._sequence_numbers[partition] = (self._sequence_numbers[partition] + increment) % 2**31

    def is_in_transaction(self) -> bool:
        """Raise the real error of a failed producer.

        A producer fenced between two sends would raise IllegalOperation, which hides the cause.
        """
        if (ended := self._transaction_waiter) and ended.done():
            ended.result()
        return bool(super().is_in_transaction())


@checked_overrides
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


def patch_producer(producer: AIOKafkaProducer) -> None:
    producer._sender.__class__, producer._txn_manager.__class__ = _Sender, _Transactions


async def abandon(producer: AIOKafkaProducer) -> None:
    """End a producer whose `stop()` did not finish, which would keep its connections and retry for ever."""
    producer._message_accumulator.fail_all(errors.ProducerClosed())
    # The sender takes a cancellation as a request to wait for its own tasks, and passes the next one on to them.
    while (sender := producer._sender.sender_task) and not sender.done():
        sender.cancel()
        await asyncio.wait([sender], timeout=0.01)
    await producer.client.close()


# Where things are in a record batch.
_LENGTH, _CRC, _ATTRIBUTES, _RECORDS = 8, 17, 21, 61
_LZ4 = 3


@checked_overrides
class _FastLz4(BatchBuilder):  # type: ignore[misc]
    _buffer: Any

    def _build(self) -> Any:
        """Compress at LZ4's fast level.

        aiokafka's own level is LZ4's high-compression mode, which takes ten times as long.
        """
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
