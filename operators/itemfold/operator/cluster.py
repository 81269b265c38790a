"""Asks the cluster about topics and offsets for an instance's partitions, and checks them before any folds."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from urllib.parse import parse_qsl

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import open_admin, retry_transient
from itemfold.kafka.client.reading import Reader, TopicPartition, open_reader
from itemfold.kafka.topics import RAW, TopicMetadata, inspect_topics
from itemfold.operator.config import OperatorConfig

ASK_SECONDS = 20
WAIT_MS = 250
"""How long a broker keeps an idle fetch, and so the longest that a partition which starts waits for its first."""
LINGER_MS = 40


@dataclass(frozen=True)
class ClusterSnapshot:
    metadata: TopicMetadata
    group_offsets: dict[int, int]
    """What the group has committed. Only for cross-checks: the offset to go on from is stored with the state."""


def partition_count_changed(before: int | str, now: int) -> ItemfoldError:
    return ItemfoldError(
        f"the topics have {now} partitions, but the state was made with {before}, so sessions now hash to partitions "
        "that do not have their state. Create topics under a new --prefix and publish to those"
    )


class Cluster:
    def __init__(self, config: OperatorConfig, offsets: Reader, records: Reader) -> None:
        self._config = config
        self._offsets, self._records = offsets, records
        self.one_large_fold = asyncio.Lock()
        """Bounds the instance's memory: a large record takes many times its size while it is folded."""
        self._refreshing = asyncio.Lock()
        self._latest: tuple[float, ClusterSnapshot] | None = None

    async def snapshot(self) -> ClusterSnapshot:
        """Check the topics as they are now. Partitions that ask at the same time share one answer."""
        asked = time.monotonic()
        async with self._refreshing:
            if self._latest is None or self._latest[0] < asked:
                self._latest = time.monotonic(), await retry_transient(self._read_snapshot)
            return self._latest[1]

    async def _read_snapshot(self) -> ClusterSnapshot:
        connection = self._config.connection
        async with open_admin(connection) as admin:
            metadata = await inspect_topics(admin, connection)
            committed = await admin.group_offsets(self._config.group_id)
        ours = {number: found for (topic, number), found in committed.items() if topic == connection.topic(RAW)}
        for _, note in ours.values():
            self._check_note(dict(parse_qsl(note, keep_blank_values=True)), metadata.partitions)
        return ClusterSnapshot(metadata, {partition: offset for partition, (offset, _) in ours.items()})

    def _check_note(self, noted: dict[str, str], partitions: int) -> None:
        """Refuse a change that the state of any partition forbids, before a partition with no state takes it up."""
        if noted.get("partitions", str(partitions)) != str(partitions):
            raise partition_count_changed(noted["partitions"], partitions)
        if noted.get("namespace", own := self._config.settings.namespace) != own:
            raise ItemfoldError(
                f"the state was made under the namespace {noted['namespace']!r}, not {own!r}. "
                "Keep that namespace, or start afresh under a new --prefix"
            )

    async def bounds(self, name: str, partition: int) -> range:
        """Return a partition's offsets, with those of open transactions: the read_committed end can stop short."""
        tp = self._config.connection.topic(name), partition
        async with asyncio.timeout(ASK_SECONDS):
            return range((await self._offsets.starts([tp]))[tp], (await self._offsets.ends([tp]))[tp])

    @contextmanager
    def reader(self, name: str, partition: int) -> Iterator[tuple[Reader, TopicPartition]]:
        """Lend a partition its part of the instance's one reader."""
        with closing(self._records.share()) as reader:
            yield reader, (self._config.connection.topic(name), partition)


@asynccontextmanager
async def open_cluster(config: OperatorConfig) -> AsyncIterator[Cluster]:
    linger_ms = min(LINGER_MS, config.commit_interval_ms // 4)
    async with (
        open_reader(config.connection, committed=False) as offsets,
        open_reader(config.connection, wait_ms=WAIT_MS, linger_ms=linger_ms) as records,
    ):
        yield Cluster(config, offsets, records)
