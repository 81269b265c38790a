"""Following a topic from a moment on, through any outage."""

import asyncio
import logging
from collections.abc import AsyncGenerator

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import open_admin, patiently
from itemfold.kafka.client.failures import KafkaError, needs_a_person
from itemfold.kafka.client.reading import Fetched, OffsetsGone, Shard, open_reader
from itemfold.kafka.connection import Connection, Unreachable
from itemfold.kafka.topics import require_topics

log = logging.getLogger("itemfold")

RETRY_SECONDS = 2


async def shards_of(connection: Connection, *names: str) -> list[Shard]:
    topics = list(map(connection.topic, names))
    async with open_admin(connection) as admin:
        counts = await patiently(lambda: require_topics(admin, topics))
    return [(topic, number) for topic in topics for number in range(counts[topic])]


async def tail(
    connection: Connection, shards: list[Shard], since_ms: int
) -> AsyncGenerator[tuple[dict[Shard, list[Fetched]], bool], None]:
    """Committed records, and whether they reach what was there at the start. Raises only if Kafka forbids reading."""
    offsets: dict[Shard, int] = {}
    while True:
        try:
            async with open_reader(connection, wait_ms=100) as reader:
                goals = await reader.ends(shards)
                offsets = offsets or await reader.offsets_at(shards, since_ms)
                reader.read_from(offsets)
                while True:
                    batch = await reader.fetch(0.1)
                    offsets = {shard: await reader.position(shard) for shard in shards}
                    yield batch, all(offsets[shard] >= goals[shard] for shard in shards)
        except OffsetsGone:
            offsets = {}
        except (Unreachable, KafkaError, OSError) as error:
            if needs_a_person(error):
                raise ItemfoldError(f"Kafka refused: {error}") from None
            log.warning("cut off from Kafka: %s", error if isinstance(error, Unreachable) else type(error).__name__)
            await asyncio.sleep(RETRY_SECONDS)
