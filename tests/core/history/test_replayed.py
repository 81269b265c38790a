"""Which item a replayed copy is."""

import uuid

import pytest

from itemfold.wire.repairs import aborted_output
from tests.cache.stories import assistant, call, output, reasoning, user

GO, OK = user("continue"), assistant("ok")


def minted(item, number):
    return item | {"id": f"msg_{uuid.UUID(int=number)}"}


def exchange(arguments, result, call_id="call_0"):
    return [call(call_id, arguments), output(call_id, result)]


@pytest.fixture(params=["echoes only", "with the request"])
def rebuild(request, chat):
    def rebuild(*items):
        chat.new_thread()
        if request.param == "with the request":
            chat.reply(chat.inject(*items))
        chat.echo(*items)

    return rebuild


def test_an_id_finds_its_item_in_any_order(chat, rebuild):
    log = [assistant("a", id="msg_1"), assistant("b", id="msg_2")]
    chat.play(*log)
    rebuild(*reversed(log))
    assert chat.history == log


def test_an_id_is_scoped_to_its_type(chat, rebuild):
    chat.play(assistant("a", id="item_1"))
    rebuild(reasoning("item_1"))
    assert chat.history == [assistant("a", id="item_1"), reasoning("item_1")]


def test_equal_items_are_matched_one_for_one(chat, rebuild):
    chat.play(GO, OK, GO, OK)
    rebuild(GO, OK, GO, OK, GO)
    assert chat.history == [GO, OK, GO, OK, GO]


def test_a_history_never_seen_live_is_taken_whole_and_once(chat, rebuild):
    log = [GO, *exchange("A", "a"), OK, GO, *exchange("B", "a"), OK]
    rebuild(*log)
    rebuild(*log)
    assert (chat.history, chat.ledger.pairing()) == (log, [None, 1, 1, None, None, 5, 5, None])


def test_equal_content_matches_only_after_the_last_match(chat, rebuild):
    chat.play(GO, assistant("ok", id="msg_1"))
    rebuild(assistant("ok", id="msg_1"), GO)
    assert chat.history == [GO, assistant("ok", id="msg_1"), GO]


def test_a_prompt_after_a_summary_is_new(chat, rebuild):
    chat.play(GO, OK)
    rebuild(user("summary"), GO)
    assert chat.history == [GO, OK, user("summary"), GO]


@pytest.mark.parametrize("item", [OK, call("call_0")])
def test_two_ids_from_the_provider_are_never_joined(chat, rebuild, item):
    chat.play(item | {"id": "first"})
    rebuild(item | {"id": "second"})
    assert [item["id"] for item in chat.history] == ["first", "second"]


def test_ids_that_the_server_minted_prove_nothing(chat, rebuild):
    log = [minted(GO, 1), assistant("ok", id="msg_1")]
    chat.play(*log)
    rebuild(minted(GO, 2), minted(OK, 3))
    assert chat.history == log


def test_where_ids_come_again_an_id_alone_revises_only_the_next_item(chat, rebuild):
    chat.start_turn(GO)
    for text in "ab":
        chat.show("agentMessage", "msg_0")
        chat.raw(assistant(text, id="msg_0"))
    rebuild(assistant("unheard", id="msg_0"))
    rebuild(GO, assistant("a, edited", id="msg_0"))
    assert chat.history == [GO, *(assistant(text, id="msg_0") for text in ("a, edited", "b", "unheard"))]


def test_an_answered_call_with_other_arguments_is_another_call(chat, rebuild):
    chat.play(GO, *exchange("A", "a"))
    rebuild(user("summary"), *exchange("B", "b"))
    assert chat.history == [GO, *exchange("A", "a"), user("summary"), *exchange("B", "b")]


def test_a_call_that_directly_follows_the_last_match_is_revised_with_its_output(chat, rebuild):
    chat.play(GO, *exchange("A", "a"))
    rebuild(GO, *exchange("B", "b"))
    assert (chat.history, len(chat.of("item.revised"))) == ([GO, *exchange("B", "b")], 2)


def test_a_truncated_replay_does_not_overwrite_an_earlier_equal_calls_output(chat, rebuild):
    log = [GO, *exchange("A", "first"), *exchange("B", "second"), OK, GO, *exchange("A", "second"), OK]
    chat.play(*log)
    rebuild(*log[6:])
    assert chat.history == log


def test_a_repaired_history_may_name_a_call_by_its_public_id(chat, rebuild):
    chat.play(*exchange("A", "a", call_id="c" * 70))
    rebuild(*exchange("A", "a", call_id=chat.of("item.added", "call_id")[0]))
    assert (chat.history, chat.of("item.revised")) == (exchange("A", "a", call_id="c" * 70), [])


def test_a_repairs_aborted_output_is_left_out(chat, rebuild):
    chat.start_turn(GO, call("call_0"))
    rebuild(GO, call("call_0"), aborted_output("function_call", "call_0"))
    assert chat.history == [GO, call("call_0")]


def test_a_second_copy_in_one_replay_is_an_echo(chat, rebuild):
    log = [assistant("ok", id="msg_1"), *exchange("A", "a")]
    rebuild(*log, *log)
    assert chat.history == log


def test_a_second_equal_call_is_added_if_its_output_differs(chat, rebuild):
    log = [*exchange("A", "first"), *exchange("A", "second")]
    rebuild(*log)
    rebuild(*log)
    assert (chat.history, chat.ledger.pairing()) == (log, [0, 0, 2, 2])


def test_identical_exchanges_with_no_ids_are_told_apart_only_if_they_were_seen_live(chat, rebuild):
    chat.play(*exchange("live", "a") * 2)
    rebuild(*exchange("live", "a") * 2, *exchange("never live", "a") * 2)
    assert chat.history == exchange("live", "a") * 2 + exchange("never live", "a")


def test_empty_ids_never_make_two_items_the_same(chat, rebuild):
    log = [assistant("a", id=""), assistant("b", id=""), *exchange("A", "a", call_id="") * 2]
    rebuild(*log)
    assert (chat.history, chat.ledger.pairing()) == (log, [None, None, 2, 2, 4, 4])


def test_an_output_that_only_the_harness_had_answers_its_call(chat, rebuild):
    chat.start_turn(GO, call("call_0"))
    rebuild(GO, call("call_0"), output("call_0"))
    assert chat.ledger.pairing() == [None, 1, 1]
    assert chat.of("item.added", "orphan") == [False] * 3


def test_a_replay_into_a_running_thread_matches_nothing_that_the_thread_holds(chat):
    chat.play(GO, OK)
    chat.echo(GO)
    assert chat.history == [GO, OK, GO]
