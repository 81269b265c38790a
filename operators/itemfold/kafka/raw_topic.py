"""Writing records to the raw topic, in order."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.failures import is_too_large
from itemfold.kafka.client.writing import Writer, open_writer, partition_of
from itemfold.kafka.connection import Connection, Unreachable
from itemfold.kafka.topics import RAW, find_topics
from itemfold.wire.jsontext import encode
from itemfold.wire.records import Record

BATCH_BYTES = 512 * 1024
SEND_SECONDS = 30


class RawTopic:
    def __init__(self, writer: Writer, name: str, partitions: int) -> None:
        self._writer = writer
        self.name = name
        self.partitions = partitions

    def partition_of(self, record: Record) -> int:
        return partition_of(record.session or "", self.partitions) if record.partition is None else record.partition

    async def send(self, records: Iterable[Record]) -> None:
        """Return when the brokers have every record. After an error, each partition has a prefix of its share."""
        shares: dict[int, list[Record]] = defaultdict(list)
        for record in records:
            shares[self.partition_of(record)].append(record)
        sends = (self.send_to(partition, share, SEND_SECONDS) for partition, share in shares.items())
        for failure in filter(None, await asyncio.gather(*sends, return_exceptions=True)):
            if is_too_large(failure):
                advice = "raise its max.message.bytes above --max-record-bytes"
                raise ItemfoldError(f"{self.name} refused a record as too large: {advice}")
            raise failure

    async def send_to(self, partition: int, records: Iterable[Record], seconds: float) -> None:
        """Send records to one partition, in order. After any failure this object must be thrown away."""
        batches = self._writer.batches()
        for record in records:
            batches.add((record.session or "").encode() or None, record.value, record.timestamp_ms, _headers(record))
        try:
            await self._writer.send_in_order((self.name, partition), batches, seconds)
        except TimeoutError:
            raise Unreachable(
                f"Kafka did not acknowledge a write to {self.name} within {seconds:.0f} s. Check its brokers"
            ) from None


@asynccontextmanager
async def raw_topic(connection: Connection, compression: str | None = "lz4") -> AsyncIterator[RawTopic]:
    ((name, info),) = (await find_topics(connection, RAW)).items()
    async with open_writer(connection, compression, BATCH_BYTES) as writer:
        yield RawTopic(writer, name, info.partitions)


def _headers(record: Record) -> list[tuple[str, bytes]]:
    headers = {
        "direction": record.direction,
        "connection": record.connection,
        "sequence": record.sequence,
        "previous": record.previous,
        "labels": encode(record.labels).decode() if record.labels else None,
    }
    return [(name, str(value).encode()) for name, value in headers.items() if value is not None]
