"""Lifecycle messages under public ids. The ledger checks that no id field shows a provider's id."""

import pytest

from itemfold import Settings
from tests.cache.stories import assistant, call, output, reasoning, user
from tests.core.chat import IDLE, Chat


def test_a_message_has_one_id_from_its_start_to_its_raw_form(chat):
    chat.start_turn()
    ids = [chat.view("started", "agentMessage", "msg_1")]
    ids.append(chat.activity("item/agentMessage/delta", itemId="msg_1", delta="ok")["itemId"])
    ids.append(chat.view("completed", "agentMessage", "msg_1"))
    chat.raw(assistant("ok", id="msg_1"))
    ended = chat.notify("turn/completed", turn={"id": chat.turn, "items": [{"type": "agentMessage", "id": "msg_1"}]})

    assert [*ids, ended[0]["params"]["turn"]["items"][0]["id"]] == chat.of("item.added", "item_id") * 4


def test_a_call_has_one_id_from_its_raw_form_to_its_output(chat):
    chat.start_turn(call("call_0"))
    ids = [chat.view("started", "commandExecution", "call_0")]
    approval = {"threadId": chat.thread, "turnId": chat.turn, "itemId": "call_0"}
    (asked,) = chat.fold({"id": 0, "method": "item/commandExecution/requestApproval", "params": approval})
    ids.append(asked["params"]["itemId"])
    ids.append(chat.activity("item/autoApprovalReview/started", targetItemId="call_0")["targetItemId"])
    ids.append(chat.view("completed", "commandExecution", "call_0"))
    chat.raw(output("call_0"))

    assert ids == chat.of("item.added", "call_id") * 2


def test_views_are_linked_by_order_where_there_are_no_raw_ids(chat):
    chat.start_turn(user("hi"))
    shown = [chat.show("userMessage", "unrelated"), chat.show("reasoning", "rs_1"), chat.show("reasoning", "rs_2")]
    chat.raw(reasoning(None, "first"), reasoning(None, "second"))
    assert chat.of("item.added", "item_id") == shown


def test_a_user_message_maps_back_to_its_raw_id(chat):
    chat.start_turn(user("hi", id="msg_raw"))
    assert chat.ledger.provider_id(chat.show("userMessage", "unrelated")) == "msg_raw"


def test_a_message_that_was_cut_off_does_not_lend_its_id_to_the_next(chat):
    chat.start_turn()
    chat.view("started", "agentMessage", "msg_1")
    whole = chat.show("agentMessage", "msg_2")
    chat.raw(assistant("ok"))
    assert chat.of("item.added", "item_id") == [whole]


def test_calls_that_share_an_id_are_told_apart_by_their_arguments(chat):
    chat.start_turn(call("call_0", '{"q": 1}'), call("call_0", '{"q": 2}'))
    shown = [chat.view("started", "dynamicToolCall", "call_0", tool="lookup", arguments={"q": q}) for q in (2, 1)]
    assert shown[::-1] == chat.of("item.added", "call_id") == [chat.ask(q, arguments={"q": q}) for q in (1, 2)]


def test_a_turn_id_is_scoped_to_its_thread(chat):
    for thread in ("one", "two"):
        chat.thread = thread
        chat.end_turn()
    assert len(set(chat.of("turn.completed", "turn_id"))) == 2


def test_nested_thread_ids_are_replaced(chat):
    chat.start_turn()
    lists = {"senderThreadId": chat.thread, "receiverThreadIds": ["child"], "agentsStates": {"child": "running"}}
    params = chat.activity("item/started", item={"type": "collabAgentToolCall", "id": "call_0", **lists})

    (child,) = chat.of("timeline.started", "timeline")
    assert [params["item"][key] for key in lists] == [params["threadId"], [child], {child: "running"}]


def test_a_hooks_run_id_is_replaced_and_kept_to_its_end(chat):
    chat.start_turn()
    run = {"id": "pre-tool-use:0:call_0"}
    started, completed = (chat.activity(f"hook/{stage}", run=run)["run"]["id"] for stage in ("started", "completed"))
    assert (started, chat.ledger.provider_id(started)) == (completed, run["id"])


def test_users_text_and_tools_data_are_never_rewritten(chat):
    chat.start_turn(call("call_0"))
    data = {"id": "call_0", "threadId": chat.thread, "item": {"id": "call_0"}, "text": f"see {chat.turn}"}
    fields = {"arguments": data, "result": data, "content": [data]}

    item = chat.activity("item/completed", item={"type": "mcpToolCall", "id": "call_0", **fields})["item"]

    assert {key: item[key] for key in fields} == fields
    assert chat.activity("item/tool/call", callId="call_0", arguments=data)["arguments"] == data


def test_an_unknown_item_method_comes_through(chat):
    chat.start_turn()
    shown = chat.view("started", "hologram", "holo_1")
    params = chat.activity("item/hologram/flickered", itemId="holo_1", times=3)
    assert (params["itemId"], params["times"]) == (shown, 3)


@pytest.mark.parametrize(
    "fragment",
    ["agentMessage/delta", "reasoning/summaryTextDelta", "reasoning/summaryPartAdded", "mcpToolCall/progress"],
)
def test_without_deltas_only_the_fragments_are_missing(fragment):
    whole, lean = Chat(), Chat(Settings(deltas=False))
    for chat in (whole, lean):
        chat.start_turn()
        chat.view("started", "agentMessage", "msg_1")
        chat.notify(f"item/{fragment}", turnId=chat.turn, itemId="msg_1")
        chat.view("completed", "agentMessage", "msg_1")
        chat.raw(assistant("ok", id="msg_1"))

    assert lean.of("activity", "method") == ["turn/started", "item/started", "item/completed"]
    assert (len(whole.of("activity")), whole.of("item.added")) == (4, lean.of("item.added"))


def test_a_command_that_ends_after_its_turn_keeps_its_id_though_the_id_is_in_use_again(chat):
    first = chat.start_turn(call("call_0"))
    background = chat.view("started", "commandExecution", "call_0")
    chat.end_turn()
    second = chat.start_turn(call("call_0"))
    running = chat.view("started", "commandExecution", "call_0")

    chat.turn = first
    assert chat.view("completed", "commandExecution", "call_0") == background != running
    chat.turn = second
    chat.end_turn()
    assert chat.gauges == IDLE


def test_each_event_says_which_timeline_it_belongs_to(chat):
    def say(text):
        chat.view("started", "agentMessage", "m", text="")
        for _ in range(3):  # The later ones take the short way.
            chat.activity("item/agentMessage/delta", itemId="m", delta=text)

    parent = chat.thread, chat.start_turn(user("delegate"))
    chat.new_thread(parentThreadId=parent[0])
    chat.start_turn(user("task"))
    say("child")
    chat.end_turn()
    chat.thread, chat.turn = parent
    say("parent")
    chat.harness("sessionClosed")
    (child,) = chat.of("timeline.started", "timeline")
    assert chat.of("activity", "timeline") == ["main", *[child] * 6, *["main"] * 4, None]
