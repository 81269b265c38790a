"""Bringing a partition's local store up to the end of the state topic, which is the truth."""

import time
from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from itemfold.errors import ItemfoldError
from itemfold.kafka.topics import STATE, TopicMetadata
from itemfold.observe.logs import log
from itemfold.observe.metrics import OperatorMetrics
from itemfold.operator.cluster import Cluster
from itemfold.operator.config import OperatorConfig
from itemfold.state.format import Changes, CorruptState, check_format, unframe
from itemfold.state.store import LocalStore, StoreCheckpoint
from itemfold.wire.vocabulary import RebuildReason

REPORT_SECONDS = 2
STALLED_SECONDS = 60


def wall_clock_ms() -> int:
    return int(time.time() * 1000)


class Restore:
    """Restores one partition once. Its producer must have started, so that nobody else can still commit."""

    def __init__(
        self,
        config: OperatorConfig,
        metrics: OperatorMetrics,
        cluster: Cluster,
        metadata: TopicMetadata,
        partition: int,
    ) -> None:
        self._metrics, self._cluster, self._metadata, self._partition = metrics, cluster, metadata, partition
        self._path = config.store_path(partition)
        self._log = log.bind(partition=partition)

    async def run(self, *, known_corrupt: bool, alive: Callable[[], None]) -> tuple[LocalStore, StoreCheckpoint]:
        bounds = await self._cluster.bounds(STATE, self._partition)
        store, store_checkpoint = self._open(bounds, known_corrupt)
        try:
            started, first = time.monotonic(), store_checkpoint.next_offset
            records = await self._read(store, store_checkpoint, bounds.stop, alive) if first < bounds.stop else 0
            store_checkpoint = replace(store_checkpoint, next_offset=bounds.stop, current_at_ms=wall_clock_ms())
            store.commit(store_checkpoint)
        except BaseException:
            store.close()
            raise
        self._log.info("restored", records=records, from_offset=first, seconds=round(time.monotonic() - started, 3))
        return store, store_checkpoint

    def _open(self, bounds: range, known_corrupt: bool) -> tuple[LocalStore, StoreCheckpoint]:
        reason: RebuildReason | None = "corrupt" if known_corrupt else None if self._path.exists() else "missing"
        if reason is None:
            try:
                with closing(LocalStore(self._path)) as store:
                    store_checkpoint = store.checkpoint()
                reason = self._why_unusable(store_checkpoint, bounds) if store_checkpoint else "missing"
                if store_checkpoint and reason is None:
                    return LocalStore(self._path), store_checkpoint
            except CorruptState:
                reason = "corrupt"
        self._log.info("rebuilding the local store", reason=reason)
        self._metrics.state_rebuilds.labels(reason).inc()
        LocalStore.delete(self._path)
        metadata = self._metadata
        return LocalStore(self._path), StoreCheckpoint(
            metadata.state_topic_id, self._partition, bounds.start, wall_clock_ms()
        )

    def _why_unusable(self, store_checkpoint: StoreCheckpoint, bounds: range) -> RebuildReason | None:
        if (store_checkpoint.topic_id, store_checkpoint.partition) != (self._metadata.state_topic_id, self._partition):
            return "foreign"
        if not bounds.start <= store_checkpoint.next_offset <= bounds.stop:
            return "stale"
        # A tail of one offset is only the last commit's marker. In a longer one, the cleaner may have removed
        # deletions that this store has not seen. Half the retention leaves room for clocks and for the restore.
        has_tail = bounds.stop - store_checkpoint.next_offset > 1
        away_ms = wall_clock_ms() - store_checkpoint.current_at_ms
        return "stale" if has_tail and away_ms > self._metadata.tombstone_retention_ms / 2 else None

    async def _read(
        self, store: LocalStore, store_checkpoint: StoreCheckpoint, end: int, alive: Callable[[], None]
    ) -> int:
        remaining = self._metrics.restore_remaining.labels(self._partition)
        start, records, reported = store_checkpoint.next_offset, 0, time.monotonic()
        remaining.set(end - start)
        with self._cluster.reader(STATE, self._partition) as (reader, tp):
            async for fetched in reader.read_range(tp, start, end, STALLED_SECONDS):
                store.write(self._checked({record.key or b"": record.value for record in fetched}))
                records += len(fetched)
                self._metrics.restored_records.inc(len(fetched))
                position = min(reader.positions[tp], end)
                remaining.set(end - position)
                if time.monotonic() - reported > REPORT_SECONDS:
                    reported = time.monotonic()
                    store.commit(replace(store_checkpoint, next_offset=position))
                    self._log.info("restoring", records=records, offsets_remaining=end - position)
                alive()
        remaining.set(0)
        return records

    def _checked(self, changes: Changes) -> Changes:
        """Return the changes, or stop the operator if the topic itself is damaged."""
        try:
            for key, value in changes.items():
                if value is not None:
                    check_format(value)
                    unframe(key, value)
        except CorruptState:
            raise ItemfoldError(
                f"partition {self._partition} of the state topic holds a record that itemfold did not write. "
                "Reprocess under a new --prefix"
            ) from None
        return changes
