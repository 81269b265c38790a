"""Each history that the Responses API would refuse, and what is served in its place."""

import pytest

from itemfold.wire.repairs import ABORTED, is_aborted_output
from tests.cache.stories import Story, assistant, call, judgement, output, reasoning, user


@pytest.fixture
def story():
    return Story()


def test_an_unanswered_call_gets_an_aborted_output_until_its_answer_comes(story):
    lookup = story.add(call("call_0"))
    story.says("anyone?")
    assert story.history()["items"] == [call("call_0"), output("call_0", ABORTED), user("anyone?")]
    assert judgement(story.history()) == ("repaired", "unanswered_call")

    story.add(output("call_0"), answers=lookup)
    assert story.history()["items"] == [call("call_0"), user("anyone?"), output("call_0")]
    assert judgement(story.history()) == ("complete",)


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        ("custom_tool_call", "custom_tool_call_output"),
        ("local_shell_call", "function_call_output"),
        ("tool_search_call", "tool_search_output"),
    ],
)
def test_the_aborted_output_is_of_the_calls_kind(story, kind, answer):
    story.add({"type": kind, "call_id": "call_0"})

    _, aborted = story.history()["items"]
    assert (aborted["type"], aborted["call_id"], is_aborted_output(aborted)) == (answer, "call_0", True)


def test_tools_that_the_provider_runs_need_no_pairing(story):
    items = [
        reasoning("rs_1"),
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "tool_search_call", "call_id": None, "execution": "server"},
        {"type": "tool_search_output", "call_id": None, "execution": "server", "tools": []},
    ]
    for item in items:
        story.add(item)

    assert story.history() == {"items": items, "verdict": "complete", "reasons": []}


def test_an_output_with_no_call_is_left_out_even_if_a_later_call_has_its_id(story):
    story.add(output("call_0", "stray"))
    story.add(output("call_0"), answers=story.add(call("call_0")))

    assert story.history()["items"] == [call("call_0"), output("call_0")]
    assert judgement(story.history()) == ("repaired", "orphan_output")


def test_reasoning_needs_the_item_that_followed_it(story):
    story.add(reasoning("before a prompt"))
    story.says("again")
    story.add(reasoning("of a cut response"), response="cut")
    for item in (reasoning("rs_1"), reasoning("rs_2"), assistant("done")):
        story.add(item, response="retry")
    story.add(reasoning("last but one"))
    story.add(reasoning("last"))

    assert story.history()["items"] == [user("again"), reasoning("rs_1"), reasoning("rs_2"), assistant("done")]
    assert judgement(story.history()) == ("repaired", "stranded_reasoning")


def test_a_call_id_past_64_characters_gives_way_to_the_public_one(story):
    fits, too_long = "c" * 64, "c" * 65
    story.add(output(fits), answers=story.add(call(fits)))
    long = story.add(call(too_long))
    story.add(output(too_long), answers=long)

    assert [item["call_id"] for item in story.history()["items"]] == [fits, fits, long.call_id, long.call_id]
    assert judgement(story.history()) == ("repaired", "long_call_id")


def test_a_repeated_item_id_is_removed(story):
    story.add(assistant("one", id="msg_0"))
    story.add(assistant("two", id="msg_0"))

    assert story.history()["items"] == [assistant("one", id="msg_0"), assistant("two")]
    assert judgement(story.history()) == ("repaired", "repeated_item_id")


def test_reasoning_is_served_under_its_own_id_or_not_at_all(story):
    for item in (assistant("one", id="0"), reasoning("0", "a"), assistant("two"), reasoning("0", "b"), assistant("3")):
        story.add(item)

    assert story.history()["items"] == [assistant("one"), reasoning("0", "a"), assistant("two"), assistant("3")]
    assert judgement(story.history()) == ("repaired", "repeated_reasoning_id", "repeated_item_id")


def test_a_reused_call_id_stays_while_outputs_come_in_order(story):
    first, second = story.add(call("call_0", "1")), story.add(call("call_0", "2"))
    story.add(output("call_0", "1"), answers=first)
    story.add(output("call_0", "2"), answers=second)
    story.add(output("call_0", "2, more"), answers=second)

    assert {item["call_id"] for item in story.history()["items"]} == {"call_0"}
    assert judgement(story.history()) == ("complete",)


def test_an_aborted_output_does_not_overtake_the_answer_to_an_earlier_call_with_its_id(story):
    first, _ = story.add(call("call_0", "1")), story.add(call("call_0", "2"))
    story.add(output("call_0", "1"), answers=first)

    assert story.history()["items"][2:] == [output("call_0", "1"), output("call_0", ABORTED)]
    assert judgement(story.history()) == ("repaired", "unanswered_call")


def test_a_call_answered_after_a_later_one_with_its_id_gets_its_public_id(story):
    slow, quick = story.add(call("call_0", "slow")), story.add(call("call_0", "quick"))
    story.add(output("call_0", "quick"), answers=quick)
    story.add(output("call_0", "slow"), answers=slow)

    assert [item["call_id"] for item in story.history()["items"]] == [slow.call_id, "call_0", "call_0", slow.call_id]
    assert judgement(story.history()) == ("repaired", "ambiguous_call_id")


def test_of_two_calls_with_one_id_that_are_answered_a_turn_late_the_earlier_gets_its_public_id(story):
    first, second = story.add(call("c", "1")), story.add(call("c", "2"))
    story.says("anyone?")
    story.add(output("c", "1"), answers=first)
    story.add(output("c", "2"), answers=second)

    assert [item.get("call_id") for item in story.history()["items"]] == [first.call_id, "c", None, first.call_id, "c"]


def test_an_incomplete_history_is_still_repaired(story):
    story.add(call("call_0"))
    story.incomplete()

    assert judgement(story.history()) == ("incomplete", "dead_letter", "unanswered_call")


@pytest.mark.parametrize("item_id", ["", "msg_" + "x" * 61, "fc_1", "item_1"])
def test_an_id_that_the_api_refuses_is_removed_and_reasoning_under_one_is_left_out(story, item_id):
    story.add(reasoning(item_id))
    story.add(assistant("ok", id=item_id))

    assert story.history()["items"] == [assistant("ok")]
    assert judgement(story.history()) == ("repaired", "refused_reasoning_id", "refused_item_id")


def test_a_call_for_which_no_output_can_be_made_up_is_left_out_but_a_hosted_one_stays(story):
    search = {"type": "web_search_call", "call_id": "b"}
    story.add({"type": "computer_call", "call_id": "a"})
    story.add(search)

    assert (story.history()["items"], judgement(story.history())) == ([search], ("repaired", "unanswerable_call"))
