"""Every recording against its expected file, with and without the client's requests."""

import json

import pytest

from tests.core.chat import Wire
from tests.support.deployment import RECORDINGS

EXPECTED = {path.name.split(".")[0]: json.loads(path.read_bytes()) for path in sorted(RECORDINGS.glob("*.json"))}
CASES = [(name, view) for name, expected in EXPECTED.items() for view in expected["views"]]
SHOWN_AS = {"agentMessage": "assistant", "userMessage": "user", "reasoning": "reasoning"}


def messages_of(name, view="both directions"):
    messages = map(json.loads, (RECORDINGS / f"{name}.jsonl").read_bytes().splitlines())
    return [message for message in messages if view == "both directions" or not is_client_request(message)]


def is_client_request(message):
    return "id" in message and message.get("method", "").startswith(("thread/", "turn/", "initialize"))


def gist(item):
    if item["type"] == "message":
        return [item["role"], "".join(part["text"] for part in item["content"])]
    if item["type"] == "reasoning":
        return ["reasoning", item["encrypted_content"]]
    if isinstance(item.get("arguments"), str):
        return [item["type"], item["name"], json.loads(item["arguments"])]
    return [item["type"], item.get("output", item.get("input", item.get("arguments")))]


def check_history(wire, expected):
    wanted, calls = expected["history"], [item.get("call") for item in expected["history"]]
    assert [gist(item) for item in wire.history] == [item["gist"] for item in wanted]
    for item, known in zip(wire.history, wanted, strict=True):
        assert all(item[key] == known[key] for key in ("id", "call_id") if key in known)
    assert wire.ledger.pairing() == [number and calls.index(number) for number in calls]
    assert len(wire.of("item.revised")) == expected["revisions"]


def check_activity(wire, messages):
    activity = [event for event in wire.of("activity") if event["method"].startswith("item/")]
    methods = [message["method"] for message in messages if message.get("method", "").startswith("item/")]
    assert [event["method"] for event in activity] == methods
    items = {event["item_id"]: gist(event["item"]) for event in wire.of("item.added")}
    calls = {event["call_id"]: items[event["item_id"]] for event in wire.of("item.added") if "name" in event["item"]}
    completed = []
    for event in activity:
        match event["method"], event["params"]:
            case "item/tool/call", params:
                assert calls[params["callId"]][-1] == params["arguments"]
            case "item/agentMessage/delta", params:
                assert items[params["itemId"]][-1] == params["delta"]
            case "item/completed", {"item": {"type": "dynamicToolCall"} as view}:
                assert calls[view["id"]][-1] == view["arguments"]
                completed.append(view["id"])
            case "item/completed", {"item": view} if view["type"] in SHOWN_AS:
                assert items[view["id"]][0] == SHOWN_AS[view["type"]]
                completed.append(view["id"])
    assert len(set(completed)) == len(completed)


@pytest.mark.parametrize(("name", "view"), CASES)
def test_a_recording_gives_its_expected_history_and_activity(name, view):
    messages, expected = messages_of(name, view), EXPECTED[name]
    wire = Wire(restoring=view == "both directions")

    for message in messages:
        wire.fold(message)

    assert wire.of("dead_letter") == []
    check_history(wire, expected)
    if expected.get("activity", True):
        check_activity(wire, messages)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.startswith(("warm", "cold", "upgrade", "reused"))])
def test_each_response_of_a_recording_has_its_usage_once(name):
    messages, wire = messages_of(name), Wire(restoring=False)
    for message in messages:
        wire.fold(message)
    reports = [m["params"] for m in messages if m.get("method") == "thread/tokenUsage/updated"]
    thread_totals = {report["threadId"]: report["tokenUsage"]["total"]["totalTokens"] for report in reports}

    assert {usage["total_tokens"] for usage in wire.of("response.completed", "usage")} == {15}
    assert 15 * len(wire.of("response.completed")) == sum(thread_totals.values())
    assert sum(usage["total_tokens"] for usage in wire.of("turn.completed", "usage")) == sum(thread_totals.values())
