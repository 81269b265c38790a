"""Only a public id settles a call, and only once."""

import pytest

from tests.cache.stories import call, output
from tests.core.chat import FOUND, IDLE, Chat


@pytest.fixture
def waiting(chat):
    """The public id of `call_0`, which waits under the request id 7 after its response has ended."""
    chat.start_turn(call("call_0"))
    chat.end_response()
    return chat.ask(7, connection="server-1")


def test_an_answer_gives_the_reply_to_send_and_where(chat, waiting):
    assert chat.answer(waiting) == {"id": 7, "result": FOUND}
    (event,) = chat.of("result.accepted")
    fields = ("call_id", "provider_thread_id", "provider_turn_id", "provider_call_id", "connection")
    assert [event[field] for field in fields] == [waiting, "thread-1", "turn-1", "call_0", "server-1"]


def test_a_provider_id_or_another_sessions_id_settles_nothing(chat, waiting):
    other = Chat(session="other")
    other.start_turn(call("call_0"))

    assert [chat.answer(name) for name in ("call_0", other.ask(7), "")] == ["provider_id", "unknown_id", "unknown_id"]
    assert chat.answer(waiting)["id"] == 7


def test_a_call_that_the_server_has_not_asked_about_is_not_waiting(chat):
    chat.start_turn(call("call_0"))
    assert chat.answer(chat.of("item.added", "call_id")[0]) == "not_waiting"


ENDINGS = {
    "a first answer": (lambda chat: chat.answer(chat.of("item.added", "call_id")[0]), "already_answered"),
    "the harness's reply": (lambda chat: chat.fold({"id": 7, "result": {"success": True}}), "answered_directly"),
    "its error": (lambda chat: chat.fold({"id": 7, "error": {"code": 1}}, direction="client"), "answered_directly"),
    "its stated output": (lambda chat: chat.harness("item", item=output("call_0")), "answered_directly"),
    "the raw output": (lambda chat: chat.raw(output("call_0")), "answered_directly"),
    "the server's word": (lambda chat: chat.notify("serverRequest/resolved", requestId=7), "answered_directly"),
    "an interruption": (lambda chat: chat.end_turn("interrupted"), "turn_ended"),
    "the thread's close": (lambda chat: chat.notify("thread/closed"), "thread_ended"),
    "a rebuild": (lambda chat: chat.rebuild(call("call_0")), "thread_ended"),
    "the session's close": (lambda chat: chat.harness("sessionClosed"), "unknown_id"),
}


@pytest.mark.parametrize(("ending", "reason"), ENDINGS.values(), ids=ENDINGS)
def test_a_late_answer_is_rejected_with_what_came_before_it(chat, waiting, ending, reason):
    assert chat.gauges["waiting_calls"] == 1
    ending(chat)
    assert (chat.gauges["waiting_calls"], chat.answer(waiting), chat.counts["results", reason]) == (0, reason, 1)


def test_a_result_after_the_close_does_not_bring_the_session_back(chat, waiting):
    chat.harness("sessionClosed")
    chat.answer(waiting)
    assert (chat.gauges["sessions"], list(chat.saved)) == (0, [b"checkpoint"])


def test_the_servers_reply_to_a_client_request_with_the_same_id_settles_nothing(chat, waiting):
    chat.fold({"id": 7, "result": {}})
    chat.fold({"id": 7, "result": {"success": True}}, direction="server")
    assert chat.answer(waiting)["id"] == 7


def test_a_stale_answer_never_settles_a_later_call_with_the_same_ids(chat, waiting):
    chat.rebuild(call("call_0"))
    chat.start_turn(call("call_0"))
    later = chat.ask(7, connection="server-2")
    assert (chat.answer(waiting), chat.answer(later)) == ("thread_ended", {"id": 7, "result": FOUND})


def test_nor_one_in_the_same_turn(chat, waiting):
    chat.answer(waiting)
    chat.view("completed", "dynamicToolCall", "call_0")
    chat.raw(output("call_0"), call("call_0"))
    later = chat.ask(8)
    assert (chat.answer(waiting), chat.answer(later)["id"]) == ("already_answered", 8)


def test_a_later_call_gets_its_own_id_though_no_lifecycle_event_ended_the_earlier_one(chat, waiting):
    chat.answer(waiting)
    chat.raw(output("call_0"), call("call_0"))
    later = chat.ask(8)
    assert later == chat.of("item.added", "call_id")[-1]
    assert (chat.answer(waiting), chat.answer(later)["id"]) == ("already_answered", 8)


