"""The list of sessions."""

import json

import pytest

from tests.cache.live import labelled_chat
from tests.cache.service import Publisher, start_cache
from tests.cache.stories import Story, assistant, call, user
from tests.cli.support import run
from tests.core.chat import USAGE


@pytest.fixture
def chats(served):
    made = {}
    for number, (name, tenant) in enumerate({"a": "acme", "b": "acme\0", "c": "acme", "d": "other"}.items()):
        chat = made[name] = labelled_chat(name, tenant=tenant)
        items = user(f"Question {number}"), call("c") if name == "c" else assistant("hello")
        chat.start_turn(*items)
        chat.end_response(usage=USAGE)
        chat.rebuild(*items)
        chat.start_turn()
        chat.fold(
            {"method": "turn/completed", "params": {"threadId": chat.thread, "turn": {"id": chat.turn}}},
            timestamp_ms=number + 1,
        )
        served.read(chat)
    return made


async def names(served, **query):
    return "".join(summary["session"] for summary in (await served.get("/v1/sessions", **query))["sessions"])


async def test_pages_go_from_the_newest_with_each_sessions_totals(served, chats):
    first = await served.get("/v1/sessions", limit=3)
    last = await served.get("/v1/sessions", limit=3, after=first["next"])
    assert ([summary["session"] for summary in first["sessions"]], last["next"]) == (["d", "c", "b"], None)
    assert last["sessions"] == [
        {"session": "a", "last_activity_ms": 1, "labels": {"tenant": "acme"}, "verdict": "complete", "reasons": []}
        | {"items": 2, "tokens": 15, "echoes": 2, "first_prompt": "Question 0", "requested_id": None}
        | {"title": "Question 0", "folder": None, "has_usage": True, "dollars": None, "unpriced": ["(no model)"]}
        | {"closed": None, "epochs": {chats["a"].events[0]["epoch"]: "a"}}
        | {"saved_bytes": sum(count for key, count in chats["a"].counts.items() if key[0] == "suppressed_bytes")}
    ]


async def test_filters_follow_what_changes(served, chats):
    assert await names(served, label="tenant=acme") == "ca"
    assert [await names(served, verdict=verdict) for verdict in ("complete", "repaired")] == ["dba", "c"]
    assert [await names(served, search=text) for text in ("question 1", "OTH", "%")] == ["b", "d", ""]
    chats["a"].notify("thread/reverted")
    chats["b"].harness("sessionClosed")
    for chat in chats.values():
        served.read(chat)
    assert [await names(served, verdict=verdict) for verdict in ("complete", "incomplete")] == ["db", "a"]


@pytest.mark.parametrize(
    "query", [{"after": "?"}, {"after": "W10="}, {"label": "x"}, {"limit": 0}, {"verdict": "fine"}]
)
async def test_a_wrong_parameter_is_refused(served, query):
    assert (await served.get("/v1/sessions", **query))["error"] == "bad_request"


def test_the_command_asks_a_cache(deployment):
    story = Story("a\x1b[2J")
    story.says("hi")
    Publisher(deployment.create_topics()).send(story.records())
    url = f"http://127.0.0.1:{start_cache(deployment, env={'ITEMFOLD_TOKEN': 'sesame'}).ready().port}"
    assert "ITEMFOLD_TOKEN" in run("sessions", "--cache-url", url).stderr
    table, page = (
        run("sessions", "--cache-url", url, *more, env={"ITEMFOLD_TOKEN": "sesame"}) for more in ([], ["--json"])
    )
    assert table.stdout.splitlines()[1].split() == ["a\\x1b[2J", "-", "complete", "1", "not", "recorded", "-", "hi"]
    assert json.loads(page.stdout)["sessions"][0]["session"] == story.session
    found = run("sessions", "--cache-url", url, "--search", "HI", env={"ITEMFOLD_TOKEN": "sesame"}).stdout
    assert found.splitlines()[-1].split() == ["a\\x1b[2J", "-", "prompt", "hi"]
