"""The queries of docs/analytics.md, run on the tables that recordings give."""

import json
import re
from contextlib import chdir
from pathlib import Path

import pytest

from tests.analytics.support import exported
from tests.analytics.test_usage import usage
from tests.cache.stories import call, output, user
from tests.support.deployment import RECORDINGS

PAGE = Path(__file__).parents[2] / "docs" / "analytics.md"
SESSIONS = ["cold-verbatim-v169", "interrupted-v169", "killed-mid-call-v169"]


def write_by_hand(path):
    """Write what the recordings lack: another model, cached tokens, a repeated or unanswered call, an open turn."""
    where = {"threadId": "t", "turnId": "u"}
    items = [call("a", name="grep"), call("b", name="grep"), output("a"), {"type": "web_search_call", "id": "ws_1"}]
    usage = {"inputTokens": 700, "cachedInputTokens": 500, "outputTokens": 30, "totalTokens": 730}
    messages = [
        ("harness/labels", {"labels": {"tenant": "acme"}}),
        ("thread/started", {"thread": {"id": "t", "model": "small"}}),
        ("turn/started", {"threadId": "t", "turn": {"id": "u"}}),
        *(("rawResponseItem/completed", where | {"item": item}) for item in (items[0], items[1], items[3])),
        ("rawResponse/completed", where | {"usage": usage}),
        ("rawResponseItem/completed", where | {"item": items[2]}),
        ("turn/completed", {"threadId": "t", "turn": {"id": "u", "status": "failed"}}),
        ("harness/historyReplaced", {"items": items[:3]}),
        ("turn/started", {"threadId": "t", "turn": {"id": "v"}}),
        ("rawResponseItem/completed", where | {"turnId": "v", "item": user("and then?")}),
    ]
    path.write_text("".join(json.dumps({"method": method, "params": params}) + "\n" for method, params in messages))
    return path


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    out = tmp_path_factory.mktemp("analytics")
    inputs = [write_by_hand(out / "by-hand.jsonl"), *(RECORDINGS / f"{name}.jsonl" for name in SESSIONS)]
    exported(out, *inputs).rename(out / "warehouse")
    queries = re.findall(r"^### (.+?)$.*?```sql\n(.*?)```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    assert len(queries) == PAGE.read_text().count("```sql") == 4
    with chdir(out):
        exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], names := {})
        return {heading: names["database"].execute(query).fetchall() for heading, query in queries}


def recorded_tokens(session):
    lines = map(json.loads, (RECORDINGS / f"{session}.jsonl").read_text().splitlines())
    messages = (line.get("message", line) for line in lines)
    usages = [message["params"]["usage"] for message in messages if message.get("method") == "rawResponse/completed"]
    kinds = ("inputTokens", "cachedInputTokens", "outputTokens")
    return len(usages), *(sum(usage[kind] for usage in usages) for kind in kinds)


def test_tokens_are_those_that_the_server_reported(answers):
    recorded = map(sum, zip(*map(recorded_tokens, SESSIONS), strict=True))

    assert answers["Tokens by tenant and model"] == [("acme", "small", 1, 700, 500, 30), (None, "gpt-5.1", *recorded)]


def test_dollars_add_up_and_unpriced_responses_are_counted(answers):
    recorded = usage(*(RECORDINGS / f"{session}.jsonl" for session in SESSIONS), "--by", "project")["rows"]

    priced = {folder: float(dollars) for folder, dollars, _ in answers["Dollars by project"] if dollars}
    assert priced == {row["project"]: row["dollars"] for row in recorded}
    assert sum(unpriced for *_, unpriced in answers["Dollars by project"]) == 1


def test_each_tool_call_counts_once_however_often_it_was_echoed(answers):
    labels = [json.loads((RECORDINGS / f"{session}.expected.json").read_text())["history"] for session in SESSIONS]
    lookups = sum(item["gist"][:2] == ["function_call", "lookup"] for history in labels for item in history)

    assert [row[:3] for row in answers["Tools"]] == [("lookup", lookups, lookups), ("grep", 2, 1), ("web_search", 1, 1)]


def test_turns_count_by_outcome(answers):
    assert answers["Turn outcomes"] == [("completed", 5), ("interrupted", 2), ("failed", 1), ("not ended", 1)]
