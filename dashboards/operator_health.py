"""Lag, latency, commits, restores, state, dead letters, the cache and the export."""

from dashboards.panels import board, graph, in_range, number, per_second, quantiles, series, total


def now(gauge: str, by: str = "") -> str:
    return total(series(gauge), by)


SUMMARY = [
    number("Lag", "Input offsets not yet folded.", "short", now("itemfold_lag_records")),
    number(
        "Partitions owned",
        "Should equal the raw topic's partition count.",
        "short",
        f"count({series('itemfold_restoring')})",
    ),
    number("Restoring", "Partitions that are not ready to fold.", "short", now("itemfold_restoring")),
    number("Open sessions", "Sessions not yet closed or expired.", "short", now("itemfold_sessions")),
    number("Dead letters", "In the selected time range.", "short", in_range("itemfold_dead_letters_total")),
    number(
        "Incomplete timelines",
        "In the selected time range.",
        "short",
        in_range("itemfold_incomplete_timelines_total"),
    ),
]

FLOW = [
    graph(
        "Lag by partition",
        "Input offsets not yet folded and committed. 0 when caught up.",
        "short",
        {"partition {{partition}}": now("itemfold_lag_records", by="partition")},
    ),
    graph(
        "Records folded",
        "Counted when their transaction commits.",
        "cps",
        {"{{instance}}": per_second("itemfold_records_total", by="instance")},
        stacked=True,
    ),
    graph(
        "End-to-end latency",
        "From the timestamp of a transaction's first record to its commit. It includes any skew of publishers' clocks.",
        "s",
        quantiles("itemfold_end_to_end_latency_seconds"),
    ),
    graph(
        "Commit time",
        "From a transaction's first send to its commit. It rises when brokers are slow.",
        "s",
        quantiles("itemfold_commit_duration_seconds"),
    ),
    graph(
        "Commits",
        "Transactions committed. An idle partition commits none.",
        "ops",
        {"{{instance}}": per_second("itemfold_commit_duration_seconds_count", by="instance")},
    ),
    graph(
        "CPU",
        "An instance folds on one core. Near 100%, add instances.",
        "percentunit",
        {"{{instance}}": per_second("process_cpu_seconds_total", by="instance")},
    ),
]

RECOVERY = [
    graph(
        "Left to restore",
        "Offsets of the state topic still to read. It should fall steadily.",
        "short",
        {"partition {{partition}}": now("itemfold_restore_remaining_records", by="partition")},
    ),
    graph(
        "Restore speed",
        "Records read from the state topic.",
        "cps",
        {"{{instance}}": per_second("itemfold_restored_records_total", by="instance")},
    ),
    graph(
        "Disturbances",
        "A few follow each deployment. A steady rate is a fault.",
        "cps",
        {
            "rebalances": per_second("itemfold_rebalances_total"),
            "fencings": per_second("itemfold_fencings_total"),
            "partition restarts": per_second("itemfold_partition_restarts_total"),
            "stores rebuilt: {{reason}}": per_second("itemfold_state_rebuilds_total", by="reason"),
        },
    ),
]

STATE = [
    graph(
        "Open work",
        "These follow traffic. A floor that keeps rising means that turns or calls never end.",
        "short",
        {
            "turns": now("itemfold_open_turns"),
            "responses": now("itemfold_open_responses"),
            "waiting calls": now("itemfold_waiting_calls"),
        },
    ),
    graph(
        "Local stores",
        "Disk in use under the state directory.",
        "bytes",
        {"{{instance}}": now("itemfold_state_bytes", by="instance")},
    ),
    graph(
        "Memory",
        "Resident size. The operator's follows --cache-rows.",
        "bytes",
        {"{{instance}}": now("process_resident_memory_bytes", by="instance")},
    ),
]

TROUBLE = [
    graph(
        "Dead letters by reason",
        "`itemfold dead-letters` lists them.",
        "cps",
        {"{{reason}}": per_second("itemfold_dead_letters_total", by="reason")},
    ),
    graph(
        "Incomplete timelines by reason",
        "Histories that may lack items that the model saw, and those that a rollout made whole again.",
        "cps",
        {
            "{{reason}}": per_second("itemfold_incomplete_timelines_total", by="reason"),
            "filled": per_second("itemfold_gaps_filled_total"),
        },
    ),
    graph(
        "Compactions",
        "Until a compaction's result is captured from its rollout, the model's view is incomplete.",
        "cps",
        {"{{stage}}": per_second("itemfold_compactions_total", by="stage")},
    ),
    graph(
        "Records of erased sessions",
        "They are dropped. A steady rate means that a publisher still has the session.",
        "cps",
        {"records": per_second("itemfold_erased_records_total")},
    ),
    graph(
        "Unrelated threads",
        "Threads that began with none of their session's history. Bind each conversation to a session of its own.",
        "cps",
        {
            "unrelated threads": per_second("itemfold_unrelated_threads_total"),
            "diverted sessions": per_second("itemfold_diverted_sessions_total"),
        },
    ),
    graph(
        "Writers replaced",
        "Dead workers show as interrupted turns. Branches mean that two workers wrote one conversation.",
        "cps",
        {
            "turns presumed dead": per_second("itemfold_turns_presumed_dead_total"),
            "superseded branches": per_second("itemfold_superseded_branches_total"),
        },
    ),
    graph(
        "Tool results by outcome",
        "Any outcome but accepted settled nothing.",
        "cps",
        {"{{outcome}}": per_second("itemfold_results_total", by="outcome")},
    ),
]

