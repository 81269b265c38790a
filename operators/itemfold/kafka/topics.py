"""Creating a deployment's topics, and checking that they are as the operator needs them."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import Admin, open_admin, patiently
from itemfold.kafka.connection import Connection
from itemfold.wire.events import OUTPUT_TOPICS
from itemfold.wire.records import MAX_RECORD_BYTES

RAW = "raw"
STATE = "state"
ALL_TOPICS = (RAW, *OUTPUT_TOPICS, STATE)

HOUR_MS = 3_600_000
APPEAR_SECONDS = 5
SMALLEST_MESSAGE_LIMIT = 64 * 1024
MESSAGE_HEADROOM = 1024 * 1024
"""Room above the largest input record, for an event's own fields and Kafka's framing."""


@dataclass(frozen=True)
class Layout:
    """What the operator needs to know about the topics it found."""

    partitions: int
    raw_topic_id: str
    state_topic_id: str
    tombstone_retention_ms: int
    max_message_bytes: int
    """The smallest limit among the topics that the operator writes."""


def topic_settings(name: str, max_record_bytes: int = MAX_RECORD_BYTES) -> dict[str, str]:
    settings = {"cleanup.policy": "delete", "max.message.bytes": str(max_record_bytes + MESSAGE_HEADROOM)}
    if name == STATE:
        settings |= {
            "cleanup.policy": "compact",
            # The cleaner never touches the newest segment, so it has to roll.
            "segment.bytes": str(128 * 1024 * 1024),
            "segment.ms": str(24 * HOUR_MS),
            # A local store that has been away for half of this is rebuilt.
            "delete.retention.ms": str(24 * HOUR_MS),
        }
    return settings


async def create_topics(
    connection: Connection, partitions: int, replicas: int = -1, max_record_bytes: int = MAX_RECORD_BYTES
) -> list[str]:
    """Create the topics that are missing and return their names. Existing ones are checked, never changed."""
    async with open_admin(connection) as admin:
        existing = await patiently(lambda: admin.partition_counts(map(connection.topic, ALL_TOPICS)))
        if other := [f"{topic} has {count}" for topic, count in existing.items() if count != partitions]:
            raise ItemfoldError(
                f"asked for {partitions} partitions, but {', '.join(other)}. "
                "Sessions cannot move between partitions: to change the count, use a new --prefix"
            )
        wanted = {connection.topic(name): topic_settings(name, max_record_bytes) for name in ALL_TOPICS}
        if missing := {topic: settings for topic, settings in wanted.items() if topic not in existing}:
            await patiently(lambda: admin.create(missing, partitions, replicas))
            await patiently(lambda: _wait_to_appear(admin, list(missing)))
        await patiently(lambda: inspect_topics(admin, connection))
    return list(missing)


async def _wait_to_appear(admin: Admin, topics: list[str]) -> None:
    """If they never do, the check that follows says so."""
    with suppress(TimeoutError):
        async with asyncio.timeout(APPEAR_SECONDS):
            while len(await admin.partition_counts(topics)) < len(topics):
                await asyncio.sleep(0.05)


async def inspect_topics(admin: Admin, connection: Connection) -> Layout:
    """Raise an error that names what is wrong with the topics, if anything is."""
    counts = await require_topics(admin, map(connection.topic, ALL_TOPICS))
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{topic} has {count}" for topic, count in counts.items())
        raise ItemfoldError(f"partition counts must agree, but {listed}. Create new topics under a new --prefix")
    written = await admin.settings([connection.topic(name) for name in ALL_TOPICS if name != RAW])
    state = connection.topic(STATE)
    if (policy := written[state]["cleanup.policy"]) != "compact":
        raise ItemfoldError(f"{state} has cleanup.policy={policy}, which loses state. Set it to compact")
    limit, tightest = min((int(settings["max.message.bytes"]), topic) for topic, settings in written.items())
    if limit < SMALLEST_MESSAGE_LIMIT:
        raise ItemfoldError(f"{tightest} has max.message.bytes={limit}. Set it to {SMALLEST_MESSAGE_LIMIT} or more")
    raw = connection.topic(RAW)
    shapes = await admin.shapes_of_all([raw, state])
    return Layout(
        partitions=counts[state],
        raw_topic_id=shapes[raw].id,
        state_topic_id=shapes[state].id,
        tombstone_retention_ms=int(written[state]["delete.retention.ms"]),
        max_message_bytes=limit,
    )


async def require_topics(admin: Admin, topics: Iterable[str]) -> dict[str, int]:
    """The partition count of each topic, or an error that names the missing ones."""
    wanted = list(topics)
    counts = await admin.partition_counts(wanted)
    if missing := [topic for topic in wanted if topic not in counts]:
        raise ItemfoldError(
            f"missing topics: {', '.join(missing)}. Run `itemfold topics create`, or allow this user to describe them"
        )
    return counts
