"""Every place where itemfold changes aiokafka's internals, each with the fault it avoids."""

import asyncio
from typing import Any

from aiokafka import TopicPartition, codec
from aiokafka.consumer.fetcher import Fetcher, PartitionRecords
from aiokafka.producer.transaction_manager import TransactionManager
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

_close_fetcher = Fetcher.close


def apply_workarounds() -> None:
    """These hold for the whole process. Applying them again changes nothing."""
    PartitionRecords._contains_abort_marker = _contains_abort_marker
    Fetcher.close = _close_without_raising
    TransactionManager.increment_sequence_number = _wrap_sequence_to_zero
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


def _wrap_sequence_to_zero(manager: TransactionManager, partition: TopicPartition, increment: int) -> None:
    """After 2^31 records the sequence would turn negative, where the broker expects zero."""
    manager._sequence_numbers[partition] = (manager._sequence_numbers[partition] + increment) % 2**31
