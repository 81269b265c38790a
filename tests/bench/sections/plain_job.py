"""What the peers' job, deduplication on session, type and id, makes of the real recordings."""

import json
from collections import Counter

from tests.bench.conversation import RAW_ITEM
from tests.core.test_recordings import EXPECTED, gist, messages_of


def run(bench):
    rows = [{"Recording": name} | judge(messages_of(name), EXPECTED[name]["history"]) for name in EXPECTED]
    total = {column: sum(row[column] for row in rows) for column in list(rows[0])[1:]}
    wrong = [row for row in rows if row["Lost"] or row["Repeated"]]
    title = f"The plain job: wrong on {len(wrong)} of {len(rows)} recordings"
    bench.report.table(title, [*wrong, {"Recording": "All"} | total])


def kept_by_id(items):
    """An item with no id is kept, which loses nothing. The peers themselves would stop at it."""
    return list({(item["type"], item.get("id") or number): item for number, item in [*enumerate(items)][::-1]}.values())


def judge(messages, history):
    """Only the history counts, and of it only what came as a raw item: the context that piles up is left out."""
    items = [message["params"]["item"] for message in messages if message.get("method") == RAW_ITEM]
    seen, kept = (
        Counter(json.dumps(gist(item), sort_keys=True) for item in some) for some in (items, kept_by_id(items))
    )
    wanted = Counter(json.dumps(item["gist"], sort_keys=True) for item in history) & seen
    return {
        "Items": wanted.total(),
        "Lost": (wanted - kept).total(),
        "Repeated": sum(count for content, count in (kept - wanted).items() if content in wanted),
    }
