"""Ways past the Python that aiokafka wraps around its C record reader and writer, which costs more than they do."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from aiokafka import AIOKafkaConsumer
from aiokafka.consumer.fetcher import PartitionRecords


class Fetched(Protocol):
    """What a `ConsumerRecord` and the C reader's own record have in common."""

    offset: int
    timestamp: int | None
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


def skip_record_wrapping(consumer: AIOKafkaConsumer) -> None:
    """From now on this consumer's `getmany` gives `Fetched` records. Other consumers are as they were."""
    consumer._fetcher._value_deserializer = _unwrapped
    PartitionRecords.__iter__ = _iterate


def _unwrapped(*arguments: Any) -> Any:
    return arguments[-1]


def _iterate(records: PartitionRecords) -> Iterator[Any]:
    if records._value_deserializer is not _unwrapped:
        return records  # type: ignore[no-any-return]
    records._consumer_record = _unwrapped
    return records._records_iterator  # type: ignore[no-any-return]


class Batch:
    """Records for one topic, appended straight to the C writer."""

    __slots__ = ("_batch", "count", "write")

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self.count = 0
        self.write = batch._builder.append
        """Takes `count`, timestamp, key, value and headers. It returns None when the batch is full."""

    def finished(self) -> Any:
        self._batch._relative_offset = self.count
        return self._batch
