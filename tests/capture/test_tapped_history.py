"""What the operator makes of a tap's records."""

import json

from itemfold.capture.publisher import Publisher
from tests.capture.oracle import Agent
from tests.capture.record_rollouts import INJECTED
from tests.capture.support import fold, histories, line, of_type, published, raw_item, request
from tests.support.appserver import NEWEST, AppServer, each_server, say
from tests.support.deployment import ITEMFOLD


def outline(events):
    kinds = ("turn.completed", "response.completed", "timeline.started", "timeline.incomplete", "items.retracted")
    fields = ("type", "status", "model", "usage", "reason", "position", "parent_position")
    return sorted(json.dumps([event.get(name) for name in fields]) for event in events if event["type"] in kinds)


@each_server
def test_what_the_tap_leaves_out_changes_no_history(tmp_path, version, model_name):
    tapped, whole = tmp_path / "tapped.jsonl", tmp_path / "whole.jsonl"
    tap = ITEMFOLD, "tap", "--out", tapped, "--no-rollouts", "--"
    with Agent(model_name) as model, AppServer(tmp_path, model, version, wrapper=tap) as server:
        thread = server.start_thread()
        server.request("thread/inject_items", threadId=thread, items=INJECTED)
        server.turn(thread, "run")
        server.turn(thread, "delegate")
        server.wait_for(lambda m: m.get("method") == "turn/completed" and m["params"]["threadId"] != thread)
        server.turn(thread, "with another model", model="gpt-5.2")
        mistake = server.turn(thread, "mistake")
        if version == NEWEST:
            server.request("thread/revert", threadId=thread, beforeTurnId=mistake)
        else:
            server.request("thread/rollback", threadId=thread, numTurns=1)
        server.turn(server.request("thread/fork", threadId=thread)["thread"]["id"], "in the fork")
        server.stop()
    whole.write_bytes(b"".join(server.transcript))

    events = fold(tapped)

    assert {event["session"] for event in events} == {thread}
    assert histories(events)[0][:3] == ["earlier question", "earlier answer", "run"]
    assert histories(events) == histories(fold(whole))
    assert outline(events) == outline(fold(whole))
    assert fold(tapped, tapped) == events, "a resend duplicates nothing"


def test_a_split_injection_is_one_history(tmp_path):
    texts = [f"item {number}" for number in range(40)]
    injection = request(1, "thread/inject_items", threadId="t1", items=[say(text) for text in texts])

    parts = published(tmp_path, ("client", injection), session="s", max_record_bytes=1024)

    assert len(parts) > 3
    assert histories(fold(tmp_path / "out.jsonl")) == [texts]


def test_an_item_past_the_limit_leaves_its_history_marked_incomplete(tmp_path):
    with Publisher(tmp_path / "out.jsonl", session="s", max_record_bytes=1024) as publisher:
        for text in ("before", "x" * 2000, "after"):
            publisher.observe("server", line(raw_item(text)))

    events = fold(tmp_path / "out.jsonl")

    assert histories(events) == [["before", "after"]]
    assert [event["reason"] for event in of_type("timeline.incomplete", events)] == ["dead_letter"]
    assert [event["reason"] for event in of_type("dead_letter", events)] == ["too_large"]
