"""Following a topic from a moment on, through any outage."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from itemfold.kafka.client.failures import is_outage
from itemfold.kafka.client.reading import FetchedRecord, OffsetsGone, TopicPartition, open_reader
from itemfold.kafka.client.retrying import Retries
from itemfold.kafka.connection import Connection, Unreachable
from itemfold.kafka.topics import find_topics

log = logging.getLogger("itemfold")

RETRY_SECONDS = 2


async def list_partitions(connection: Connection, *names: str) -> list[TopicPartition]:
    found = await find_topics(connection, *names)
    return [(topic, number) for topic, info in found.items() for number in range(info.partitions)]


class Poll(NamedTuple):
    batch: dict[TopicPartition, list[FetchedRecord]]
    offsets: dict[TopicPartition, int]
    """Where to go on from."""
    ends: dict[TopicPartition, int]
    is_current: bool
    """Whether it has read all that the partitions held when it connected."""


async def follow(connection: Connection, offsets: dict[TopicPartition, int]) -> AsyncGenerator[Poll, None]:
    """Yield committed records, in a poll at least every few seconds.

    Raises OffsetsGone, or ItemfoldError if Kafka forbids reading.
    """
    ends = offsets
    async for attempt in Retries(_is_logged_outage, RETRY_SECONDS):
        if attempt.failures:
            yield Poll({}, offsets, ends, is_current=False)
        with attempt:
            async with open_reader(connection) as reader:
                goals = await reader.ends(offsets)
                reader.read_from(offsets)
                while True:
                    batch = await reader.fetch(0.1)
                    offsets = reader.positions
                    ends = {tp: reader.known_end(tp) or goals[tp] for tp in offsets}
                    yield Poll(batch, offsets, ends, all(offsets[tp] >= goals[tp] for tp in offsets))


async def tail(connection: Connection, tps: list[TopicPartition], since_ms: int) -> AsyncGenerator[Poll, None]:
    """Follow partitions from a moment on, and go past anything that retention removes."""
    async for attempt in Retries(lambda e: isinstance(e, OffsetsGone) or _is_logged_outage(e), RETRY_SECONDS):
        with attempt:
            async with open_reader(connection) as reader:
                offsets = await reader.offsets_at(tps, since_ms)
            async with aclosing(follow(connection, offsets)) as polls:
                async for poll in polls:
                    yield poll


def _is_logged_outage(error: Exception) -> bool:
    if is_so := is_outage(error):
        log.warning("cut off from Kafka: %s", error if isinstance(error, Unreachable) else type(error).__name__)
    return is_so
