"""Topics and groups, on a cluster that may not be ready to answer, as when it is new or is moving a coordinator."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment
from aiokafka.protocol.commit import OffsetFetchRequest

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.connecting import client_options, connected
from itemfold.kafka.client.internals.network import send_request
from itemfold.kafka.client.reading import TopicPartition
from itemfold.kafka.client.retrying import Retries
from itemfold.kafka.client.topic_ids import TopicInfo, describe_topics
from itemfold.kafka.connection import Connection, Unreachable

RETRY_DEADLINE_SECONDS = 30
RETRY_SECONDS = 0.2

Answer = TypeVar("Answer")


async def retry_transient(ask: Callable[[], Awaitable[Answer]]) -> Answer:
    """Ask again for as long as Kafka says that its error will pass, up to a deadline."""
    last = "no answer"

    def is_transient(error: Exception) -> bool:
        nonlocal last
        last = type(error).__name__
        return isinstance(error, errors.KafkaError) and error.retriable

    try:
        async with asyncio.timeout(RETRY_DEADLINE_SECONDS):
            async for attempt in Retries(is_transient, RETRY_SECONDS):
                with attempt:
                    answer = await ask()
        return answer
    except TimeoutError:
        raise Unreachable(
            f"Kafka was not ready within {RETRY_DEADLINE_SECONDS} s ({last}): check its brokers"
        ) from None


def _raise_if_transient(code: int) -> None:
    """Raise the error for a code if it is transient. The admin client returns most errors as codes."""
    if (error := errors.for_code(code)).retriable:
        raise error()


class Group(NamedTuple):
    state: str
    instances: int
    owners: dict[TopicPartition, tuple[str, str]]
    """The client id and host of each partition's owner."""


class Admin:
    def __init__(self, client: AIOKafkaAdminClient) -> None:
        self._client = client

    async def describe(self, topics: Iterable[str]) -> dict[str, TopicInfo]:
        """Return those of the topics that exist. Asking does not make a broker create any."""
        return await describe_topics(self._client, topics)

    async def settings(self, topics: list[str]) -> dict[str, dict[str, str]]:
        responses = await self._client.describe_configs([ConfigResource(ConfigResourceType.TOPIC, t) for t in topics])
        settings = {}
        for response in responses:
            for code, _, _, topic, entries in response.resources:
                _raise_if_transient(code)
                if code:
                    raise ItemfoldError(f"cannot read the settings of {topic}: {errors.for_code(code).__name__}")
                settings[topic] = {name: value for name, value, *_ in entries}
        return settings

    async def create(
        self, topics: Mapping[str, dict[str, str]], partitions: int, replicas: int, *, dry_run: bool = False
    ) -> str | None:
        """Create topics, and return the broker's message if it refuses their settings."""
        wanted = [NewTopic(name, partitions, 1, topic_configs=settings) for name, settings in topics.items()]
        for topic in wanted:
            topic.replication_factor = replicas  # The constructor refuses -1, which asks for the broker's default.
        for name, code, *message in (await self._client.create_topics(wanted, validate_only=dry_run)).topic_errors:
            _raise_if_transient(code)
            if code in (
                errors.PolicyViolationError.errno,
                errors.InvalidConfigurationError.errno,
                errors.InvalidRequestError.errno,
            ):
                return f"{name}: {message[0]}"
            if code == errors.InvalidReplicationFactorError.errno:
                raise ItemfoldError(
                    f"cannot create {name}: the cluster has too few brokers. Lower --replication-factor"
                )
            if code not in (0, errors.TopicAlreadyExistsError.errno):
                raise ItemfoldError(f"cannot create {name}: {errors.for_code(code).__name__}: {message[0]}")
        return None

    async def group_offsets(self, group: str) -> dict[TopicPartition, tuple[int, str]]:
        """Return the group's offsets with their metadata.

        aiokafka's own call answers "nothing" while the coordinator loads.
        """
        coordinator = await self._client.find_coordinator(group)
        response = await send_request(self._client, OffsetFetchRequest(group, None), coordinator)
        rows = [(topic, *row) for topic, partitions in response.topics for row in partitions]
        for code in filter(None, [response.error_code, *(row[-1] for row in rows)]):
            raise errors.for_code(code)(group)
        return {(topic, number): (offset, note or "") for topic, number, offset, note, _ in rows if offset >= 0}

    async def group(self, name: str) -> Group:
        (response,) = await self._client.describe_consumer_groups([name])
        code, _, state, _, _, members, *_ = response.groups[0]
        if code:
            raise errors.for_code(code)(name)
        owners = {
            tp: (client_id, host.lstrip("/"))
            for _, client_id, host, _, assignment in members
            if assignment  # Empty during a rebalance.
            for tp in ConsumerProtocolMemberAssignment.decode(assignment).partitions()
        }
        # Kafka calls a group that has never existed dead.
        return Group("Empty" if state == "Dead" else state, len(members), owners)


@asynccontextmanager
async def open_admin(connection: Connection) -> AsyncIterator[Admin]:
    async with connected(AIOKafkaAdminClient(**client_options(connection)), connection) as client:
        yield Admin(client)
