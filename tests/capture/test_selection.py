"""What is published of a connection's traffic, and under which session."""

import json

import pytest

from itemfold.capture.publisher import Publisher
from itemfold.errors import ItemfoldError
from tests.capture.support import line, notification, published, raw_item, read_lines, request, thread_started
from tests.support.appserver import say

SECRET = "sk-not-for-the-bus"
CONFIG = {"mcp_servers": {"search": {"bearer_token": SECRET}}}


def messages(lines):
    return [entry["message"] for entry in lines]


def places(lines):
    return [(entry["message"].get("method"), entry["session"]) for entry in lines]


def test_login_account_and_configuration_traffic_is_never_published(tmp_path, caplog):
    lines = published(
        tmp_path,
        ("client", request(1, "account/login/start", apiKey=SECRET)),
        ("server", {"id": 1, "result": {"authUrl": SECRET}}),
        ("client", request(2, "config/read")),
        ("server", {"id": 2, "result": {"config": CONFIG}}),
        ("server", request(0, "account/chatgptAuthTokens/refresh")),
        ("client", {"id": 0, "result": {"accessToken": SECRET}}),
        ("client", request(3, "thread/start", config=CONFIG)),
        ("server", {"id": 3, "error": {"code": -32600, "message": SECRET}}),
        ("client", line(request(4, "account/login/start", apiKey=SECRET))[:-3]),
        ("server", notification("some/future/method", token=SECRET)),
        session="s",
    )

    assert lines == []
    assert SECRET not in caplog.text


def test_requests_and_replies_that_can_carry_tokens_keep_only_what_is_read(tmp_path):
    thread = {"id": "t2", "forkedFromId": "t1", "gitInfo": {"originUrl": f"https://{SECRET}@example.com"}}

    lines = published(
        tmp_path,
        ("client", request(1, "thread/fork", threadId="t1", lastTurnId="u1", config=CONFIG)),
        ("server", {"id": 1, "result": {"thread": thread, "model": "m", "cwd": SECRET}}),
        ("server", {"method": "thread/started", "params": {"thread": thread}, "emittedAtMs": 5}),
        ("client", request(2, "turn/start", threadId="t2", model="n", responsesapiClientMetadata={"key": SECRET})),
        ("server", {"id": 2, "error": {"code": -32600, "message": SECRET}}),
        ("client", request(3, "thread/resume", threadId="t1", config=CONFIG)),
        ("server", {"id": 3, "result": {"thread": {"id": "t1", "turns": []}, "model": "m"}}),
        session="s",
    )

    assert messages(lines) == [
        request(1, "thread/fork", threadId="t1", lastTurnId="u1"),
        {"id": 1, "result": {"thread": {"id": "t2", "forkedFromId": "t1"}, "model": "m"}},
        thread_started("t2", forkedFromId="t1") | {"emittedAtMs": 5},
        request(2, "turn/start", threadId="t2", model="n"),
        {"id": 2, "error": {"code": -32600, "message": ""}},
        {"id": 3, "result": {"thread": {"id": "t1"}, "model": "m"}},
    ]


def test_settings_paths_and_what_a_person_fills_in_stay_on_the_machine(tmp_path):
    settings = {"model": "m", "developer_instructions": SECRET}
    options = {"collaborationMode": {"settings": settings}, "additionalContext": {"app": {"value": SECRET}}}

    lines = published(
        tmp_path,
        ("client", request(1, "thread/start")),
        ("server", {"id": 1, "result": {"thread": {"id": "t1", "path": f"/{SECRET}/sessions/r"}, "model": "m"}}),
        ("client", request(2, "turn/start", threadId="t1", **options)),
        ("server", notification("thread/settings/updated", threadSettings={"model": "m", "cwd": SECRET})),
        ("server", request(0, "mcpServer/elicitation/request", threadId="t1")),
        ("client", {"id": 0, "result": {"action": "accept", "content": {"password": SECRET}}}),
        session="s",
    )

    assert (len(lines), SECRET in json.dumps(lines)) == (5, False)
    assert lines[1]["message"]["params"]["collaborationMode"] == {"settings": {"model": "m"}}


