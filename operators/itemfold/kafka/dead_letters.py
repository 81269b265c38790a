"""Reading the dead-letter topic, without joining a group or committing anything."""

import time
from collections.abc import AsyncIterator

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import CONNECT_SECONDS, Connection, connected
from itemfold.kafka.topics import admin_client, require_topics


async def read_dead_letters(connection: Connection) -> AsyncIterator[ConsumerRecord]:
    """Every record that was committed when the reading began, one partition after another."""
    topic = connection.topic("dead-letters")
    async with admin_client(connection) as admin:
        count = (await require_topics(admin, [topic]))[topic]
    consumer = AIOKafkaConsumer(
        **connection.client_options(),
        isolation_level="read_committed",
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        fetch_max_wait_ms=20,
    )
    async with connected(consumer, connection):
        ends = await consumer.end_offsets([TopicPartition(topic, number) for number in range(count)])
        for partition, end in sorted(ends.items()):
            consumer.assign([partition])
            while (position := await consumer.position(partition)) < end:
                for record in await _next_records(consumer, partition, position):
                    if record.offset < end:
                        yield record


async def _next_records(consumer: AIOKafkaConsumer, partition: TopicPartition, position: int) -> list[ConsumerRecord]:
    """Wait for progress. Markers and aborted records move the position and give no record."""
    deadline = time.monotonic() + CONNECT_SECONDS
    while time.monotonic() < deadline:
        records: list[ConsumerRecord] = (await consumer.getmany(timeout_ms=50)).get(partition, [])
        if await consumer.position(partition) > position:
            return records
    raise ItemfoldError(f"Kafka sent nothing of {partition.topic}/{partition.partition} for {CONNECT_SECONDS} s")
