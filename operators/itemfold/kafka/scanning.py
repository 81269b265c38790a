"""Reading what a topic holds now, from its start."""

import time
from collections.abc import AsyncIterator, Iterable

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import open_admin
from itemfold.kafka.client.connecting import CONNECT_SECONDS
from itemfold.kafka.client.reading import FetchedRecord, Reader, TopicPartition, open_reader
from itemfold.kafka.client.writing import partition_of
from itemfold.kafka.connection import Connection
from itemfold.kafka.topics import require_topics


async def scan(
    connection: Connection, name: str, sessions: Iterable[str] | None = None, *, elsewhere: bool = False
) -> AsyncIterator[tuple[TopicPartition, FetchedRecord]]:
    """Yield every record that was committed when the reading began, one partition after another.

    With `sessions`, only the partitions that those hash to are read or, with `elsewhere`, only the others.
    """
    topic = connection.topic(name)
    async with open_admin(connection) as admin:
        count = (await require_topics(admin, [topic]))[topic]
    own = range(count) if sessions is None else {partition_of(session, count) for session in sessions}
    if not (tps := [(topic, number) for number in range(count) if (number in own) != elsewhere]):
        return
    async with open_reader(connection, wait_ms=20) as reader:
        starts, ends = await reader.starts(tps), await reader.ends(tps)
        for tp in tps:
            reader.read_from({tp: starts[tp]})
            while (position := await reader.position(tp)) < ends[tp]:
                for record in await _next_records(reader, tp, position):
                    if record.offset < ends[tp]:
                        yield tp, record


async def _next_records(reader: Reader, tp: TopicPartition, position: int) -> list[FetchedRecord]:
    """Wait for progress. Markers and aborted records move the position and give no record."""
    deadline = time.monotonic() + CONNECT_SECONDS
    while time.monotonic() < deadline:
        records = (await reader.fetch(0.05)).get(tp, [])
        if await reader.position(tp) > position:
            return records
    raise ItemfoldError(f"Kafka sent nothing of {tp[0]}/{tp[1]} for {CONNECT_SECONDS} s")
