"""How much is dropped, why, of which types, and the bytes saved."""

from dashboards.panels import board, graph, in_range, number, per_second

ECHOES, ITEMS = "itemfold_echoes_total", "itemfold_items_total"
SAVED, INPUT = "itemfold_suppressed_bytes_total", "itemfold_input_bytes_total"

SUMMARY = [
    number("Items kept", "Distinct items added.", "short", in_range(ITEMS)),
    number("Echoes dropped", "Copies of items that a timeline already had.", "short", in_range(ECHOES)),
    number(
        "Share dropped",
        "Echoes among all copies of items. It grows with the length of histories and how often threads are rebuilt.",
        "percentunit",
        f"{in_range(ECHOES)} / ({in_range(ECHOES)} + {in_range(ITEMS)})",
    ),
    number("Bytes saved", "The size of the dropped copies, before compression.", "bytes", in_range(SAVED)),
    number(
        "Revisions",
        "Copies that differed in more than encoding, and took their item's place.",
        "short",
        in_range("itemfold_revisions_total"),
    ),
    number(
        "Reused ids survived",
        "New items under a provider id already in use. Deduplicating by id would have lost these.",
        "short",
        in_range("itemfold_provider_ids_reused_total"),
    ),
]

DROPPED = [
    graph(
        "Kept and dropped",
        "Every copy of an item is added, revises an item, or is dropped.",
        "cps",
        {
            "kept": per_second(ITEMS),
            "revised": per_second("itemfold_revisions_total"),
            "dropped": per_second(ECHOES),
        },
        stacked=True,
    ),
    graph(
        "Echoes by reason",
        "How the copy differed from the original. A new reason often follows an App Server upgrade.",
        "cps",
        {"{{reason}}": per_second(ECHOES, by="reason")},
        stacked=True,
    ),
    graph(
        "Echoes by item type",
        "Types that itemfold does not know count as other.",
        "cps",
        {"{{item_type}}": per_second(ECHOES, by="item_type") + " > 0"},
        stacked=True,
    ),
    graph(
        "Bytes in and bytes saved",
        "All input, beside the part of it that was dropped as echoes.",
        "Bps",
        {"input": per_second(INPUT), "saved": per_second(SAVED)},
    ),
    graph(
        "Bytes saved by reason",
        "The size of the dropped copies, before compression.",
        "Bps",
        {"{{reason}}": per_second(SAVED, by="reason")},
        stacked=True,
    ),
    graph(
        "Records by verdict",
        "One record, such as an injection, can hold many items.",
        "cps",
        {"{{verdict}}": per_second("itemfold_records_total", by="verdict")},
        stacked=True,
    ),
]

KEPT = [
    graph(
        "Items by class",
        "Only history is replayed. Context is kept once a session.",
        "cps",
        {"{{item_class}}": per_second(ITEMS, by="item_class")},
        stacked=True,
    ),
    graph(
        "Public ids assigned",
        "Each is announced once on the identities topic.",
        "cps",
        {"{{kind}}": per_second("itemfold_ids_assigned_total", by="kind")},
        stacked=True,
    ),
    graph(
        "Provider ids reused",
        "New items under a provider's item id or call id that was already in use.",
        "cps",
        {"{{kind}}": per_second("itemfold_provider_ids_reused_total", by="kind")},
    ),
]

DASHBOARD = board(
    "itemfold-echo-suppression",
    "itemfold / Echo suppression",
    __doc__,
    {"In the selected time range": SUMMARY, "What is dropped": DROPPED, "What is kept": KEPT},
)
