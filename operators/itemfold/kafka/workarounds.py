"""Every place where itemfold reaches into aiokafka's internals, each with the fault it avoids."""

from typing import Any

from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord


def tolerate_empty_control_batches() -> None:
    """Compaction leaves transaction markers as batches with no record, on which read_committed raises."""
    PartitionRecords._contains_abort_marker = _contains_abort_marker


def _contains_abort_marker(_: PartitionRecords, batch: Any) -> bool:
    marker = next(batch, None)
    return marker is not None and bool(ControlRecord.parse(marker.key) == ABORT_MARKER)
