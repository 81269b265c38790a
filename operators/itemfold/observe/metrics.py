"""The catalogue of metrics. Every label comes from a closed set, and every series starts at zero."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from itertools import product
from platform import python_version
from typing import Any, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    disable_created_metrics,
)

from itemfold.wire.events import CloseReason, IdKind, IncompleteReason, ItemClass, RejectReason
from itemfold.wire.records import DeadLetterReason
from itemfold.wire.vocabulary import ITEM_TYPES, EchoReason, FeedEnd, RebuildReason, Verdict

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class ProcessMetrics:
    """A registry with the metrics that every process has."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry(auto_describe=True)  # Or a scrape by name finds no `process_*`.
        ProcessCollector(registry=self.registry)
        build = Info("itemfold_build", "The versions of itemfold and Python.", registry=self.registry)
        build.info({"version": version("itemfold"), "python": python_version()})

    def _counter(self, name: str, meaning: str, **labels: Iterable[str]) -> Counter:
        counter = Counter(f"itemfold_{name}", meaning, list(labels), registry=self.registry)
        if labels:
            for values in product(*map(sorted, labels.values())):
                counter.labels(*values)
        return counter

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"itemfold_{name}", meaning, labels, registry=self.registry)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"itemfold_{name}_seconds", meaning, buckets=SECONDS, registry=self.registry)


class OperatorMetrics(ProcessMetrics):
    """What `itemfold run` exports. Counters of records and events move only when their transaction commits."""

    def __init__(self) -> None:
        super().__init__()
        self._by_partition: list[Gauge] = []
        counter, gauge = self._counter, self._partition_gauge
        self.records = counter("records", "Input records, by verdict.", verdict=get_args(Verdict))
        self.input_bytes = counter("input_bytes", "Bytes in the values of input records.")
        self.keyless_records = counter("keyless_records", "Input records that came without a key.")
        self.redeliveries = counter(
            "redeliveries", "Input records that were ignored because their sequence had been seen."
        )
        self.erased_records = counter("erased_records", "Input records of erased sessions, which were dropped.")
        self.misplaced_sessions = counter(
            "misplaced_sessions", "Sessions opened on a partition that their key does not hash to."
        )
        self.diverted_sessions = counter(
            "diverted_sessions", "Conversations that were kept apart because another owner had their session id."
        )
        self.superseded_branches = counter(
            "superseded_branches", "Branches made for the turns of a server that lost its timeline to another."
        )
        self.turns_presumed_dead = counter(
            "turns_presumed_dead", "Turns ended as interrupted because another server took their conversation."
        )
        self.unrelated_threads = counter(
            "unrelated_threads", "Threads that began with none of the history that their session had."
        )
        self.items = counter("items", "Items added.", item_class=get_args(ItemClass), item_type=ITEM_TYPES)
        self.echoes = counter(
            "echoes", "Copies of items that were dropped.", reason=get_args(EchoReason), item_type=ITEM_TYPES
        )
        self.suppressed_bytes = counter(
            "suppressed_bytes", "Bytes in the copies that were dropped.", reason=get_args(EchoReason)
        )
        self.revisions = counter("revisions", "Items revised in place.")
        self.ids_assigned = counter("ids_assigned", "Public ids assigned.", kind=get_args(IdKind))
        self.provider_ids_reused = counter(
            "provider_ids_reused",
            "New items that came under a provider id already in use.",
            kind=("item", "call"),
        )
        self.results = counter(
            "results", "Answers to calls, by whether they were accepted.", outcome=("accepted", *get_args(RejectReason))
        )
        self.dead_letters = counter("dead_letters", "Records rejected.", reason=get_args(DeadLetterReason))
        self.incomplete_timelines = counter(
            "incomplete_timelines",
            "Times a timeline was marked incomplete.",
            reason=get_args(IncompleteReason),
        )
        self.gaps_filled = counter("gaps_filled", "Times a timeline got all of its missing items.")
        self.compactions = counter(
            "compactions",
            "Compactions. `shown` ones came without their result, `captured` ones with it.",
            stage=("shown", "captured"),
        )
        self.sessions_closed = counter(
            "sessions_closed", "Sessions that the operator closed.", reason=get_args(CloseReason)
        )

        self.sessions = gauge("sessions", "Open sessions.")
        self.open_turns = gauge("open_turns", "Turns that have not ended.")
        self.open_responses = gauge("open_responses", "Responses that have not ended.")
        self.waiting_calls = gauge("waiting_calls", "Server requests that wait for an answer.")
        self.lag = gauge("lag_records", "Input records that are still to be folded, counted in offsets.")
        self.restoring = gauge("restoring", "1 while the partition is not ready to fold.")
        self.restore_remaining = gauge("restore_remaining_records", "Offsets of the state topic still to read.")
        self.state_bytes = gauge("state_bytes", "Size of the local store on disk.")
        self.cached_index_rows = gauge("cached_index_rows", "Index rows of the sessions in memory.")

        self.commit_duration = self._seconds("commit_duration", "Time from a transaction's first send to its commit.")
        self.latency = self._seconds(
            "end_to_end_latency", "Time from the timestamp of a transaction's first input record to its commit."
        )
        self.restored_records = counter("restored_records", "Records read from the state topic.")
        self.state_rebuilds = counter(
            "state_rebuilds",
            "Local stores rebuilt from the whole state topic. A `foreign` one was of another cluster or topic, "
            "and a `stale` one had been away for over half of delete.retention.ms.",
            reason=get_args(RebuildReason),
        )
        self.rebalances = counter("rebalances", "Assignments received from the consumer group.")
        self.fencings = counter("fencings", "Times another producer took a partition's transactional id.")
        self.partition_restarts = counter(
            "partition_restarts",
            "Times a partition dropped its uncommitted work and began again, for any cause.",
        )

    def _partition_gauge(self, name: str, meaning: str) -> Gauge:
        self._by_partition.append(gauge := self._gauge(name, meaning, "partition"))
        return gauge

    def add(self, counts: Mapping[tuple[Any, ...], int]) -> None:
        """Take the core's counts, each keyed by a counter's attribute and its labels."""
        for (name, *labels), count in counts.items():
            counter = getattr(self, name)
            (counter.labels(*labels) if labels else counter).inc(count)

    def start_partition(self, partition: int) -> None:
        for gauge in self._by_partition:
            gauge.labels(partition).set(gauge is self.restoring)

    def end_partition(self, partition: int) -> None:
        for gauge in self._by_partition:
            gauge.remove(partition)


