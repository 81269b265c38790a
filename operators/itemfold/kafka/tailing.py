"""Following a topic from a moment on, through any outage."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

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


class Step(NamedTuple):
    batch: dict[Shard, list[Fetched]]
    offsets: dict[Shard, int]
    """Where to go on from."""
    ends: dict[Shard, int]
    is_current: bool
    """Whether it has reached what was there at the start."""


async def follow(connection: Connection, offsets: dict[Shard, int]) -> AsyncGenerator[Step, None]:
    """Committed records, and a step at least every few seconds. Raises OffsetsGone, or if Kafka forbids reading."""
    ends = offsets
    while True:
        try:
            async with open_reader(connection, wait_ms=100) as reader:
                goals = await reader.ends(offsets)
                reader.read_from(offsets)
                while True:
                    batch = await reader.fetch(0.1)
                    offsets = {shard: await reader.position(shard) for shard in offsets}
                    ends = {shard: reader.known_end(shard) or goals[shard] for shard in offsets}
                    yield Step(batch, offsets, ends, all(offsets[shard] >= goals[shard] for shard in offsets))
        except (Unreachable, KafkaError, OSError) as error:
            await _wait_out(error)
            yield Step({}, offsets, ends, is_current=False)


async def tail(connection: Connection, shards: list[Shard], since_ms: int) -> AsyncGenerator[Step, None]:
    """The same from a moment on, and past anything that retention removes."""
    while True:
        try:
            async with open_reader(connection) as reader:
                offsets = await reader.offsets_at(shards, since_ms)
            async with aclosing(follow(connection, offsets)) as steps:
                async for step in steps:
                    yield step
        except (OffsetsGone, Unreachable, KafkaError, OSError) as error:
            await _wait_out(error)


async def _wait_out(error: Exception) -> None:
    if needs_a_person(error):
        raise ItemfoldError(f"Kafka refused: {error}") from None
    log.warning("cut off from Kafka: %s", error if isinstance(error, Unreachable) else type(error).__name__)
    await asyncio.sleep(RETRY_SECONDS)
