"""Who folds each partition and how far behind it is, as the brokers see it."""

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment
from msgspec import Struct

from itemfold.errors import ItemfoldError
from itemfold.kafka.asking import group_offsets, patiently
from itemfold.kafka.connection import Connection, connected
from itemfold.kafka.topics import RAW, admin_client, require_topics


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


class Group(Struct):
    state: str
    instances: int
    owners: dict[TopicPartition, tuple[str, str]]
    committed: dict[TopicPartition, int]


async def read_status(connection: Connection) -> Status:
    name, raw = f"{connection.prefix}.operator", connection.topic(RAW)
    async with admin_client(connection) as admin:
        count = (await patiently(lambda: require_topics(admin, [raw])))[raw]
        try:
            group = await patiently(lambda: _read_group(admin, name))
        except errors.GroupAuthorizationFailedError:
            raise ItemfoldError(f"this user may not describe the group {name}") from None
    # The ends are read last, so that no committed offset is beyond them.
    partitions = [TopicPartition(raw, number) for number in range(count)]
    consumer = AIOKafkaConsumer(**connection.client_options(), isolation_level="read_committed")
    async with connected(consumer, connection):
        starts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
    rows = [_partition_status(group, partition, starts[partition], ends[partition]) for partition in partitions]
    return Status(name, group.state, group.instances, sum(row.lag for row in rows), rows)


def _partition_status(group: Group, partition: TopicPartition, start: int, end: int) -> PartitionStatus:
    owner, host = group.owners.get(partition, (None, None))
    committed = group.committed.get(partition)
    lag = max(0, end - max(start, committed or 0))
    lost = 0 if committed is None else max(0, start - committed)
    return PartitionStatus(partition.partition, owner, host, start, committed, end, lag, lost)


async def _read_group(admin: AIOKafkaAdminClient, name: str) -> Group:
    (response,) = await admin.describe_consumer_groups([name])
    code, _, state, _, _, members, *_ = response.groups[0]
    if code:
        raise errors.for_code(code)(name)
    owners = {
        partition: (client_id, host.lstrip("/"))
        for _, client_id, host, _, assignment in members
        if assignment  # Empty during a rebalance.
        for partition in ConsumerProtocolMemberAssignment.decode(assignment).partitions()
    }
    committed = {partition: found.offset for partition, found in (await group_offsets(admin, name)).items()}
    # Kafka calls a group that has never existed dead.
    return Group("Empty" if state == "Dead" else state, len(members), owners, committed)