@pytest.mark.parametrize("answer_order", [(0, 1), (1, 0)])
def test_two_equal_calls_that_share_an_id_are_asked_about_and_answered_apart(chat, answer_order):
    chat.start_turn(call("call_0", id="fc_1"), call("call_0", id="fc_2"))
    for _ in range(2):
        chat.view("started", "dynamicToolCall", "call_0", tool="lookup", arguments={})
    asked = [chat.ask(0), chat.ask(1)]
    assert sorted(asked) == sorted(chat.of("item.added", "call_id"))
    for number in answer_order:
        assert chat.answer(asked[number])["id"] == number
        assert chat.view("completed", "dynamicToolCall", "call_0", tool="lookup", arguments={}) == asked[number]


def test_a_request_delivered_twice_is_issued_once(chat, waiting):
    assert chat.ask(7) is None
    chat.answer(waiting)
    assert (chat.ask(7), chat.gauges["waiting_calls"]) == (None, 0)


def test_a_request_delivered_again_does_not_take_a_later_call_with_its_call_id(chat, waiting):
    chat.answer(waiting)
    chat.view("completed", "dynamicToolCall", "call_0")
    chat.raw(output("call_0"), call("call_0", '{"q": "next"}'))
    assert chat.ask(7, connection="server-1") is None
    assert chat.answer(chat.ask(8, arguments={"q": "next"}))["id"] == 8


def test_a_call_of_a_thread_with_no_raw_items_can_be_answered(chat):
    chat.start_turn()
    asked = chat.ask("text-id")
    assert (chat.answer("call_0"), chat.answer(asked)["id"]) == ("provider_id", "text-id")


def test_bare_requests_that_reuse_a_call_id_are_different_calls(chat):
    chat.start_turn()
    first = chat.ask(0)
    chat.answer(first)
    assert (chat.ask(1) != first, chat.answer(first)) == (True, "already_answered")


def test_a_request_id_tells_two_requests_about_one_call_apart(chat):
    chat.start_turn(call("call_0"))
    command = chat.view("started", "commandExecution", "call_0")
    params = {"threadId": chat.thread, "turnId": chat.turn, "itemId": "call_0"}
    first, second = (
        chat.fold({"id": number, "method": "item/commandExecution/requestApproval", "params": params})[0]["request_id"]
        for number in (0, 1)
    )

    assert chat.answer(command, {"decision": "accept"}, requestId=second)["id"] == 1
    assert chat.answer(command, {"decision": "accept"}, requestId=second) == "already_answered"
    assert chat.answer(command, {"decision": "accept"}, requestId=first)["id"] == 0


def test_a_request_that_comes_after_its_turn_does_not_wait(chat):
    chat.play(call("call_0"))
    assert (chat.answer(chat.ask(0)), chat.gauges) == ("turn_ended", IDLE)


def test_past_1024_waiting_requests_in_a_turn_the_oldest_is_given_up():
    chat = Chat(restoring=False)
    chat.start_turn()
    asked = [chat.ask(number, f"call_{number}") for number in range(1025)]
    assert (chat.answer(asked[0]), chat.answer(asked[1])["id"]) == ("answered_directly", 1)


def test_an_mcp_tools_approval_is_answered_by_the_public_id_of_its_call(chat):
    chat.start_turn()
    calls = [chat.view("started", "mcpToolCall", f"call_{tool}", tool=tool, arguments={}) for tool in ("read", "wipe")]
    params = {"threadId": chat.thread, "turnId": chat.turn, "_meta": {"tool_name": "wipe"}}

    (event,) = chat.fold({"id": 3, "method": "mcpServer/elicitation/request", "params": params})

    assert event["params"]["callId"] == calls[1]
    assert chat.answer(calls[1], {"action": "accept"}) == {"id": 3, "result": {"action": "accept"}}


@pytest.mark.parametrize(
    "result", ["found", {"success": True}, {"decision": "accept"}, FOUND | {"contentItems": ["hi"]}]
)
def test_a_result_of_the_wrong_shape_settles_nothing(chat, waiting, result):
    assert (chat.answer(waiting, result), chat.answer(waiting)["id"]) == ("wrong_shape", 7)
