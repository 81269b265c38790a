"""One partition's transactional producer. Starting it fences the partition's previous owner."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from urllib.parse import quote, urlencode

from itemfold.kafka.client.reading import TopicPartition
from itemfold.kafka.client.writing import Batches, GroupOffset, Headers, Writer, open_writer
from itemfold.kafka.headers import cloudevent_headers
from itemfold.kafka.topics import RAW, STATE, TopicMetadata
from itemfold.operator.commit_policy import is_awaited
from itemfold.operator.config import OperatorConfig
from itemfold.state.format import Changes
from itemfold.wire.events import Event, Topic
from itemfold.wire.jsontext import encode

COMMIT_SECONDS = 30
BATCH_BYTES = 512 * 1024


class Transactions:
    """Collects outputs in memory, and sends nothing until `commit`. After any failure it must be thrown away."""

    def __init__(self, writer: Writer, config: OperatorConfig, metadata: TopicMetadata, partition: int) -> None:
        self.size_bytes, self.is_awaited = 0, False
        self._writer, self._config, self._metadata, self._partition = writer, config, metadata, partition
        self._batches: dict[str, Batches] = defaultdict(writer.batches)
        self._source = f"/itemfold/{quote(config.settings.namespace, safe='')}" if config.cloudevents else None
        # This goes with each group offset, where every instance checks it. Version 0.2 needs the count to be last.
        self._note = urlencode({"namespace": config.settings.namespace, "partitions": metadata.partitions})

    def add(self, events: Sequence[tuple[Topic, Event]], timestamp_ms: int, headers: Headers) -> None:
        for topic, event in events:
            all_headers = headers + cloudevent_headers(self._source, topic, event) if self._source else headers
            value, session = encode(event), event.session
            self.size_bytes += len(value)
            if not self.is_awaited:
                self.is_awaited = is_awaited(event)
            self._batches[topic].add(session.encode() if session else None, value, timestamp_ms, all_headers)

    async def commit(self, changes: Changes, group_offset: int | None) -> int:
        """Commit the outputs, the state changes and any group offset together. Return the state's next offset."""
        now_ms, state = int(time.time() * 1000), self._batches[STATE]
        for key, value in changes.items():
            state.add(key, value, now_ms, [])
        written = {self._topic_partition(name): batches for name, batches in self._batches.items()}
        self._batches, self.size_bytes, self.is_awaited = defaultdict(self._writer.batches), 0, False
        raw = self._topic_partition(RAW)
        read = None if group_offset is None else GroupOffset(self._config.group_id, raw, group_offset, self._note)
        async with asyncio.timeout(COMMIT_SECONDS):  # The client retries for ever.
            ends = await self._writer.commit(written, read)
        return ends[self._topic_partition(STATE)]

    def _topic_partition(self, name: str) -> TopicPartition:
        return self._config.connection.topic(name), self._partition


@asynccontextmanager
async def transactions(config: OperatorConfig, metadata: TopicMetadata, partition: int) -> AsyncIterator[Transactions]:
    batch_bytes = min(BATCH_BYTES, metadata.max_message_bytes // 2)
    async with open_writer(
        config.connection, config.compression, batch_bytes, config.transactional_id(partition)
    ) as writer:
        yield Transactions(writer, config, metadata, partition)
