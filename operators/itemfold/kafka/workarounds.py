"""Every place where itemfold changes aiokafka's internals, each with the fault it avoids."""

import asyncio
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition, codec, errors
from aiokafka.consumer.fetcher import Fetcher, PartitionRecords
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.producer.sender import EndTxnHandler
from aiokafka.producer.transaction_manager import TransactionManager
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

_close_fetcher = Fetcher.close
_send_heartbeat = GroupCoordinator._do_heartbeat
_is_in_transaction = TransactionManager.is_in_transaction


def apply_workarounds() -> None:
    """These hold for the whole process. Applying them again changes nothing."""
    PartitionRecords._contains_abort_marker = _contains_abort_marker
    Fetcher.close = _close_without_raising
    GroupCoordinator._do_heartbeat = _keep_a_static_members_id
    TransactionManager.increment_sequence_number = _wrap_sequence_to_zero
    TransactionManager.is_in_transaction = _raise_what_ended_the_transaction
    EndTxnHandler.do = _end_transaction_at_most_once
    # Its default level picks LZ4's high-compression mode, which takes ten times as long.
    codec.lz4_encode.__defaults__ = (0,)


def _contains_abort_marker(_: PartitionRecords, batch: Any) -> bool:
    """Compaction leaves transaction markers as batches with no record, on which read_committed would raise."""
    marker = next(batch, None)
    return marker is not None and bool(ControlRecord.parse(marker.key) == ABORT_MARKER)


async def _close_without_raising(fetcher: Fetcher) -> None:
    """A fetch that is waiting to retry would raise CancelledError out of `stop()`, and leave the client open."""
    tasks = [fetcher._fetch_task, *fetcher._pending_tasks]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    fetcher._pending_tasks.clear()
    if fetcher._fetch_task.cancelled() or fetcher._fetch_task.exception() is None:
        await _close_fetcher(fetcher)


async def _keep_a_static_members_id(coordinator: GroupCoordinator) -> bool:
    """A replaced static member would rejoin as new and replace its successor, for ever. Under its old id it is told."""
    member_id = coordinator.member_id
    answered = await _send_heartbeat(coordinator)
    if coordinator._group_instance_id and not coordinator.member_id:
        coordinator.member_id = member_id
    return bool(answered)


def _wrap_sequence_to_zero(manager: TransactionManager, partition: TopicPartition, increment: int) -> None:
    """After 2^31 records the sequence would turn negative, where the broker expects zero."""
    manager._sequence_numbers[partition] = (manager._sequence_numbers[partition] + increment) % 2**31


def _raise_what_ended_the_transaction(manager: TransactionManager) -> bool:
    """A producer fenced between two sends would raise IllegalOperation, which is no KafkaError and hides the cause."""
    if (ended := manager._transaction_waiter) and ended.done():
        ended.result()
    return bool(_is_in_transaction(manager))


async def _end_transaction_at_most_once(handler: EndTxnHandler, node: int) -> None:
    """Fail the producer if a commit gets no answer, where aiokafka would send it again and carry on.

    The request does not say which transaction it ends, so a first copy that arrived late would commit half of the next.
    """
    response = await handler._sender.client.send(node, handler.create_request(), group=handler.group)
    if (backoff := handler.handle_response(response)) is not None:
        await asyncio.sleep(backoff)


async def abandon(producer: AIOKafkaProducer) -> None:
    """End a producer whose `stop()` did not finish, which would keep its connections and retry for ever."""
    producer._message_accumulator.fail_all(errors.ProducerClosed())
    # The sender takes a cancellation as a request to wait for its own tasks, and passes the next one on to them.
    while (sender := producer._sender.sender_task) and not sender.done():
        sender.cancel()
        await asyncio.wait([sender], timeout=0.01)
    await producer.client.close()
