"""Live items, where content alone never makes an echo."""

import pytest

from tests.cache.stories import assistant, call, output, reasoning, user

CALL, RESULT = call("call_0", id="fc_0"), output("call_0", id="fco_1")


def custom_output(text):
    return output("c", text, type="custom_tool_call_output")


def test_equal_content_is_never_an_echo(chat):
    log = [user("continue"), user("continue"), assistant("ok"), assistant("ok", id=""), assistant("ok", id="")]
    chat.play(*log)
    assert chat.history == log


@pytest.mark.parametrize("item", [assistant("ok", id="msg_1"), reasoning("rs_1"), CALL, RESULT])
def test_a_known_id_is_an_echo_or_a_revision(chat, item):
    chat.start_turn(item, item, item | {"note": "more"})
    assert (chat.verdicts[1:], chat.history) == (["emitted", "echo", "emitted"], [item | {"note": "more"}])


def test_a_known_id_that_has_just_been_announced_is_a_new_item(chat):
    chat.start_turn()
    shown = []
    for _ in range(2):
        shown.append(chat.show("agentMessage", "msg_0"))
        chat.raw(assistant("ok", id="msg_0"))
    assert chat.of("item.added", "item_id") == shown


def test_a_call_id_from_an_earlier_response_is_a_new_call(chat):
    chat.play(*[call("call_0"), output("call_0")] * 2)
    assert chat.ledger.pairing() == [0, 0, 2, 2]


@pytest.mark.parametrize("second", [call("call_0", id="fc_1"), call("call_0", "other")])
def test_two_calls_in_one_response_may_share_a_call_id_and_are_answered_in_order(chat, second):
    chat.play(CALL, second, output("call_0", "a"), output("call_0", "b"))
    assert chat.ledger.pairing() == [0, 1, 0, 1]


def test_an_equal_call_with_no_id_in_the_open_response_is_an_echo(chat):
    chat.play(call("call_0"), call("call_0"), output("call_0"), output("call_0"))
    assert chat.history == [call("call_0"), output("call_0")]


def test_that_call_is_added_after_all_if_the_server_runs_both(chat):
    chat.start_turn(call("call_0"), call("call_0"))
    shown = [chat.show("dynamicToolCall", "call_0") for _ in range(2)]
    chat.raw(output("call_0"), output("call_0"))
    assert chat.of("item.added", "call_id") == shown * 2


@pytest.fixture
def held(chat):
    """A turn in which a call has come again, with its id and content."""
    chat.start_turn(CALL)
    chat.end_response()
    chat.raw(RESULT, CALL)
    chat.end_response()
    assert chat.history == [CALL, RESULT]
    return chat


def test_a_held_call_that_is_not_run_stays_an_echo_and_leaves_no_payload(held):
    held.raw(RESULT)
    held.end_turn()
    assert held.history == [CALL, RESULT]
    assert b"lookup" not in b"".join(held.saved.values())


def test_a_held_call_is_added_when_the_server_starts_it(held):
    shown = held.view("started", "dynamicToolCall", "call_0")
    assert (held.history, held.of("item.added", "call_id")[-1]) == ([CALL, RESULT, CALL], shown)
    assert held.of("item.added", "response_id")[::2] == held.of("response.completed", "response_id")


def test_a_held_call_is_added_by_an_output_with_a_new_id(held):
    held.raw(output("call_0", id="fco_2"))
    assert held.ledger.pairing() == [0, 0, 2, 2]


def test_once_a_session_has_reused_an_id_no_call_is_held(held):
    held.raw(output("call_0", id="fco_2"), CALL)
    assert held.ledger.pairing() == [0, 0, 2, 2, 4]


def test_an_output_of_an_answered_call_is_an_echo_or_a_revision(chat):
    chat.play(call("c"), output("c", "a"), output("c", "a"), output("c", "b"))
    assert (chat.history, chat.echoes) == ([call("c"), output("c", "b")], ["identical"])


@pytest.mark.parametrize(
    "outputs", [[output("c", id="fco_1"), output("c", id="fco_2")], [custom_output("tick"), custom_output("tock")]]
)
def test_a_new_id_or_a_different_custom_output_is_a_further_output(chat, outputs):
    chat.play(call("c"), *outputs, outputs[0])
    assert (chat.history, chat.ledger.pairing()) == ([call("c"), *outputs], [0, 0, 0])


def test_an_output_with_no_call_is_kept_and_marked(chat):
    chat.play(output("nobody", "a"), output("nobody", "b"))
    assert chat.of("item.added", "orphan") == [True, True]


def test_an_output_may_come_a_turn_after_its_call(chat):
    chat.play(call("c"))
    chat.play(output("c"))
    assert chat.ledger.pairing() == [0, 0]


def test_a_call_that_an_earlier_turn_left_unanswered_takes_no_later_calls_output(chat):
    chat.start_turn(call("call_0", "A"))
    chat.end_turn("interrupted")
    chat.play(call("call_0", "B"), output("call_0"))
    assert chat.ledger.pairing() == [0, 1, 1]


def test_calls_with_empty_ids_stay_distinct_and_are_answered_in_order(chat):
    log = [call(""), call(""), output(""), output(""), output("")]
    chat.play(*log)
    assert (chat.history, chat.ledger.pairing()) == (log, [0, 1, 0, 1, 4])


def test_an_item_that_comes_after_its_turn_has_ended_is_kept(chat):
    chat.play(user("hi"))
    chat.raw(assistant("late"))
    assert chat.of("item.added", "turn_id") == chat.of("turn.completed", "turn_id") * 2
    assert chat.gauges["open_turns"] == chat.gauges["open_responses"] == 0
