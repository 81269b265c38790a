"""What the harness says itself: items, snapshots and a replaced history."""

from tests.cache.stories import assistant, call, output, user

GO, OK = user("continue"), assistant("ok")


def state(chat, *items):
    for item in items:
        chat.harness("item", item=item)


def test_a_providers_copy_never_revises_a_stated_call_or_output(chat):
    stated = [call("c", "mine"), output("c", "mine")]
    chat.start_turn()
    state(chat, stated[0])
    chat.raw(call("c", "theirs", id="fc_1"))
    state(chat, stated[1])
    chat.raw(output("c", "theirs", id="fco_1"))
    chat.rebuild(call("c", "theirs"), output("c", "theirs"))

    assert (chat.history, chat.echoes) == (stated, ["harness_authority"] * 4)


def test_the_harness_revises_a_providers_output_and_has_the_last_word(chat):
    chat.play(call("c"), output("c", "theirs"))
    state(chat, output("c", "mine"))
    chat.rebuild(call("c"), output("c", "theirs"))
    assert (chat.history, chat.of("item.revised", "origin")) == ([call("c"), output("c", "mine")], ["harness"])


def test_a_stated_message_can_be_revised_by_the_provider(chat):
    state(chat, assistant("draft", id="msg_1"))
    chat.play(assistant("final", id="msg_1"))
    assert chat.history == [assistant("final", id="msg_1")]


def test_equal_stated_messages_are_distinct(chat):
    state(chat, GO, GO)
    assert chat.history == [GO, GO]


def test_stated_results_answer_each_use_of_a_call_id(chat):
    chat.start_turn()
    for _ in range(2):
        chat.raw(call("call_0"))
        state(chat, output("call_0"))
        chat.raw(output("call_0"))
    assert chat.ledger.pairing() == [0, 0, 2, 2]


def test_a_call_equal_to_a_stated_and_answered_one_is_held(chat):
    state(chat, call("call_0"), output("call_0"))
    chat.start_turn(call("call_0"))
    assert chat.verdicts[-1] == "echo"
    chat.show("dynamicToolCall", "call_0")
    chat.raw(output("call_0"))
    assert chat.ledger.pairing() == [0, 0, 2, 2]


def test_a_stated_call_that_was_never_answered_does_not_swallow_calls_of_later_turns(chat):
    chat.start_turn()
    state(chat, call("call_0", "A"))
    chat.end_turn("interrupted")
    chat.play(call("call_0", "B"), output("call_0"))
    assert chat.ledger.pairing() == [0, 1, 1]


def test_a_stated_call_does_not_swallow_a_second_call_with_its_id_in_the_same_response(chat):
    chat.start_turn(call("call_0", "A", id="fc_1"))
    state(chat, call("call_0", "A"))
    chat.raw(call("call_0", "B", id="fc_2"))
    assert [item["arguments"] for item in chat.history] == ["A", "B"]


def test_stated_exchanges_that_reuse_every_id_stay_distinct(chat):
    log = [call("call_0", "A", id="fc_0"), output("call_0", "a"), call("call_0", "B", id="fc_0"), output("call_0", "b")]
    state(chat, *log)
    assert (chat.history, chat.ledger.pairing()) == (log, [0, 0, 2, 2])


def test_stated_outputs_that_reuse_an_id_answer_their_own_calls(chat):
    log = [call("call_0", "A"), output("call_0", "a", id="o"), call("call_0", "B"), output("call_0", "b", id="o")]
    state(chat, *log)
    assert (chat.history, chat.ledger.pairing()) == (log, [0, 0, 2, 2])


def test_a_stated_output_may_name_its_call_by_the_public_id(chat):
    chat.start_turn(call("call_0", "A"), call("call_0", "B"))
    state(chat, output(chat.of("item.added", "call_id")[1]))
    assert (chat.history[-1], chat.ledger.pairing()) == (output("call_0"), [0, 1, 1])


