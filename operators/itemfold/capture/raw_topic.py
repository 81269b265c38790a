"""Writing records to the raw topic, in order."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache

from aiokafka import AIOKafkaProducer, errors
from aiokafka.partitioner import murmur2

from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection, Unreachable, connected
from itemfold.kafka.topics import RAW, admin_client, require_topics
from itemfold.wire.records import Record

BATCH_BYTES = 512 * 1024
SEND_SECONDS = 30


class RawTopic:
    """A partition has one batch in flight at a time, so nothing can overtake a record that failed.

    That matters because the operator ignores a sequence below the highest it has seen.
    """

    def __init__(self, producer: AIOKafkaProducer, name: str, partitions: int) -> None:
        self._producer = producer
        self._name = name
        self._partitions = partitions

    async def send(self, records: Iterable[Record]) -> None:
        """Return when the brokers have every record. After an error, each partition has a prefix of its share."""
        shares = defaultdict(list)
        for record in records:
            shares[partition_of(record.session or "", self._partitions)].append(record)
        sends = (self._send_share(partition, share) for partition, share in shares.items())
        for failure in await asyncio.gather(*sends, return_exceptions=True):
            if failure:
                raise failure

    async def _send_share(self, partition: int, records: list[Record]) -> None:
        batch = self._producer.create_batch()
        for record in records:
            key, headers = (record.session or "").encode() or None, _headers(record)
            # An empty batch takes a record of any size.
            while batch.append(key=key, value=record.value, timestamp=record.timestamp_ms, headers=headers) is None:
                await self._deliver(batch, partition)
                batch = self._producer.create_batch()
        await self._deliver(batch, partition)

    async def _deliver(self, batch: object, partition: int) -> None:
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await (await self._producer.send_batch(batch, self._name, partition=partition))
        except TimeoutError:
            raise Unreachable(f"Kafka did not acknowledge a write to {self._name} within {SEND_SECONDS} s") from None
        except errors.MessageSizeTooLargeError:
            raise ItemfoldError(
                f"{self._name} refused a record as too large: raise its max.message.bytes above --max-record-bytes"
            ) from None


@asynccontextmanager
async def raw_topic(connection: Connection) -> AsyncIterator[RawTopic]:
    name = connection.topic(RAW)
    async with admin_client(connection) as admin:
        partitions = (await require_topics(admin, [name]))[name]
    producer = AIOKafkaProducer(
        **connection.client_options(), enable_idempotence=True, compression_type="lz4", max_batch_size=BATCH_BYTES
    )
    async with connected(producer, connection):
        yield RawTopic(producer, name, partitions)


@lru_cache(maxsize=4096)
def partition_of(session: str, partitions: int) -> int:
    """The partition that Java's producer would choose."""
    return int(murmur2(session.encode()) & 0x7FFFFFFF) % partitions


def _headers(record: Record) -> list[tuple[str, bytes]]:
    headers = {"direction": record.direction, "connection": record.connection, "sequence": record.sequence}
    return [(name, str(value).encode()) for name, value in headers.items() if value is not None]
