"""One partition, for as long as this instance owns it.

Every attempt takes the same steps in the same order, and any failure goes back to the first:

1. Start the partition's producer. That fences every earlier one and settles its open transaction.
2. Restore the local store to the end of the state topic.
3. Read the input from the offset stored with that state, folding and committing.

So it is safe for two instances to believe that they own a partition: only the one that started last can
commit, and it has seen all that was committed before.
"""

import asyncio
import time
from contextlib import closing, suppress
from dataclasses import replace

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.failures import cause_of, is_outage, was_fenced
from itemfold.kafka.client.reading import OffsetsGone
from itemfold.kafka.client.retrying import Retries
from itemfold.kafka.client.writing import partition_of
from itemfold.kafka.topics import RAW, TopicMetadata
from itemfold.observe.logs import log
from itemfold.observe.metrics import OperatorMetrics
from itemfold.operator.cluster import Cluster
from itemfold.operator.commit_policy import CommitPolicy
from itemfold.operator.config import OperatorConfig
from itemfold.operator.fold_loop import FoldLoop
from itemfold.operator.input_offset import find_gap, gap_error
from itemfold.operator.restore import Restore
from itemfold.operator.transactions import transactions
from itemfold.state.format import CorruptState
from itemfold.state.store import LocalStore
from itemfold.state.stored_folder import StoredFolder

MAX_BACKOFF_SECONDS = 5


class Partition:
    def __init__(
        self, number: int, config: OperatorConfig, metrics: OperatorMetrics, cluster: Cluster, settled: asyncio.Event
    ) -> None:
        """Prepare to run a partition. `settled` is set while the group is not rebalancing."""
        self.number = number
        self.alive_at = time.monotonic()
        self.folder: StoredFolder | None = None
        """Set while the partition is folding."""
        self.cache_rows = config.cache_rows
        self._config, self._metrics, self._cluster, self._settled = config, metrics, cluster, settled
        self._log = log.bind(partition=number)
        self._loop: FoldLoop | None = None
        self._is_stopping = self._store_is_corrupt = self._was_fenced = False

    async def run(self) -> None:
        """Return once stopped. Raise only what no retry can mend."""
        self._metrics.start_partition(self.number)
        try:
            async for attempt in Retries(self._should_start_again, MAX_BACKOFF_SECONDS):
                if self._is_stopping:
                    break
                with attempt:
                    if attempt.failures:
                        await self._wait_for_the_group()
                    await self._attempt()
        finally:
            self._metrics.end_partition(self.number)

    def stop(self) -> None:
        """Ask it to commit what it has folded, and return from `run`."""
        self._is_stopping = True
        if self._loop:
            self._loop.stop()

    async def _attempt(self) -> None:
        self._alive()
        snapshot = await self._cluster.snapshot()
        metadata, config, number = snapshot.metadata, self._config, self.number
        async with transactions(config, metadata, number) as producer:
            restore = Restore(config, self._metrics, self._cluster, metadata, number)
            known_corrupt, self._store_is_corrupt = self._store_is_corrupt, False
            store, store_checkpoint = await restore.run(known_corrupt=known_corrupt, alive=self._alive)
            with closing(store):
                folder = self._make_folder(store, metadata)
                checkpoint, available = folder.checkpoint, await self._cluster.bounds(RAW, number)
                gap = find_gap(checkpoint, snapshot, number, available)
                if gap and not config.accept_input_gap:
                    raise gap_error(number, gap)
                if checkpoint.next_offset is None:
                    checkpoint.next_offset, checkpoint.input_topic_id = available.start, metadata.raw_topic_id
                    checkpoint.partitions = metadata.partitions
                self._metrics.lag.labels(number).set(max(available.stop - checkpoint.next_offset, 0))
                self._metrics.state_bytes.labels(number).set(store.size_bytes())
                with self._cluster.reader(RAW, number) as (reader, tp):
                    loop = FoldLoop(reader, tp, folder, store, store_checkpoint, producer, self._metrics)
                    if gap:
                        self._log.warning("accepting a gap in the input", gap=gap)
                        await loop.skip_gap(available.start, metadata.raw_topic_id)
                    await self._fold(folder, loop, snapshot.group_offsets.get(number, 0))

    async def _fold(self, folder: StoredFolder, loop: FoldLoop, group_offset: int) -> None:
        self._log.info("folding", offset=folder.checkpoint.next_offset)
        restoring = self._metrics.restoring.labels(self.number)
        policy = CommitPolicy(self._config.commit_interval_ms / 1000)
        self.folder, self._loop = folder, loop
        if self._is_stopping:
            loop.stop()
        restoring.set(0)
        try:
            await loop.run(policy, group_offset, self._alive, self._cluster.one_large_fold)
        finally:
            self.folder = self._loop = None
            restoring.set(1)

    def _make_folder(self, store: LocalStore, metadata: TopicMetadata) -> StoredFolder:
        def is_misplaced(session_id: str) -> bool:
            return partition_of(session_id, metadata.partitions) != self.number

        return StoredFolder(
            replace(self._config.settings, max_event_bytes=metadata.max_message_bytes),
            store=store,
            cache_rows=self.cache_rows,
            idle_retention_ms=self._config.idle_retention_ms,
            erased_retention_ms=self._config.erased_retention_ms,
            is_misplaced=is_misplaced,
        )

    def share_cache(self, rows: int) -> None:
        self.cache_rows = rows
        if self.folder:
            self.folder.cache.max_rows = rows

    def _should_start_again(self, error: Exception) -> bool:
        try:
            if not (is_outage(error) or isinstance(error, OffsetsGone | CorruptState)):
                return False
        except ItemfoldError as refusal:
            raise ItemfoldError(f"partition {self.number}: {refusal}") from None
        cause = cause_of(error)
        self._store_is_corrupt |= isinstance(cause, CorruptState)
        self._was_fenced = was_fenced(cause)
        if not self._is_stopping:
            self._log.warning("starting again", cause=type(cause).__name__, detail=str(cause))
            self._metrics.partition_restarts.inc()
            self._metrics.fencings.inc(self._was_fenced)
        return True

    async def _wait_for_the_group(self) -> None:
        if self._was_fenced:
            # Long enough for a heartbeat to tell an instance that the partition is no longer its own.
            await asyncio.sleep(2 * self._config.heartbeat_ms / 1000)
        while not self._settled.is_set():
            self._alive()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), 1)

    def _alive(self) -> None:
        self.alive_at = time.monotonic()