def test_cumulative_snapshots_add_only_what_is_new(chat):
    log = [assistant("a", id="msg_1"), call("c"), output("c"), assistant("b", id="msg_2")]
    for length in (1, 2, 4, 4):
        chat.harness("snapshot", items=log[:length])
    assert (chat.history, set(chat.of("item.added", "origin"))) == (log, {"provider"})


def test_in_snapshots_items_with_no_identity_stay_distinct(chat):
    chat.harness("snapshot", items=[OK])
    chat.harness("snapshot", items=[OK, OK])
    assert chat.history == [OK] * 3


def test_snapshots_that_are_not_cumulative_may_reuse_a_call_id_and_split_an_exchange(chat):
    log = [call("call_0", "A"), output("call_0"), call("call_0", "B"), output("call_0")]
    for item in log:
        chat.harness("snapshot", items=[item])
    assert (chat.history, chat.ledger.pairing()) == (log, [0, 0, 2, 2])


def test_a_snapshot_of_an_equal_call_with_another_result_loses_neither(chat):
    log = [call("call_0", id="fc_1"), output("call_0", "a"), call("call_0", id="fc_2"), output("call_0", "b")]
    chat.harness("snapshot", items=log[:2])
    chat.harness("snapshot", items=log[2:])
    assert chat.history == log


def test_a_replaced_history_keeps_the_public_ids_of_known_items(chat):
    kept = [call("call_0", "B"), output("call_0", "b"), assistant("ok", id="msg_1")]
    chat.play(GO, call("call_0", "A"), output("call_0", "a"), *kept)
    before = chat.of("item.added", "item_id")

    events = chat.harness("historyReplaced", items=[user("summary"), *kept])

    assert (events[0]["type"], events[0]["position"], events[0]["reason"]) == ("items.retracted", 0, "replaced")
    assert (chat.history, chat.ledger.pairing()) == ([user("summary"), *kept], [None, 1, 1, None])
    assert chat.of("item.added", "item_id")[-3:] == before[-3:]


def test_a_replacement_may_edit_and_reorder_and_is_then_what_a_rebuild_matches(chat):
    chat.play(assistant("a", id="msg_1"), assistant("b", id="msg_2"))
    edited = [assistant("b", id="msg_2"), assistant("[redacted]", id="msg_1"), GO, GO]
    chat.harness("historyReplaced", items=edited)
    chat.rebuild(*edited)

    ids = chat.of("item.added", "item_id")
    assert (chat.history, ids[2:4], chat.of("item.revised")) == (edited, [ids[1], ids[0]], [])


def test_a_replacement_keeps_the_id_of_a_known_output_whose_call_it_leaves_out(chat):
    chat.play(call("c"), output("c", id="fco_1"))
    chat.harness("historyReplaced", items=[output("c", id="fco_1")])
    assert chat.of("item.added", "item_id")[1] == chat.of("item.added", "item_id")[2]


def test_an_empty_replacement_empties_the_timeline(chat):
    chat.play(GO)
    chat.harness("historyReplaced", items=[])
    assert chat.history == []


def test_a_harness_message_goes_to_the_timeline_of_the_thread_that_it_names(chat):
    chat.play(GO)
    fork = chat.new_thread(forkedFromId="thread-1")
    chat.harness("item", threadId=fork, item=user("aside"))
    chat.harness("item", item=OK)

    (timeline,) = chat.of("timeline.started", "timeline")
    assert (chat.history, chat.ledger.history(timeline)) == ([GO, OK], [user("aside")])


def test_a_replay_that_repeats_a_stated_exchange_with_the_providers_output_adds_nothing(chat):
    state(chat, call("c"), output("c", "mine"))
    chat.rebuild(call("c"), output("c", "mine"), output("c", "theirs"), call("c"), output("c", "theirs"))
    assert chat.history == [call("c"), output("c", "mine")]
