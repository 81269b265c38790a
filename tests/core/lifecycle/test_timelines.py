"""Branches, turns taken back, and timelines that are known to be incomplete."""

import pytest

from tests.cache.stories import assistant, user

A, B, C = user("a"), user("b"), user("c")
SPAWNED = {"subAgent": {"thread_spawn": {"parent_thread_id": "thread-1"}}}


def branches(chat):
    return [(event["reason"], event["parent"], event["parent_position"]) for event in chat.of("timeline.started")]


def incomplete(chat):
    return chat.of("timeline.incomplete", "reason")


def revert(chat, turn):
    chat.reply(chat.request("thread/revert", beforeTurnId=turn))
    chat.notify("thread/reverted")


def test_an_announced_thread_belongs_to_main_even_while_a_dead_servers_turn_is_open(chat):
    chat.start_turn(A)
    chat.new_thread()
    chat.play(B)
    assert (chat.history, branches(chat)) == ([A, B], [])


@pytest.mark.parametrize(
    ("info", "branch"),
    [
        ({"forkedFromId": "thread-1"}, ("fork", "main", 1)),
        ({"parentThreadId": "thread-1"}, ("sub_agent", "main", None)),
        ({"source": SPAWNED}, ("sub_agent", "main", None)),
    ],
)
def test_a_thread_that_names_its_source_is_a_branch(chat, info, branch):
    chat.play(A)
    chat.new_thread(**info)
    chat.play(A)

    (timeline,) = chat.of("timeline.started", "timeline")
    assert (branches(chat), chat.history, chat.ledger.history(timeline)) == ([branch], [A], [A])


def test_a_thread_in_a_list_of_receivers_is_a_branch(chat):
    chat.start_turn(A)
    chat.show("collabAgentToolCall", "call_0", receiverThreadIds=["child"])
    chat.end_turn()
    chat.thread = "child"
    chat.play(B)
    assert (branches(chat), chat.history) == ([("sub_agent", "main", None)], [A])


def test_a_thread_that_starts_a_turn_unannounced_during_anothers_is_a_branch(chat):
    chat.start_turn(A)
    chat.thread = "child"
    chat.play(B)
    assert (branches(chat), chat.history) == ([("concurrent", None, None)], [A])


def test_a_nested_forks_position_counts_its_parents_own_items(chat):
    chat.play(A, B)
    fork = chat.new_thread(forkedFromId="thread-1")
    chat.play(C)
    chat.new_thread(forkedFromId=fork)
    assert branches(chat) == [("fork", "main", 2), ("fork", chat.of("timeline.started", "timeline")[0], 1)]


@pytest.mark.parametrize(
    ("cut", "position"), [({"beforeTurnId": "turn-2"}, 1), ({"lastTurnId": "turn-2"}, 2), ({"lastTurnId": "?"}, None)]
)
def test_a_fork_begins_where_its_request_says(chat, cut, position):
    for item in (A, B, C):
        chat.play(item)
    chat.request("thread/fork", **cut)
    chat.new_thread(forkedFromId="thread-1")
    assert branches(chat) == [("fork", "main", position)]
    assert incomplete(chat) == ([] if position else ["unknown_fork_point"])


def test_a_revert_takes_effect_once_at_its_reply(chat):
    turns = [chat.play(item) for item in (A, B, C)]
    chat.reply(chat.request("thread/revert", beforeTurnId=turns[1]))
    assert chat.history == [A]
    chat.notify("thread/reverted")
    assert (chat.history, chat.of("items.retracted", "reason")) == ([A], ["revert"])


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("thread/inject_items", {"items": [C]}),
        ("harness/item", {"item": C}),
        ("harness/snapshot", {"items": [C]}),
        ("harness/historyReplaced", {"items": [A, C]}),
    ],
)
def test_what_a_client_adds_between_a_reverts_reply_and_its_notification_is_kept(chat, method, params):
    turns = [chat.play(item) for item in (A, B)]
    chat.reply(chat.request("thread/revert", beforeTurnId=turns[1]))
    chat.request(method, **params)
    chat.notify("thread/reverted")
    assert (chat.history, incomplete(chat)) == ([A, C], [])


def test_a_fork_between_a_reverts_reply_and_its_notification_begins_at_the_cut(chat):
    turns = [chat.play(item) for item in (A, B)]
    chat.reply(chat.request("thread/revert", beforeTurnId=turns[1]))
    chat.request("thread/fork")
    chat.notify("thread/reverted")
    chat.fold({"method": "thread/started", "params": {"thread": {"id": "fork", "forkedFromId": chat.thread}}})
    assert (chat.of("timeline.started", "parent_position"), incomplete(chat)) == ([1], [])


