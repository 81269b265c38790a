"""What a session keeps across restarts, and when it is let go."""

import json
import time

from tests.core.chat import FOUND
from tests.operator.stage import said
from tests.support.deployment import RECORDINGS
from tests.support.waiting import wait_until

DAY_MS = 24 * 3_600_000


def test_a_waiting_call_survives_the_loss_of_the_instance_and_its_disk(stage):
    messages = [json.loads(line) for line in (RECORDINGS / "warm-v169.jsonl").read_bytes().splitlines()]
    request = next(message for message in messages if message.get("method") == "item/tool/call")
    stage.with_topics().produce(("chat", message) for message in messages[: messages.index(request) + 1])
    stage.fold()
    (shown,) = [event for event in stage.events("activity") if event["method"] == "item/tool/call"]

    operator = stage.start_operator(name="another disk").ready()
    wait_until(lambda: operator.metric("itemfold_waiting_calls") == 1, "the call to be waiting")
    result = {"method": "harness/toolResult", "params": {"callId": shown["params"]["callId"], "result": FOUND}}
    stage.produce([("chat", result), ("chat", result)])
    stage.drain()

    accepted, rejected = stage.events("results")
    assert accepted["reply"] == {"id": request["id"], "result": FOUND}
    assert rejected["reason"] == "already_answered"


def test_an_idle_session_expires_by_stream_time_with_tombstones_but_not_by_one_wild_timestamp(stage):
    def on_day(day, session, *texts):
        stage.produce(said(text, session, timestamp=start + day * DAY_MS) for text in texts)
        stage.drain()

    def closed(topic):
        return [(e["session"], e["reason"]) for e in stage.events(topic) if e["type"] == "session.closed"]

    start = int(time.time() * 1000) - 6 * DAY_MS
    stage.with_topics().start_operator("--idle-retention-days", 2)
    on_day(0, "idle", "a", "b", "c")
    on_day(5, "busy", "wild")
    on_day(1, "busy", "a", "b", "c")
    assert closed("items") == []

    on_day(3, "busy", "d", "e", "f")

    assert closed("items") == closed("identities") == [("idle", "expired")]
    latest = {record.key(): record.value() for record in stage.read("state")}
    assert {value for key, value in latest.items() if b"idle" in key} == {None}
    assert {value is None for key, value in latest.items() if b"busy" in key} == {False}


def test_the_outputs_and_state_of_old_input_are_as_new_to_retention(stage):
    now = int(time.time() * 1000)
    stage.with_topics().configure("raw", {"retention.ms": -1})
    stage.produce([said("old", timestamp=now - 10 * DAY_MS), ("chat", b"{", {"timestamp": now - 10 * DAY_MS})])
    stage.fold()

    for topic in ("items", "identities", "dead-letters", "state"):
        assert min(record.timestamp()[1] for record in stage.read(topic)) >= now
    assert stage.events("items")[0]["time_ms"] == now - 10 * DAY_MS
