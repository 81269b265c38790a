"""Who folds each partition and how far behind it is, as the brokers see it."""

from msgspec import Struct

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import open_admin, retry_transient
from itemfold.kafka.client.failures import KafkaError, is_fatal
from itemfold.kafka.client.reading import open_reader
from itemfold.kafka.connection import Connection
from itemfold.kafka.topics import RAW, require_topics


class PartitionStatus(Struct):
    partition: int
    owner: str | None
    """The client id of the group member that has the partition."""
    host: str | None
    start: int
    committed: int | None
    end: int
    """The last stable offset: records of an open transaction are not lag."""
    lag: int
    lost: int
    """Offsets that retention removed before they were folded."""


class Status(Struct):
    group: str
    state: str
    instances: int
    lag: int
    partitions: list[PartitionStatus]


async def read_status(connection: Connection) -> Status:
    name, raw = f"{connection.prefix}.operator", connection.topic(RAW)
    async with open_admin(connection) as admin:
        count = (await retry_transient(lambda: require_topics(admin, [raw])))[raw].partitions
        try:
            group = await retry_transient(lambda: admin.group(name))
            committed = await retry_transient(lambda: admin.group_offsets(name))
        except KafkaError as error:
            raise (
                ItemfoldError(f"this user may not describe the group {name}. Allow it Describe on that group")
                if is_fatal(error)
                else error
            ) from None
    # The ends are read last, so that no committed offset is beyond them.
    tps = [(raw, number) for number in range(count)]
    async with open_reader(connection) as reader:
        starts, ends = await reader.starts(tps), await reader.ends(tps)
    rows = []
    for tp in tps:
        owner, host = group.owners.get(tp, (None, None))
        start, end, done = starts[tp], ends[tp], committed[tp][0] if tp in committed else None
        lag, lost = max(0, end - max(start, done or 0)), 0 if done is None else max(0, start - done)
        rows.append(PartitionStatus(tp[1], owner, host, start, done, end, lag, lost))
    return Status(name, group.state, group.instances, sum(row.lag for row in rows), rows)
