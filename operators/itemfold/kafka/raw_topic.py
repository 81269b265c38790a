"""Writing records to the raw topic, in order."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import open_admin
from itemfold.kafka.client.failures import KafkaError, is_too_large
from itemfold.kafka.client.writing import Batches, Writer, open_writer, partition_of
from itemfold.kafka.connection import Connection, Unreachable
from itemfold.kafka.topics import RAW, require_topics
from itemfold.wire.records import Record

BATCH_BYTES = 512 * 1024
SEND_SECONDS = 30


class RawTopic:
    def __init__(self, writer: Writer, name: str, partitions: int) -> None:
        self._writer = writer
        self._name = name
        self._partitions = partitions

    async def send(self, records: Iterable[Record]) -> None:
        """Return when the brokers have every record. After an error, each partition has a prefix of its share."""
        shares: dict[int, Batches] = defaultdict(self._writer.batches)
        for record in records:
            session = record.session or ""
            share = shares[partition_of(session, self._partitions)]
            share.add(session.encode() or None, record.value, record.timestamp_ms, _headers(record))
        sends = (self._send_share(partition, share) for partition, share in shares.items())
        for failure in await asyncio.gather(*sends, return_exceptions=True):
            if failure:
                raise failure

    async def _send_share(self, partition: int, share: Batches) -> None:
        try:
            await self._writer.send_in_order((self._name, partition), share, SEND_SECONDS)
        except TimeoutError:
            raise Unreachable(f"Kafka did not acknowledge a write to {self._name} within {SEND_SECONDS} s") from None
        except KafkaError as error:
            if not is_too_large(error):
                raise
            raise ItemfoldError(
                f"{self._name} refused a record as too large: raise its max.message.bytes above --max-record-bytes"
            ) from None


@asynccontextmanager
async def raw_topic(connection: Connection) -> AsyncIterator[RawTopic]:
    name = connection.topic(RAW)
    async with open_admin(connection) as admin:
        partitions = (await require_topics(admin, [name]))[name]
    async with open_writer(connection, "lz4", BATCH_BYTES) as writer:
        yield RawTopic(writer, name, partitions)


def _headers(record: Record) -> list[tuple[str, bytes]]:
    headers = {"direction": record.direction, "connection": record.connection, "sequence": record.sequence}
    return [(name, str(value).encode()) for name, value in headers.items() if value is not None]