class CacheMetrics(ProcessMetrics):
    """What `itemfold cache` exports."""

    def __init__(self) -> None:
        super().__init__()
        self.events = self._counter("cache_events", "Events stored.", topic=("items", "identities", "activity"))
        self.unreadable_events = self._counter("cache_unreadable_events", "Records that were not readable events.")
        self.histories = self._counter(
            "cache_histories", "Histories served.", verdict=("complete", "repaired", "incomplete")
        )
        self.restores = self._counter(
            "cache_restores",
            "Requests to restore a thread. `complete`, `unchanged` and `from_history` are successes.",
            outcome=("complete", "unchanged", "from_history", "incomplete", "behind", "unknown", "ambiguous"),
        )
        self.requests = self._counter(
            "cache_requests", "API requests, by class of status.", status=("2xx", "3xx", "4xx", "5xx")
        )
        self.blobs_deleted = self._counter("cache_blobs_deleted", "Blobs deleted with their sessions.")
        self.blob_failures = self._counter(
            "cache_blob_failures", "Blob deletions that failed, and histories that lacked a blob."
        )
        self.feeds_ended = self._counter("cache_feeds_ended", "Live feeds that ended.", reason=get_args(FeedEnd))
        self.feeds = self._gauge("cache_feeds", "Live feeds that are open.")
        self.activity_unreadable = self._gauge(
            "cache_activity_unreadable", "1 while the cache may not read `activity`."
        )
        self.search_pending = self._gauge("cache_search_pending", "Sessions that wait to be indexed for search.")
        self.history_duration = self._seconds("cache_history_duration", "Time to build a history, without waits.")
        self.sessions = self._gauge("cache_sessions", "Sessions in the cache.")
        self.cold_sessions = self._gauge("cache_cold_sessions", "Sessions that are only in the archive.")
        self.archive_lag = self._gauge("cache_archive_lag_seconds", "Age of the oldest change that the archive lacks.")
        self.archive_gaps = self._gauge(
            "cache_archive_gaps", "Runs of records that left the topics before a cache read them."
        )
        self.archive_loads = self._counter("cache_archive_loads", "Sessions loaded from the archive.")
        self.archive_failures = self._counter("cache_archive_failures", "Attempts to use the archive that failed.")
        self.size_bytes = self._gauge("cache_size_bytes", "Size of the database on disk.")
        self.lag = self._gauge(
            "cache_lag_records", "Records still to be stored, counted in offsets.", "topic", "partition"
        )


class ExportMetrics(ProcessMetrics):
    """What `itemfold export` exports."""

    def __init__(self) -> None:
        super().__init__()
        self.events = self._counter("export_events", "Events whose rows have been committed.")
        self.unreadable_events = self._counter("export_unreadable_events", "Records that were not readable events.")
        self.commit_duration = self._seconds("export_commit_duration", "Time to bring all tables up to date.")
        self.lag = self._gauge("export_lag_records", "Records still to be exported, counted in offsets.")
        self.spans = self._counter("export_spans", "Spans that the OTLP receiver has taken.")
        self.rejected_spans = self._counter("export_rejected_spans", "Spans that the OTLP receiver said it dropped.")
        self.unsent_turns = self._gauge("export_unsent_turns", "Turns that wait for the OTLP receiver.")
