"""Fetches, folds and commits a restored partition, until it is asked to stop or anything fails.

Nothing is fetched ahead beyond one response, and nothing is folded during a commit, so a slow broker slows the
partition down and memory stays level.
"""

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.reading import FetchedRecord, Reader, TopicPartition
from itemfold.kafka.headers import read_message
from itemfold.observe.logs import log
from itemfold.observe.metrics import OperatorMetrics
from itemfold.operator.commit_policy import CommitPolicy, Progress
from itemfold.operator.restore import wall_clock_ms
from itemfold.operator.transactions import Transactions
from itemfold.state.store import LocalStore, StoreCheckpoint
from itemfold.state.stored_folder import StoredFolder

RECORDS_AT_ONCE = 150
"""How many to fold before yielding to the event loop, which the other partitions and the heartbeats need."""
IDLE_SECONDS = 1
"""How often an idle partition shows that it is alive."""
LOCAL_COMMIT_SECONDS = 2
SCRUBBING_SHARE = 0.01
LARGE_BYTES = 1024 * 1024
MOST_AHEAD_MS = 3_600_000
"""A timestamp further ahead of the clock expires nothing. Kafka 4 refuses such records by default."""


class FoldLoop:
    def __init__(
        self,
        reader: Reader,
        tp: TopicPartition,
        folder: StoredFolder,
        store: LocalStore,
        store_checkpoint: StoreCheckpoint,
        transactions: Transactions,
        metrics: OperatorMetrics,
    ) -> None:
        self._reader, self._tp = reader, tp
        self._folder, self._store, self._transactions, self._metrics = folder, store, transactions, metrics
        self._store_checkpoint = self._saved_checkpoint = store_checkpoint
        self._partition = store_checkpoint.partition
        self._committed = self._folded = folder.checkpoint.next_offset or 0
        self._progress = Progress()
        self._stored_at = self._scrub_at = 0.0
        self._is_stopping = False
        names = "sessions", "open_turns", "open_responses", "waiting_calls"
        self._gauges = {name: getattr(metrics, name).labels(self._partition) for name in names}
        self._first_timestamp_ms: int | None = None

    def stop(self) -> None:
        self._is_stopping = True
        self._reader.wake()

    async def run(
        self, policy: CommitPolicy, group_offset: int, alive: Callable[[], None], one_large_fold: asyncio.Lock
    ) -> None:
        """Fetch, fold and commit until stopped."""
        lag = self._metrics.lag.labels(self._partition)
        self._reader.read_from({self._tp: self._folded})
        self._progress = Progress(is_offset_stale=group_offset != self._committed)
        self._report_state()
        while not self._is_stopping:
            alive()
            await self._fetch_and_fold(
                min(policy.due_at(self._progress) - time.monotonic(), IDLE_SECONDS), one_large_fold
            )
            if policy.due_at(self._progress) <= (now := time.monotonic()):
                await self._commit(with_offset=policy.commits_offset(self._progress, now))
            elif self._progress.is_behind:
                await asyncio.sleep(0)
            if (end := self._reader.known_end(self._tp)) is not None:
                lag.set(max(end - self._committed, 0))
            if time.monotonic() - self._stored_at >= LOCAL_COMMIT_SECONDS:
                await self._commit_locally()
            if self._folder.checkpoint.erasures > self._store_checkpoint.scrubbed:
                await self._scrub_if_due(alive)
        if self._folded > self._committed or self._progress.is_offset_stale:
            await self._commit()
        await self._commit_locally()

    async def _fetch_and_fold(self, seconds: float, one_large_fold: asyncio.Lock) -> None:
        reader, tp, progress = self._reader, self._tp, self._progress
        if fetched := (await reader.fetch(seconds, RECORDS_AT_ONCE)).get(tp):
            if sum([len(record.value or b"") for record in fetched]) > LARGE_BYTES:
                async with one_large_fold:
                    await self._fold_in_thread(fetched, tp[0])
            else:
                self._fold(fetched, tp[0])
        if (position := reader.positions[tp]) > self._folded:
            self._folded, progress.folded_at = position, time.monotonic()
            progress.size_bytes, progress.is_awaited = self._transactions.size_bytes, self._transactions.is_awaited
            progress.is_behind = position < (reader.known_end(tp) or 0)
            progress.was_behind |= progress.is_behind

    async def _fold_in_thread(self, fetched: list[FetchedRecord], topic: str) -> None:
        """Fold in a thread, so that heartbeats go on. The store must not be closed under it."""
        folding = asyncio.ensure_future(asyncio.to_thread(self._fold, fetched, topic))
        try:
            await asyncio.shield(folding)
        finally:
            await asyncio.wait([folding])

    def _fold(self, fetched: list[FetchedRecord], topic: str) -> None:
        """Fold the records, emptying `fetched`.

        Their events are encoded and freed while they are in the processor's caches.
        """
        started, now_ms, folder, add = time.monotonic(), wall_clock_ms(), self._folder, self._transactions.add
        self._first_timestamp_ms = self._first_timestamp_ms or fetched[0].timestamp
        fetched.reverse()
        while fetched:
            record, trace = read_message(fetched.pop(), topic, self._partition)
            input_ms = record.timestamp_ms
            if events := folder.fold(record).events:
                add(events, now_ms, trace)  # Retention counts from this time, so it is not the input's.
            if (
                input_ms is not None
                and input_ms <= now_ms + MOST_AHEAD_MS
                and (expired := folder.advance_time(input_ms))
            ):
                add(expired, now_ms, [])
        self._progress.busy_seconds += time.monotonic() - started

    async def skip_gap(self, earliest: int, input_topic_id: str) -> None:
        """Mark the open sessions incomplete, and only then move on to the earliest record."""
        for events in self._folder.mark_input_gap():
            self._transactions.add(events, wall_clock_ms(), [])
            await self._commit()
        self._folded, self._folder.checkpoint.input_topic_id = earliest, input_topic_id
        await self._commit()

    async def _commit(self, *, with_offset: bool = True) -> None:
        """Commit what has been folded.

        If this raises, the outcome is unknown. The next producer to start settles it, and a restore learns it.
        """
        started = time.monotonic()
        self._folder.checkpoint.next_offset = self._folded
        state_offset = await self._transactions.commit(
            self._folder.take_changes(), self._folded if with_offset else None
        )
        self._store_checkpoint = replace(
            self._store_checkpoint, next_offset=state_offset, current_at_ms=wall_clock_ms()
        )
        self._committed, now = self._folded, time.monotonic()
        offset_at = now if with_offset else self._progress.offset_committed_at
        self._progress = Progress(committed_at=now, offset_committed_at=offset_at, is_offset_stale=not with_offset)
        self._metrics.commit_duration.observe(now - started)
        if self._first_timestamp_ms is not None:
            self._metrics.latency.observe(max(wall_clock_ms() - self._first_timestamp_ms, 0) / 1000)
            self._first_timestamp_ms = None
        counts = self._folder.take_counts()
        if failures := counts.get(("dead_letters", "rule_failed")):
            log.error("a rule failed: see `itemfold dead-letters`", partition=self._partition, records=failures)
        for session in self._folder.take_mixed_sessions():
            log.warning("a session seems to hold unrelated conversations: bind each thread to its own", session=session)
        self._metrics.add(counts)
        self._report_state()

    async def _commit_locally(self) -> None:
        """Commit the local store. It may trail Kafka, but must never hold what Kafka has not committed."""
        if self._folded == self._committed and self._store_checkpoint != self._saved_checkpoint:
            self._store.flush()
            await asyncio.to_thread(self._store.commit, self._store_checkpoint)
            self._saved_checkpoint, self._stored_at = self._store_checkpoint, time.monotonic()
            self._metrics.state_bytes.labels(self._partition).set(self._store.size_bytes())

    async def _scrub_if_due(self, alive: Callable[[], None]) -> None:
        """Rewrite the local store after an erasure.

        The partition waits meanwhile, so a large store is rewritten seldom.
        """
        if self._folded > self._committed or (started := time.monotonic()) < self._scrub_at:
            return
        await self._commit_locally()
        scrubbing = asyncio.ensure_future(asyncio.to_thread(self._store.scrub))
        while not (await asyncio.wait([scrubbing], timeout=1))[0]:
            alive()
        self._scrub_at = started + (time.monotonic() - started) / SCRUBBING_SHARE
        try:
            scrubbing.result()
            self._store_checkpoint = replace(self._store_checkpoint, scrubbed=self._folder.checkpoint.erasures)
        except ItemfoldError as error:
            log.error("cannot rewrite the local store after an erasure", partition=self._partition, cause=str(error))
            self._scrub_at += 60

    def _report_state(self) -> None:
        for name, gauge in self._gauges.items():
            gauge.set(getattr(self._folder.gauges, name))
        self._metrics.cached_index_rows.labels(self._partition).set(self._folder.cache.rows)