CACHE = [
    graph(
        "Cache lag",
        "Output offsets not yet stored. Each cache reads every partition.",
        "short",
        {"{{instance}} {{topic}}": now("itemfold_cache_lag_records", by="instance, topic")},
    ),
    graph(
        "Histories served",
        "A repaired history is safe to inject. An incomplete one may lack items.",
        "reqps",
        {"{{verdict}}": per_second("itemfold_cache_histories_total", by="verdict")},
        stacked=True,
    ),
    graph(
        "Restores",
        "Threads that workers asked for. Behind, incomplete, unknown and ambiguous ones were not resumed.",
        "reqps",
        {"{{outcome}}": per_second("itemfold_cache_restores_total", by="outcome")},
        stacked=True,
    ),
    graph(
        "Time to build a history",
        "Without time spent waiting for events.",
        "s",
        quantiles("itemfold_cache_history_duration_seconds"),
    ),
    graph(
        "Cache requests",
        "API requests, by class of status.",
        "reqps",
        {"{{status}}": per_second("itemfold_cache_requests_total", by="status")},
        stacked=True,
    ),
    graph(
        "Sessions in the cache",
        "Each cache serves them all. A cold one is loaded from the archive when it is used.",
        "short",
        {
            "{{instance}}": now("itemfold_cache_sessions", by="instance"),
            "{{instance}} cold": now("itemfold_cache_cold_sessions", by="instance"),
            "{{instance}} still to index": now("itemfold_cache_search_pending", by="instance"),
        },
    ),
    graph(
        "Live feeds",
        "Those that are open. A cache that may not read activity has none.",
        "short",
        {
            "{{instance}}": now("itemfold_cache_feeds", by="instance"),
            "{{instance}} may not read activity": now("itemfold_cache_activity_unreadable", by="instance"),
        },
    ),
    graph(
        "Feeds that ended",
        "Many that are slow or told to reload mean that clients cannot keep up.",
        "cps",
        {"{{reason}}": per_second("itemfold_cache_feeds_ended_total", by="reason")},
    ),
    graph(
        "Blobs",
        "A failure is a deletion that will be tried again, or a history that lacked a blob.",
        "cps",
        {
            "deleted": per_second("itemfold_cache_blobs_deleted_total"),
            "failures": per_second("itemfold_cache_blob_failures_total"),
        },
    ),
    graph(
        "Archive lag",
        "The age of the oldest change that only a cache's disk has. It should stay under a minute.",
        "s",
        {"{{instance}}": now("itemfold_cache_archive_lag_seconds", by="instance")},
    ),
    graph(
        "Archive",
        "Cold sessions that were loaded, and attempts to read or write that failed.",
        "cps",
        {
            "loads": per_second("itemfold_cache_archive_loads_total"),
            "failures": per_second("itemfold_cache_archive_failures_total"),
        },
    ),
    graph(
        "Gaps in the archive",
        "Parts of the topics that left before any cache had read them.",
        "short",
        {"{{instance}}": now("itemfold_cache_archive_gaps", by="instance")},
    ),
    graph(
        "Cache size",
        "The database on disk.",
        "bytes",
        {"{{instance}}": now("itemfold_cache_size_bytes", by="instance")},
    ),
]

EXPORT = [
    graph(
        "Export lag",
        "Output offsets that are not in the tables yet. It rises between commits.",
        "short",
        {"{{instance}}": now("itemfold_export_lag_records", by="instance")},
    ),
    graph(
        "Events exported",
        "Counted when their rows commit.",
        "cps",
        {
            "exported": per_second("itemfold_export_events_total"),
            "unreadable": per_second("itemfold_export_unreadable_events_total"),
        },
    ),
    graph(
        "Time to commit the tables",
        "It includes compaction and erasures.",
        "s",
        quantiles("itemfold_export_commit_duration_seconds"),
    ),
    graph(
        "Spans",
        "Those that the OTLP receiver took, and those that it then said it had dropped.",
        "cps",
        {
            "sent": per_second("itemfold_export_spans_total"),
            "dropped": per_second("itemfold_export_rejected_spans_total"),
        },
    ),
    graph(
        "Unsent turns",
        "Turns that wait on disk for the OTLP receiver.",
        "short",
        {"{{instance}}": now("itemfold_export_unsent_turns", by="instance")},
    ),
]

DASHBOARD = board(
    "itemfold-operator-health",
    "itemfold / Operator health",
    __doc__,
    {
        "Summary": SUMMARY,
        "Flow": FLOW,
        "Recovery": RECOVERY,
        "State": STATE,
        "Bad input": TROUBLE,
        "Cache": CACHE,
        "Export": EXPORT,
    },
)