def test_the_two_sides_request_ids_are_not_confused(tmp_path):
    tool_call, answer = request(7, "item/tool/call", threadId="t1"), {"id": 7, "result": {"success": True}}

    lines = published(
        tmp_path,
        ("client", request(7, "config/read")),
        ("server", tool_call),
        ("server", {"id": 7, "result": {"config": CONFIG}}),
        ("client", answer),
        session="s",
    )

    assert [(entry["direction"], entry["sequence"], entry["message"]) for entry in lines] == [
        ("server", 0, tool_call),
        ("client", 1, answer),
    ]


def test_an_injection_too_large_for_one_record_is_split(tmp_path):
    items = [say(f"{number} " + "é" * number) for number in range(100)]
    injection = request(4, "thread/inject_items", threadId="t1", items=items)

    lines = published(tmp_path, ("client", injection), session="s", max_record_bytes=2000)

    assert [entry["sequence"] for entry in lines] == list(range(len(lines)))
    assert {(part["id"], part["params"]["threadId"]) for part in messages(lines)} == {(4, "t1")}
    assert [item for part in messages(lines) for item in part["params"]["items"]] == items
    sizes = [len(text.partition(b'"message":')[2]) - 1 for text in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert 1900 < max(sizes) <= 2000


def test_without_a_session_each_top_level_thread_is_one_with_its_forks_and_sub_agents(tmp_path):
    lines = published(
        tmp_path,
        ("server", thread_started("a")),
        ("server", thread_started("b")),
        ("server", thread_started("fork", forkedFromId="b")),
        ("server", notification("item/completed", "a", item={"receiverThreadIds": ["child"]})),
        ("server", raw_item("from a sub-agent", "child")),
        ("server", raw_item("from the fork", "fork")),
    )

    assert [entry["session"] for entry in lines] == ["a", "b", "b", "a", "a", "b"]


def test_a_sub_agent_that_either_session_could_have_spawned_waits_to_be_named(tmp_path):
    lines = published(
        tmp_path,
        *(("server", thread_started(thread)) for thread in "ab"),
        *(("server", notification("turn/started", thread)) for thread in "ab"),
        ("server", notification("turn/started", "child")),
        ("server", raw_item("never named", "stranger")),
        ("server", notification("item/completed", "b", item={"receiverThreadIds": ["child"]})),
    )

    assert places(lines)[4:] == [
        ("item/completed", "b"),
        ("turn/started", "b"),
        ("rawResponseItem/completed", "stranger"),
    ]


def test_a_harness_states_its_own_messages(tmp_path):
    with Publisher(tmp_path / "out.jsonl") as publisher:
        publisher.item("s", say("a"), thread_id="t1")
        publisher.snapshot("s", [say("b")])
        publisher.history_replaced("s", [])
        publisher.tool_result("other", "public", {"success": True})
        publisher.tool_result("other", "public", {}, request_id=7)
        publisher.session_closed("s")

    assert [(entry["session"], *entry["message"].values()) for entry in read_lines(tmp_path / "out.jsonl")] == [
        ("s", "harness/item", {"item": say("a"), "threadId": "t1"}),
        ("s", "harness/snapshot", {"items": [say("b")]}),
        ("s", "harness/historyReplaced", {"items": []}),
        ("other", "harness/toolResult", {"callId": "public", "result": {"success": True}}),
        ("other", "harness/toolResult", {"callId": "public", "result": {}, "requestId": 7}),
        ("s", "harness/sessionClosed", {}),
    ]


def test_a_harness_is_told_when_its_message_cannot_go(tmp_path):
    with Publisher(tmp_path / "out.jsonl", max_record_bytes=1024) as publisher:
        with pytest.raises(ItemfoldError, match="past the limit"):
            publisher.item("s", say("a" * 2000))
        with pytest.raises(ItemfoldError, match="session id"):
            publisher.session_closed("")
    with pytest.raises(ItemfoldError, match="closed"):
        publisher.session_closed("s")


def test_a_recording_goes_on_after_a_line_that_was_cut_short(tmp_path):
    out = tmp_path / "out.jsonl"
    out.write_bytes(b'{"session":"s","mess')

    with Publisher(out) as publisher:
        publisher.session_closed("s")

    assert json.loads(out.read_bytes().splitlines()[1])["message"]["method"] == "harness/sessionClosed"
