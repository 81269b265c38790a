"""Sends records that were read from files to the raw topic, within the limits on their size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from itemfold.capture.markers import too_large_marker
from itemfold.capture.size_limits import SizeLimiter, in_parts
from itemfold.wire.limits import excess
from itemfold.wire.records import Defect, Record

if TYPE_CHECKING:  # `fold` needs no Kafka client.
    from itemfold.kafka.raw_topic import RawTopic

CHUNK_BYTES = 2 * 1024 * 1024
STUB_BYTES = 512


def by_reference(records: Iterable[Record], limiter: SizeLimiter) -> Iterator[Record]:
    """Move long strings to the blob store. Raises OSError, as a file can be read again when the store is back."""
    for record in records:
        if limiter.blobs and record.session and record.value and not record.defect:
            record.value = limiter.blobs.offload(record.session, record.value)
        yield record


def _split_by_count(record: Record) -> list[Record]:
    """Split an injection with too many items into several records.

    The later parts get a connection of their own, so that the sequences of the original connection stay as they are.
    """
    if record.defect or not record.value or not excess(record.value):
        return [record]
    first, *rest = in_parts(record.value, len(record.value))
    own = None if record.sequence is None else f"{record.connection}/{record.sequence}"
    later = (replace(record, value=part, connection=own, sequence=n, previous=None) for n, part in enumerate(rest))
    return [replace(record, value=first), *later]


async def load(
    topic: "RawTopic", records: Iterable[Record], limiter: SizeLimiter, rejected: Callable[[Record], None]
) -> int:
    """Send records in order, and return how many went whole. A marker goes in place of each that is `rejected`."""
    chunk: list[Record] = []
    chunk_bytes = published = 0
    for record in by_reference((part for whole in records for part in _split_by_count(whole)), limiter):
        value = record.value or b""
        if len(value) > limiter.limit and not record.defect:
            record.defect = Defect("too_large", f"the message has {len(value)} bytes, past --max-record-bytes")
        if record.defect:
            # What is sent is not valid JSON, and becomes a dead letter: so the session learns of the loss.
            is_large = record.defect.reason == "too_large"
            stub = value[: min(STUB_BYTES, len(value) - 1)]
            record.value = too_large_marker(value, record.defect.size) if is_large else stub
            rejected(record)
        else:
            published += 1
        chunk.append(record)
        chunk_bytes += len(value)
        if chunk_bytes >= CHUNK_BYTES:
            await topic.send(chunk)
            chunk, chunk_bytes = [], 0
    await topic.send(chunk)
    return published
