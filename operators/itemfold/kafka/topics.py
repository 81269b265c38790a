"""A deployment's topics, and the check that they are as the operator needs them."""

from collections.abc import Iterable
from dataclasses import dataclass

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import Admin, open_admin, retry_transient
from itemfold.kafka.client.topic_ids import TopicInfo
from itemfold.kafka.connection import RAW as RAW
from itemfold.kafka.connection import Connection
from itemfold.wire.events import OUTPUT_TOPICS
from itemfold.wire.records import MAX_RECORD_BYTES

STATE = "state"
ALL_TOPICS = (RAW, *OUTPUT_TOPICS, STATE)

HOUR_MS = 3_600_000
SMALLEST_MESSAGE_LIMIT = 64 * 1024
MESSAGE_HEADROOM = 1024 * 1024
"""Room above the largest input record, for an event's own fields and Kafka's framing."""


@dataclass(frozen=True)
class TopicMetadata:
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


async def inspect_topics(admin: Admin, connection: Connection) -> TopicMetadata:
    """Raise an error that names what is wrong with the topics, if anything is."""
    found = await require_topics(admin, map(connection.topic, ALL_TOPICS))
    if len({info.partitions for info in found.values()}) > 1:
        listed = ", ".join(f"{topic} has {info.partitions}" for topic, info in found.items())
        raise ItemfoldError(f"partition counts must agree, but {listed}. Create new topics under a new --prefix")
    state = connection.topic(STATE)
    written = await admin.settings([state])
    if (policy := written[state]["cleanup.policy"]) != "compact":
        raise ItemfoldError(f"{state} has cleanup.policy={policy}, which loses state. Set it to compact")
    limit, tightest = await message_limit(admin, connection)
    if limit < SMALLEST_MESSAGE_LIMIT:
        raise ItemfoldError(f"{tightest} has max.message.bytes={limit}. Set it to {SMALLEST_MESSAGE_LIMIT} or more")
    return TopicMetadata(
        partitions=found[state].partitions,
        raw_topic_id=found[connection.topic(RAW)].id,
        state_topic_id=found[state].id,
        tombstone_retention_ms=int(written[state].get("delete.retention.ms") or 24 * HOUR_MS),
        max_message_bytes=limit,
    )


async def message_limit(admin: Admin, connection: Connection) -> tuple[int, str]:
    """Return the smallest `max.message.bytes` among the topics that the operator writes, and that topic."""
    written = await admin.settings([connection.topic(name) for name in ALL_TOPICS if name != RAW])
    return min((int(settings["max.message.bytes"]), topic) for topic, settings in written.items())


class MissingTopics(ItemfoldError):
    """The broker that was asked does not list some of the topics."""


async def require_topics(admin: Admin, topics: Iterable[str]) -> dict[str, TopicInfo]:
    """Return each topic's id and partition count, or raise an error that names the missing topics."""
    wanted = list(topics)
    found = await admin.describe(wanted)
    if missing := [topic for topic in wanted if topic not in found]:
        raise MissingTopics(
            f"missing topics: {', '.join(missing)}. Check --prefix, or allow this user to describe them. "
            "For a new deployment, run `itemfold topics create`"
        )
    return {topic: found[topic] for topic in wanted}


async def find_topics(connection: Connection, *names: str) -> dict[str, TopicInfo]:
    """Connect, and look up some of a deployment's topics by their short names, such as `raw`."""
    async with open_admin(connection) as admin:
        return await retry_transient(lambda: require_topics(admin, map(connection.topic, names)))
