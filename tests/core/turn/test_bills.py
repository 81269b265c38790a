"""Which model and tier a response is billed under."""

import pytest

from tests.cache.stories import user
from tests.core.chat import USAGE


def open_thread(chat, thread, **settings):
    chat.thread = thread["id"]
    chat.fold({"id": 1, "result": {"thread": thread, **settings}})


def respond(chat):
    chat.start_turn(user("hi"))
    chat.end_response(usage=USAGE)
    chat.end_turn()


def billed(chat):
    return [(event["model"], event["service_tier"]) for event in chat.of("response.completed")]


@pytest.mark.parametrize(("offered", "tier"), [(None, "priority"), (["priority"], "priority"), ([], None)])
def test_a_tier_is_billed_unless_the_model_list_shows_that_it_was_not_sent(chat, offered, tier):
    open_thread(chat, {"id": "t"}, model="m", serviceTier="priority")
    if offered is not None:
        chat.notify("tap/serviceTiers", models={"m": offered})
    respond(chat)
    assert (billed(chat), chat.of("turn.completed", "service_tier")) == ([("m", tier)], [tier])


def test_a_fork_does_not_inherit_a_tier(chat):
    open_thread(chat, {"id": "t"}, model="m", serviceTier="priority")
    open_thread(chat, {"id": "fork", "forkedFromId": "t"}, model="m")
    respond(chat)
    assert billed(chat) == [("m", None)]


def test_what_the_wire_says_of_a_followed_turn_outweighs_its_rollout(chat):
    open_thread(chat, {"id": "t"}, model="asked", serviceTier="priority")
    chat.notify("rollout/following", found=True)
    chat.request("turn/start", serviceTierForTurn="flex")
    chat.start_turn()
    chat.notify("model/rerouted", toModel="served")
    told = {"by": "follower", "turn": chat.turn, "model": "asked", "serviceTier": "priority"}
    params = {"threadId": "t", "turnId": chat.turn, "usage": USAGE}
    chat.fold({"method": "rawResponse/completed", "params": params, "rollout": told})
    assert billed(chat) == [("served", "flex")]


def test_each_sample_is_billed_once_and_is_no_part_of_a_turn(chat):
    open_thread(chat, {"id": "t"}, model="m")
    respond(chat)
    result = {"responseId": "r", "sourceTurnId": chat.turn, "inputTokens": 7, "cachedInputTokens": 2, "outputTokens": 1}
    for model in (None, "small"):
        reply = {"id": chat.request("thread/sample", model=model), "result": result}
        chat.fold(reply)
        chat.fold(reply)
    chat.reply(chat.request("thread/sample"), refused=True)
    samples = chat.of("response.completed")[1:]
    assert [(each["model"], each["usage"]["total_tokens"]) for each in samples] == [("m", 8), ("small", 8)]
    assert (len({each["key"] for each in samples}), len(chat.history)) == (2, 1)
