"""Reading what a topic holds now, from its start."""

from collections.abc import AsyncIterator, Iterable

from itemfold.kafka.client.reading import FetchedRecord, TopicPartition, open_reader
from itemfold.kafka.client.writing import partition_of
from itemfold.kafka.connection import Connection
from itemfold.kafka.tailing import list_partitions


async def scan(
    connection: Connection, name: str, sessions: Iterable[str] | None = None, *, elsewhere: bool = False
) -> AsyncIterator[tuple[TopicPartition, FetchedRecord]]:
    """Yield every record that was committed when the reading began, one partition after another.

    With `sessions`, only the partitions that those hash to are read or, with `elsewhere`, only the others.
    """
    tps = await list_partitions(connection, name)
    own = range(len(tps)) if sessions is None else {partition_of(session, len(tps)) for session in sessions}
    if not (tps := [tp for tp in tps if (tp[1] in own) != elsewhere]):
        return
    async with open_reader(connection, wait_ms=20) as reader:
        starts, ends = await reader.starts(tps), await reader.ends(tps)
        for tp in tps:
            async for records in reader.read_range(tp, starts[tp], ends[tp]):
                for record in records:
                    yield tp, record
