"""Finding out from `identities` whether the operator has forgotten a session since it was sent a thread's past."""

import asyncio
import logging
from collections.abc import Iterable

import uvloop

from itemfold.capture.sent import OpenSince, SentBefore, SentMark
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.reading import Reader, TopicPartition, open_reader
from itemfold.kafka.connection import Connection
from itemfold.kafka.tailing import list_partitions
from itemfold.wire.session_ids import partition_hash, requested_id

log = logging.getLogger("itemfold")

CHECK_SECONDS = 2.0
MAX_OFFSETS = 50_000
CLOCK_SKEW_MS = 60_000


def confirm_marks(connection: Connection, session: str, marks: dict[str, SentMark], last_ms: int | None) -> SentBefore:
    """Return the marks' digests if the session has stayed open, and none if that cannot be shown.

    With no marks, it reads from `last_ms`, the time of the session's last record. Without that either, it only
    notes where the next check is to begin. It never raises.
    """
    sent = SentBefore()

    async def look() -> None:
        partitions = await list_partitions(connection, "identities")
        tp = partitions[partition_hash(session) % len(partitions)]
        async with open_reader(connection, wait_ms=10) as reader:
            end = (await reader.ends([tp]))[tp]
            sent.since = OpenSince(sent.since.time_ms, end)
            points = {mark.since for mark in marks.values()} or {OpenSince(last_ms or 0)}
            if last_ms:
                start = await _first_offset(reader, tp, points, end)
                sent.may_be_closed = start is None or await _was_closed(reader, tp, session, start, end)
                sent.digests = {} if sent.may_be_closed else {thread: mark.digest for thread, mark in marks.items()}

    try:
        uvloop.run(asyncio.wait_for(look(), CHECK_SECONDS))
    except Exception as error:
        cause = error if isinstance(error, ItemfoldError) else type(error).__name__
        log.warning("sending the whole past of session %r, as it may have been closed: %s", session, cause)
    return sent


async def _first_offset(reader: Reader, tp: TopicPartition, points: Iterable[OpenSince], end: int) -> int | None:
    """Return where to begin reading, or None if part of that is gone or it is too much."""
    oldest, offsets = (await reader.starts([tp]))[tp], []
    for point in points:
        offset = point.offset
        if offset is None:
            offset = (await reader.offsets_at([tp], point.time_ms - CLOCK_SKEW_MS))[tp]
            if offset == oldest > 0:
                return None
            offset = min(offset, end)
        offsets.append(offset)
    return min(offsets) if max(oldest, end - MAX_OFFSETS) <= min(offsets) <= max(offsets) <= end else None


async def _was_closed(reader: Reader, tp: TopicPartition, session: str, start: int, end: int) -> bool:
    async for records in reader.read_range(tp, start, end):
        for record in records:
            key = (record.key or b"").decode(errors="replace")
            if session in (key, requested_id(key)) and b'"session.closed"' in (record.value or b""):
                return True
    return False