def test_a_revert_between_anothers_reply_and_notification_waits_for_its_own(chat):
    turns = [chat.play(item) for item in (A, B, C)]
    chat.reply(chat.request("thread/revert", beforeTurnId=turns[2]))
    second = chat.request("thread/revert", beforeTurnId=turns[1])
    chat.notify("thread/reverted")
    assert chat.history == [A, B]
    chat.reply(second)
    chat.notify("thread/reverted")
    assert (chat.history, incomplete(chat)) == ([A], [])


def test_a_revert_whose_server_died_after_the_reply_does_not_hinder_the_next(chat):
    turns = [chat.play(item) for item in (A, B)]
    chat.reply(chat.request("thread/revert", beforeTurnId=turns[1]))
    chat.request("turn/start")
    assert chat.history == [A]
    revert(chat, chat.play(C))
    assert (chat.history, incomplete(chat)) == ([A], [])


def test_an_item_that_comes_again_after_a_revert_is_new(chat):
    revert(chat, chat.play(assistant("ok", id="msg_1")))
    chat.play(assistant("ok", id="msg_1"))
    assert len(set(chat.of("item.added", "item_id"))) == 2


def test_a_rollback_takes_effect_at_its_successful_reply(chat):
    for item in (A, B, C):
        chat.play(item)
    chat.reply(chat.request("thread/rollback", numTurns=3), refused=True)
    for remaining in ([A, B], [A]):
        number = chat.request("thread/rollback", numTurns=1)
        assert len(chat.history) == len(remaining) + 1
        chat.reply(number)
        assert chat.history == remaining


def test_the_clients_answer_to_a_server_request_with_the_same_id_is_not_the_rollbacks_reply(chat):
    chat.play(A)
    number = chat.request("thread/rollback", numTurns=1)
    chat.fold({"id": number, "result": {}}, direction="client")
    chat.fold({"id": number, "result": {"decision": "accept"}})
    chat.fold({"id": str(number), "result": {}})
    assert chat.history == [A]


def test_a_cut_that_is_not_known_retracts_nothing(chat):
    earlier = chat.play(A)
    chat.rebuild(A)
    chat.play(B)
    chat.reply(chat.request("thread/rollback", numTurns=2))
    revert(chat, earlier)
    assert (chat.history, incomplete(chat)) == ([A, B], ["unknown_cut"] * 2)


def test_a_rollback_over_a_steered_turn_or_an_injected_prompt_retracts_nothing(chat):
    chat.start_turn()
    for number, prompt in enumerate((A, B)):
        chat.raw(prompt)
        chat.show("userMessage", f"view-{number}")
    chat.end_turn()
    chat.reply(chat.request("thread/rollback", numTurns=1))
    chat.play(A)
    chat.inject(C)
    chat.reply(chat.request("thread/rollback", numTurns=1))
    assert (chat.history, incomplete(chat)) == ([A, B, A, C], ["unknown_cut"] * 2)


def test_a_replaced_history_forgets_where_its_turns_began(chat):
    turn = chat.play(A)
    chat.harness("historyReplaced", items=[B, C])
    revert(chat, turn)
    assert (chat.history, incomplete(chat)) == ([B, C], ["unknown_cut"])


def test_a_revert_without_its_request_retracts_nothing(chat):
    chat.reply(chat.request("thread/revert", beforeTurnId=chat.play(A)), refused=True)
    chat.notify("thread/reverted")
    assert (chat.history, incomplete(chat)) == ([A], ["revert_without_request"])


def test_a_turn_that_shows_items_which_never_came_raw_is_marked_and_counted(chat):
    chat.start_turn()
    chat.show("agentMessage", "msg_1")
    chat.end_turn()
    assert chat.of("timeline.incomplete", "turn_id") == chat.of("turn.completed", "turn_id")
    assert chat.counts["incomplete_timelines", "missing_raw_items"] == 1


def test_a_message_cut_off_or_a_code_mode_command_is_not_missing(chat):
    chat.start_turn(A)
    chat.show("commandExecution", "exec-1", command="ls")
    chat.view("started", "agentMessage", "msg_1")
    chat.end_turn("interrupted")
    assert incomplete(chat) == []


def test_a_sub_agents_timeline_has_its_role_and_name(chat):
    chat.play(A)
    chat.new_thread(parentThreadId="thread-1", agentRole="explorer", agentNickname="Ada")
    assert [(event["role"], event["name"]) for event in chat.of("timeline.started")] == [("explorer", "Ada")]


@pytest.mark.parametrize("result", [{"userAgent": "codex"}, {"data": []}, {"thread": {"id": "new"}, "model": "m"}])
def test_a_rollback_that_was_never_answered_does_not_take_the_reply_to_another_request(chat, result):
    chat.play(A)
    chat.fold({"id": chat.request("thread/rollback", numTurns=1), "result": result})
    assert chat.history == [A]


def test_what_is_injected_again_after_a_thread_closed_and_resumed_is_new(chat):
    chat.reply(chat.inject(A))
    chat.echo(A)
    chat.notify("thread/closed")
    chat.inject(A)
    assert chat.history == [A, A]
