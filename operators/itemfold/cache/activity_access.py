"""Finds out whether Kafka lets the cache read `activity`, which it can do without."""

from itemfold.kafka.client.admin import Admin, retry_transient
from itemfold.kafka.client.failures import KafkaError, is_fatal
from itemfold.kafka.client.reading import OffsetsGone, open_reader
from itemfold.kafka.connection import Connection

RECHECK_SECONDS = 5
_ANSWER_SECONDS = 2
_PAST_ANY_END = 2**62


async def why_unreadable(connection: Connection, admin: Admin) -> str | None:
    """Return what the cache lacks to read `activity`, or None if no broker refuses it."""
    topic = connection.topic("activity")
    lack = f"allow this user to read {topic}, or pass --no-activity"
    if not (described := await retry_transient(lambda: admin.describe([topic]))):
        return f"{topic} is missing or hidden: create it and {lack}"
    # Only a fetch shows the right to read. A broker checks that before the offset, so nothing is transferred.
    async with open_reader(connection, wait_ms=1) as reader:
        reader.read_from({(topic, number): _PAST_ANY_END for number in range(described[topic].partitions)})
        try:
            await reader.fetch(_ANSWER_SECONDS)
        except OffsetsGone:
            pass
        except KafkaError as error:
            if not is_fatal(error):
                raise
            return lack
    return None
