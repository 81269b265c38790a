"""Creating a deployment's topics, and checking that they are as the operator needs them."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from itemfold.errors import ItemfoldError
from itemfold.kafka.asking import patiently, raise_if_passing
from itemfold.kafka.connection import Connection, connected
from itemfold.kafka.topic_ids import topic_shapes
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


@asynccontextmanager
async def admin_client(connection: Connection) -> AsyncIterator[AIOKafkaAdminClient]:
    async with connected(AIOKafkaAdminClient(**connection.client_options()), connection) as admin:
        yield admin


async def create_topics(
    connection: Connection, partitions: int, replicas: int = -1, max_record_bytes: int = MAX_RECORD_BYTES
) -> list[str]:
    """Create the topics that are missing and return their names. Existing ones are checked, never changed."""
    async with admin_client(connection) as admin:
        existing = await patiently(lambda: partition_counts(admin, map(connection.topic, ALL_TOPICS)))
        if other := [f"{topic} has {count}" for topic, count in existing.items() if count != partitions]:
            raise ItemfoldError(
                f"asked for {partitions} partitions, but {', '.join(other)}. "
                "Sessions cannot move between partitions: to change the count, use a new --prefix"
            )
        missing = [
            _new_topic(connection.topic(name), partitions, replicas, topic_settings(name, max_record_bytes))
            for name in ALL_TOPICS
            if connection.topic(name) not in existing
        ]
        if missing:
            await patiently(lambda: _create(admin, missing))
        await patiently(lambda: inspect_topics(admin, connection))
    return [topic.name for topic in missing]


def _new_topic(name: str, partitions: int, replicas: int, settings: dict[str, str]) -> NewTopic:
    topic = NewTopic(name, partitions, 1, topic_configs=settings)
    topic.replication_factor = replicas  # The constructor refuses -1, which asks for the broker's default.
    return topic


async def _create(admin: AIOKafkaAdminClient, topics: list[NewTopic]) -> None:
    response = await admin.create_topics(topics)
    for name, code, *message in response.topic_errors:
        raise_if_passing(code)
        if code not in (0, errors.TopicAlreadyExistsError.errno):
            raise ItemfoldError(f"cannot create {name}: {errors.for_code(code).__name__}: {message[0]}")
    # If they never appear, the check that follows says so.
    with suppress(TimeoutError):
        async with asyncio.timeout(APPEAR_SECONDS):
            while len(await partition_counts(admin, [topic.name for topic in topics])) < len(topics):
                await asyncio.sleep(0.05)


async def inspect_topics(admin: AIOKafkaAdminClient, connection: Connection) -> Layout:
    """Raise an error that names what is wrong with the topics, if anything is."""
    counts = await require_topics(admin, map(connection.topic, ALL_TOPICS))
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{topic} has {count}" for topic, count in counts.items())
        raise ItemfoldError(f"partition counts must agree, but {listed}. Create new topics under a new --prefix")
    written = await _settings(admin, [connection.topic(name) for name in ALL_TOPICS if name != RAW])
    state = connection.topic(STATE)
    if (policy := written[state]["cleanup.policy"]) != "compact":
        raise ItemfoldError(f"{state} has cleanup.policy={policy}, which loses state. Set it to compact")
    limit, tightest = min((int(settings["max.message.bytes"]), topic) for topic, settings in written.items())
    if limit < SMALLEST_MESSAGE_LIMIT:
        raise ItemfoldError(f"{tightest} has max.message.bytes={limit}. Set it to {SMALLEST_MESSAGE_LIMIT} or more")
    raw = connection.topic(RAW)
    shapes = await topic_shapes(admin, [raw, state])
    if len(shapes) < 2:
        raise errors.UnknownTopicOrPartitionError  # This broker has not heard of them yet.
    return Layout(
        partitions=counts[state],
        raw_topic_id=shapes[raw].id,
        state_topic_id=shapes[state].id,
        tombstone_retention_ms=int(written[state]["delete.retention.ms"]),
        max_message_bytes=limit,
    )


async def require_topics(admin: AIOKafkaAdminClient, topics: Iterable[str]) -> dict[str, int]:
    """The partition count of each topic, or an error that names the missing ones."""
    wanted = list(topics)
    counts = await partition_counts(admin, wanted)
    if missing := [topic for topic in wanted if topic not in counts]:
        raise ItemfoldError(
            f"missing topics: {', '.join(missing)}. Run `itemfold topics create`, or allow this user to describe them"
        )
    return counts


async def partition_counts(admin: AIOKafkaAdminClient, topics: Iterable[str]) -> dict[str, int]:
    # Asking for topics by name would make a broker that auto-creates topics create them.
    found = {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics()}
    return {topic: found[topic] for topic in topics if found.get(topic)}


async def _settings(admin: AIOKafkaAdminClient, topics: list[str]) -> dict[str, dict[str, str]]:
    responses = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, t) for t in topics])
    settings = {}
    for response in responses:
        for code, _, _, topic, entries in response.resources:
            raise_if_passing(code)
            if code:
                raise ItemfoldError(f"cannot read the settings of {topic}: {errors.for_code(code).__name__}")
            settings[topic] = {name: value for name, value, *_ in entries}
    return settings
