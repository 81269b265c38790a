"""A restored partition at work: fetch, fold, commit. It lasts until it is asked to stop, or anything fails.

Nothing is fetched ahead beyond one response, and nothing is folded during a commit, so a slow broker slows the
partition down and memory stays level.
"""

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.reading import Fetched, Reader, Shard
from itemfold.kafka.client.writing import Headers
from itemfold.kafka.headers import read_message
from itemfold.observe.metrics import OperatorMetrics
from itemfold.operator.restore import wall_clock_ms
from itemfold.operator.transactions import Transactions
from itemfold.state.store import LocalStore, Provenance
from itemfold.state.stored_folder import Events, StoredFolder

RECORDS_AT_ONCE = 150
"""Between two turns of the event loop, which the other partitions and the heartbeats need."""
TRANSACTION_BYTES = 4 * 1024 * 1024
IDLE_POLL_SECONDS = 0.25
CAUGHT_UP_PAUSE_SECONDS = 0.02
LOCAL_COMMIT_SECONDS = 2


class Folding:
    def __init__(
        self,
        folder: StoredFolder,
        store: LocalStore,
        provenance: Provenance,
        transactions: Transactions,
        metrics: OperatorMetrics,
    ) -> None:
        self._folder, self._store, self._transactions, self._metrics = folder, store, transactions, metrics
        self._provenance = self._stored_provenance = provenance
        self._partition = provenance.partition
        self._committed = self._folded = folder.checkpoint.next_offset or 0
        self._due_at = self._stored_at = 0.0
        self._busy_seconds = 0.0
        self._first_timestamp_ms: int | None = None

    async def run(
        self, reader: Reader, shard: Shard, interval: float, stopping: asyncio.Event, alive: Callable[[], None]
    ) -> None:
        lag = self._metrics.lag.labels(self._partition)
        self._report_state()
        while not stopping.is_set():
            alive()
            wait = IDLE_POLL_SECONDS
            if self._folded > self._committed:
                wait = min(max(self._due_at - time.monotonic(), CAUGHT_UP_PAUSE_SECONDS), wait)
            if fetched := await self._fetch(reader, wait):
                self._fold(fetched, shard[0])
            self._folded = await reader.position(shard)  # Past any transaction markers.
            end = reader.known_end(shard) or 0
            caught_up = not fetched or self._folded >= end
            due_in = self._due_at - time.monotonic()
            # With a backlog it is this partition's own work that counts. By the clock, many busy partitions
            # would each commit after a sliver of work.
            due = due_in <= 0 if caught_up else self._busy_seconds >= interval
            if self._folded > self._committed and (due or self._transactions.size_bytes >= TRANSACTION_BYTES):
                started = time.monotonic()
                await self.commit()
                # What came in during a slow commit must get into the next one.
                self._due_at = max(started + interval, time.monotonic() + interval / 4)
            else:
                await asyncio.sleep(min(max(due_in, 0), CAUGHT_UP_PAUSE_SECONDS) if caught_up else 0)
            lag.set(max(end - self._committed, 0))
            if time.monotonic() - self._stored_at >= LOCAL_COMMIT_SECONDS:
                await self._commit_locally()
        if self._folded > self._committed:
            await self.commit()
        await self._commit_locally()

    async def _fetch(self, reader: Reader, seconds: float) -> list[Fetched]:
        try:
            fetched = await reader.fetch(seconds, RECORDS_AT_ONCE)
        except UnicodeDecodeError:
            raise ItemfoldError(
                f"partition {self._partition}: a record at or soon after offset {self._folded} has a header whose name "
                "is not UTF-8, which aiokafka cannot read past. Delete the records up to it, then --accept-input-gap"
            ) from None
        return next(iter(fetched.values()), [])

    def _fold(self, fetched: list[Fetched], topic: str) -> None:
        """Each step runs over all the records before the next, which keeps its code in the processor's caches."""
        started, now_ms, folder = time.monotonic(), wall_clock_ms(), self._folder
        outputs: list[tuple[Events, int, Headers]] = []
        for record, trace in [read_message(message, topic, self._partition) for message in fetched]:
            # Outputs take their input's timestamp, unless the broker could refuse it.
            input_ms = record.timestamp_ms
            output_ms = now_ms if input_ms is None or input_ms > now_ms else input_ms
            if events := folder.fold(record).events:
                outputs.append((events, output_ms, trace))
            if input_ms is not None and (expired := folder.advance_time(input_ms)):
                outputs.append((expired, output_ms, []))
        for output in outputs:
            self._transactions.add(*output)
        self._first_timestamp_ms = self._first_timestamp_ms or fetched[0].timestamp
        self._busy_seconds += time.monotonic() - started

    async def skip_gap(self, earliest: int, input_topic_id: str) -> None:
        """Mark the open sessions incomplete, and only then move on to the earliest record."""
        for events in self._folder.mark_input_gap():
            self._transactions.add(events, wall_clock_ms(), [])
            await self.commit()
        self._folded, self._folder.checkpoint.input_topic_id = earliest, input_topic_id
        await self.commit()

    async def commit(self) -> None:
        """If this raises, the outcome is unknown. The next producer to start settles it, and a restore learns it."""
        started = time.monotonic()
        self._folder.checkpoint.next_offset = self._folded
        state_offset = await self._transactions.commit(self._folder.take_changes(), self._folded)
        self._provenance = replace(self._provenance, next_offset=state_offset, current_at_ms=wall_clock_ms())
        self._committed, self._busy_seconds = self._folded, 0.0
        self._metrics.commit_duration.observe(time.monotonic() - started)
        if self._first_timestamp_ms is not None:
            self._metrics.latency.observe(max(wall_clock_ms() - self._first_timestamp_ms, 0) / 1000)
            self._first_timestamp_ms = None
        self._metrics.add(self._folder.take_counts())
        self._report_state()

    async def _commit_locally(self) -> None:
        """The local store may trail Kafka, but must never hold what Kafka has not committed."""
        if self._folded == self._committed and self._provenance != self._stored_provenance:
            await asyncio.to_thread(self._store.commit, self._provenance)
            self._stored_provenance, self._stored_at = self._provenance, time.monotonic()
            self._metrics.state_bytes.labels(self._partition).set(self._store.size_bytes())

    def _report_state(self) -> None:
        metrics, partition, gauges = self._metrics, self._partition, self._folder.gauges
        metrics.sessions.labels(partition).set(gauges.sessions)
        metrics.open_turns.labels(partition).set(gauges.open_turns)
        metrics.open_responses.labels(partition).set(gauges.open_responses)
        metrics.waiting_calls.labels(partition).set(gauges.waiting_calls)
        metrics.cached_index_rows.labels(partition).set(self._folder.cache.rows)
