"""Questions to a cluster that may not be ready to answer, as when it is new or is moving a coordinator."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.structs import OffsetAndMetadata

from itemfold.kafka.connection import Unreachable

PATIENCE_SECONDS = 30
RETRY_SECONDS = 0.1

Answer = TypeVar("Answer")


async def patiently(ask: Callable[[], Awaitable[Answer]]) -> Answer:
    """Ask again for as long as Kafka says that its error will pass, up to a deadline."""
    last = "no answer"
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                try:
                    return await ask()
                except errors.KafkaError as error:
                    if not error.retriable:
                        raise
                    last = type(error).__name__
                await asyncio.sleep(RETRY_SECONDS)
    except TimeoutError:
        raise Unreachable(f"Kafka was not ready within {PATIENCE_SECONDS} s ({last}): check its brokers") from None


def raise_if_passing(code: int) -> None:
    """The admin client returns most errors as codes, which `patiently` would not see."""
    if (error := errors.for_code(code)).retriable:
        raise error()


async def group_offsets(admin: AIOKafkaAdminClient, group: str) -> dict[TopicPartition, OffsetAndMetadata]:
    """What a group has committed. aiokafka's own call answers "nothing" while the coordinator is loading."""
    response = await admin._send_request(OffsetFetchRequest(group, None), await admin.find_coordinator(group))
    rows = [(topic, *row) for topic, partitions in response.topics for row in partitions]
    for code in filter(None, [response.error_code, *(row[-1] for row in rows)]):
        raise errors.for_code(code)(group)
    return {
        TopicPartition(topic, partition): OffsetAndMetadata(offset, note)
        for topic, partition, offset, note, _ in rows
        if offset >= 0
    }
