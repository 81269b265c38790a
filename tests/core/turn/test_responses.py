"""Where responses end, and their usage."""

import pytest

from tests.cache.stories import assistant, call, output, reasoning, user
from tests.core.chat import USAGE, Chat


def report(chat, total):
    usage = {"last": USAGE, "total": {"totalTokens": total}}
    chat.notify("thread/tokenUsage/updated", turnId=chat.turn, tokenUsage=usage)


def tokens(chat, event_type):
    return [usage and usage["total_tokens"] for usage in chat.of(event_type, "usage")]


def test_usage_that_is_reported_in_both_ways_and_repeated_counts_once(chat):
    chat.start_turn()
    for number in (1, 2):
        chat.raw(assistant("ok"))
        for _ in range(2):
            chat.end_response(f"resp_{number}", USAGE)
            report(chat, 15 * number)
    chat.end_turn()
    chat.end_turn()
    assert (tokens(chat, "response.completed"), tokens(chat, "turn.completed")) == ([15, 15], [30])


def test_with_no_end_event_a_response_ends_at_the_first_model_item_after_an_output(chat):
    chat.start_turn(user("hi"), reasoning("rs_1"), call("c"), output("c"))
    report(chat, 15)
    chat.raw(assistant("ok"))
    report(chat, 30)
    chat.end_turn()

    first, second = chat.of("response.completed", "response_id")
    assert chat.of("item.added", "response_id") == [None, first, first, None, second]
    assert tokens(chat, "response.completed") == [15, 15]


def test_the_total_that_a_resumed_thread_begins_with_is_no_usage(chat):
    chat.new_thread()
    report(chat, 900)
    chat.start_turn(assistant("ok"))
    report(chat, 900)
    chat.end_turn()
    assert tokens(chat, "turn.completed") == [None]


def test_an_interrupted_response_is_incomplete(chat):
    chat.start_turn(assistant("half"))
    chat.end_turn("interrupted")
    assert chat.of("response.completed", "status") + chat.of("turn.completed", "status") == [
        "incomplete",
        "interrupted",
    ]


def test_a_response_gets_its_identity_at_its_end(chat):
    chat.start_turn(assistant("ok"))
    (response,) = chat.of("item.added", "response_id")
    assert response not in chat.ledger.identities
    chat.end_response("resp_1")
    assert chat.ledger.provider_id(response) == "resp_1"


def test_the_model_is_the_threads_the_turns_or_the_one_rerouted_to(chat):
    chat.new_thread(model="small")
    chat.play()
    chat.request("turn/start", model="large")
    chat.start_turn()
    chat.notify("model/rerouted", toModel="safe")
    chat.end_turn()
    chat.play()
    assert chat.of("turn.completed", "model") == ["small", "safe", "large"]


def test_a_response_has_the_same_key_in_another_session_and_an_equal_one_has_its_own():
    def keys(session):
        chat = Chat(session=session)
        chat.start_turn()
        for number in range(2):
            chat.end_response(f"resp_{number}", USAGE)
        return chat.of("response.completed", "key")

    assert keys("one") == keys("another")
    assert len(set(keys("one"))) == 2


def test_usage_names_the_model_and_tier_that_the_turn_began_with(chat):
    chat.new_thread(model="first")
    chat.reply(chat.request("turn/start", model="refused"), refused=True)
    chat.request("turn/start", serviceTierForTurn="priority")
    for _ in range(2):
        chat.start_turn()
        chat.notify("thread/settings/updated", threadSettings={"model": "second"})
        chat.end_response(None, USAGE)
        chat.end_turn()

    ran = [(event["model"], event["service_tier"]) for event in chat.of("response.completed")]
    assert ran == [("first", "priority"), ("second", None)]


@pytest.mark.parametrize("info", ["httpConnectionFailed", {"httpConnectionFailed": {"httpStatusCode": 502}}])
def test_a_failed_turn_has_its_cause(chat, info):
    turn = {"id": chat.start_turn(), "status": "failed", "error": {"message": "no", "codexErrorInfo": info}}
    chat.notify("turn/completed", turn=turn)

    assert chat.of("turn.completed", "error") == [{"code": "httpConnectionFailed", "message": "no"}]
