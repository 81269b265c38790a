"""What the partitions of one instance ask the cluster, and the checks that must pass before any of them folds."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiokafka import AIOKafkaConsumer, TopicPartition

from itemfold.errors import ItemfoldError
from itemfold.kafka.asking import group_offsets, patiently
from itemfold.kafka.config import OperatorConfig
from itemfold.kafka.connection import connected
from itemfold.kafka.topics import RAW, Layout, admin_client, inspect_topics
from itemfold.kafka.transactions import PARTITION_COUNT_NOTE

ASK_SECONDS = 20


@dataclass(frozen=True)
class Survey:
    layout: Layout
    group_offsets: dict[int, int]
    """What the group has committed. Only for cross-checks: the offset to go on from is stored with the state."""


def partition_count_changed(before: int | str, now: int) -> ItemfoldError:
    return ItemfoldError(
        f"the topics have {now} partitions, but the state was made with {before}, so sessions now hash to partitions "
        "that do not have their state. Create topics under a new --prefix and publish to those"
    )


class Cluster:
    def __init__(self, config: OperatorConfig, offsets: AIOKafkaConsumer) -> None:
        self._config = config
        self._offsets = offsets
        self._surveying = asyncio.Lock()
        self._latest: tuple[float, Survey] | None = None

    async def survey(self) -> Survey:
        """Check the topics as they are now. Partitions that ask at the same time share one answer."""
        asked = time.monotonic()
        async with self._surveying:
            if self._latest is None or self._latest[0] < asked:
                self._latest = time.monotonic(), await patiently(self._survey)
            return self._latest[1]

    async def _survey(self) -> Survey:
        connection = self._config.connection
        async with admin_client(connection) as admin:
            layout = await inspect_topics(admin, connection)
            committed = await group_offsets(admin, self._config.group_id)
        ours = {tp.partition: offset for tp, offset in committed.items() if tp.topic == connection.topic(RAW)}
        for offset in ours.values():
            _, noted, count = (offset.metadata or "").partition(PARTITION_COUNT_NOTE)
            if noted and count != str(layout.partitions):
                raise partition_count_changed(count, layout.partitions)
        return Survey(layout, {partition: offset.offset for partition, offset in ours.items()})

    async def bounds(self, name: str, partition: int) -> range:
        """A partition's offsets, with those of open transactions: the read_committed end can stop short."""
        tp = TopicPartition(self._config.connection.topic(name), partition)
        async with asyncio.timeout(ASK_SECONDS):
            return range((await self._offsets.beginning_offsets([tp]))[tp], (await self._offsets.end_offsets([tp]))[tp])

    @asynccontextmanager
    async def reader(self, name: str, partition: int, offset: int) -> AsyncIterator[AIOKafkaConsumer]:
        """A read_committed consumer of one partition, which holds at most one fetch and never resets its offset."""
        connection = self._config.connection
        consumer = AIOKafkaConsumer(
            **connection.client_options(),
            isolation_level="read_committed",
            auto_offset_reset="none",
            enable_auto_commit=False,
            consumer_timeout_ms=1000,
        )
        async with connected(consumer, connection):
            tp = TopicPartition(connection.topic(name), partition)
            consumer.assign([tp])
            consumer.seek(tp, offset)
            yield consumer


@asynccontextmanager
async def open_cluster(config: OperatorConfig) -> AsyncIterator[Cluster]:
    offsets = AIOKafkaConsumer(**config.connection.client_options(), isolation_level="read_uncommitted")
    async with connected(offsets, config.connection):
        yield Cluster(config, offsets)
