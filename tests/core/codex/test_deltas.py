"""Runs of deltas take a shortcut. A restored folder never does, and every story checks that the two agree."""

import json

import pytest

from tests.core.chat import Chat

METHOD = "item/agentMessage/delta"


def delta(method=METHOD, around=None, **params):
    usual = {"threadId": "thread-1", "turnId": "turn-1", "itemId": "msg_1", "delta": "ok"}
    return {"method": method, "params": usual | params, **(around or {})}


@pytest.fixture
def streaming():
    chat = Chat()
    chat.start_turn()
    chat.view("started", "agentMessage", "msg_1")
    chat.fold(delta())
    return chat


def test_each_delta_has_its_own_text_time_and_seq(streaming):
    (one,) = streaming.fold(delta(delta="one", around={"emittedAtMs": 5}), timestamp_ms=9)
    (two,) = streaming.fold(delta(delta="two"), timestamp_ms=9)

    assert [(event["params"]["delta"], event["time_ms"]) for event in (one, two)] == [("one", 5), ("two", 9)]
    assert (two["seq"], two["params"]["itemId"]) == (one["seq"] + 1, one["params"]["itemId"])


@pytest.mark.parametrize(
    "other",
    [
        delta(itemId="msg_2"),
        delta(turnId="turn-2"),
        delta(threadId="thread-2"),
        delta(callId="call_0"),
        delta(delta={"threadId": "thread-1"}),
        delta("item/plan/delta"),
        delta("command/exec/outputDelta"),
        delta(around={"id": 4}),
        delta(around={"emittedAtMs": -1}),
        delta(delta="\ud800"),
        delta(around={"extra": "\ud800"}),
        {"method": METHOD, "params": dict(reversed(delta()["params"].items()))},
        json.dumps(delta()).encode()[:-1],
    ],
)
def test_a_message_that_only_resembles_the_run_is_folded_in_full(streaming, other):
    streaming.fold(other)
    assert streaming.fold(delta())[-1]["params"]["delta"] == "ok"


def test_an_id_that_comes_again_after_a_run_names_a_new_item(streaming):
    first = streaming.view("completed", "agentMessage", "msg_1")
    second = streaming.view("started", "agentMessage", "msg_1")
    assert streaming.fold(delta())[0]["params"]["itemId"] == second != first


def test_a_delta_that_is_sent_twice_comes_out_once(streaming):
    assert [len(streaming.fold(delta(), connection="c", sequence=number)) for number in (0, 1, 1, 2)] == [1, 1, 0, 1]
