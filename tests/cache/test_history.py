"""From events to a history: order, ids, branches, epochs and verdicts."""

import itertools
import json

import msgspec
import pytest

from itemfold.cache.database import open_database
from itemfold.cache.history import Histories
from itemfold.cache.store import Store
from tests.cache.stories import (
    Story,
    apply,
    assistant,
    call,
    history_bytes,
    history_of,
    judgement,
    output,
    reasoning,
    texts,
    user,
)


@pytest.fixture
def story():
    return Story()


def test_items_come_back_in_order_under_the_providers_ids(story):
    story.add(user("rules"), item_class="context")
    story.add(user("go", id="msg_1"))
    story.add(reasoning("rs_1"))
    lookup = story.add(call("call_0", id="fc_1"))
    story.add({"type": "other"}, item_class="trajectory")
    story.add(output("call_0"), answers=lookup)

    items = [user("go", id="msg_1"), reasoning("rs_1"), call("call_0", id="fc_1"), output("call_0")]
    assert story.history() == {"items": items, "verdict": "complete", "reasons": []}


def test_a_null_provider_id_gives_no_id_and_the_empty_string_maps_back(story):
    story.add(user("go", id=None))
    story.add(output("", id=""), answers=story.add(call("", id="")))

    assert story.history(repairs="none")["items"] == [user("go"), call("", id=""), output("", id="")]
    assert judgement(story.history(repairs="none")) == ("complete",)
    assert judgement(story.history()) == ("repaired", "refused_item_id", "empty_call_id")


def test_numbers_keep_their_spelling(story):
    numbers = b"[1.10,1e2,1E-7,1e999,-0.0,123456789012345678901234567890]"
    story.add({"type": "future_item", "numbers": msgspec.Raw(numbers)})

    assert numbers in history_bytes(story.records(), "chat")


def test_a_revision_takes_the_items_place_and_a_retraction_cuts(story):
    one, _, _ = story.says("one", "two", "three")
    story.revise(one, content=user("uno")["content"])
    story.retract(2)
    story.says("four")

    assert texts(story.history()) == ["uno", "two", "four"]


def test_a_replaced_history_is_complete_again_and_keeps_known_ids(story):
    story.says("one")
    kept = story.add(assistant("two", id="msg_2"))
    story.incomplete()
    assert judgement(story.history()) == ("incomplete", "dead_letter")

    story.retract(0, "replaced")
    story.says("summary")
    story.add_again(kept)

    assert story.history()["items"] == [user("summary"), assistant("two", id="msg_2")]
    assert judgement(story.history()) == ("complete",)


def test_a_fork_keeps_its_parents_items_as_they_were(story):
    one, _, _ = story.says("one", "two", "three")
    story.branch("fork", "main", 2)
    story.says("left", "later", timeline="fork")
    story.branch("nested", "fork", 1)
    story.says("deep", timeline="nested")

    story.revise(one, content=user("uno")["content"])
    story.retract(0, "replaced")
    story.incomplete()
    story.retract(0, timeline="fork")

    assert texts(story.history()) == []
    assert texts(story.history("fork")) == ["one", "two"]
    assert texts(story.history("nested")) == ["one", "two", "left", "deep"]
    assert judgement(story.history("nested")) == ("complete",)


def test_replacing_a_fork_drops_what_it_inherited(story):
    story.says("one")
    story.branch("fork", "main", 1)
    story.retract(0, "replaced", "fork")
    story.says("summary", timeline="fork")

    assert [texts(story.history(name)) for name in ("main", "fork")] == [["one"], ["summary"]]


def test_a_fork_inherits_its_parents_flaws_and_a_sub_agent_only_with_a_position(story):
    story.says("one")
    story.incomplete()
    story.branch("fork", "main", 1)
    story.branch("agent", "main", None, "sub_agent")
    story.branch("heir", "main", 1, "sub_agent")

    assert judgement(story.history("fork")) == ("incomplete", "dead_letter")
    assert story.history("heir") == story.history("fork")
    assert story.history("agent") == {"items": [], "verdict": "complete", "reasons": []}


@pytest.mark.parametrize(("parent", "position"), [("main", None), ("main", 2), (None, 0), ("unheard-of", 1)])
def test_a_fork_from_an_unknown_place_is_incomplete(story, parent, position):
    story.says("one")
    story.branch("fork", parent, position)

    assert judgement(story.history("fork")) == ("incomplete", "unknown_fork_point")


@pytest.mark.parametrize("topic", ["items", "identities"])
@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_gap_on_either_topic_is_never_complete(story, topic, lost):
    story.says("one")
    story.end_turn("turn-1")
    story.says("two", "three")
    del getattr(story, topic)[lost]

    verdict, *reasons = judgement(story.history())
    assert (verdict, "sequence_gap" in reasons) == ("incomplete", True)


def test_a_branch_whose_start_was_lost_is_incomplete(story):
    story.says("one")
    story.branch("fork", "main", 1)
    story.says("left", timeline="fork")
    del story.items[1]

    assert judgement(story.history("fork")) == ("incomplete", "sequence_gap")


def test_a_replacement_heals_a_late_start_unless_it_needs_a_lost_mapping(story):
    one, _ = story.says("one", "two")
    story.retract(0, "replaced")
    story.says("summary")

    def started_late():
        return history_of([record for record in story.records() if record[1].seq > 0], "chat")

    assert judgement(started_late()) == ("complete",)
    story.add_again(one)
    assert judgement(started_late()) == ("incomplete", "missing_mapping")


def test_an_item_that_arrives_before_its_mapping_is_served_without_a_wrong_id(story):
    lookup = story.add(call("call_0", id="fc_1"))
    story.add(output("call_0"), answers=lookup)
    story.identities.clear()

    assert story.history()["items"] == [call(lookup.call_id), output(lookup.call_id)]
    assert judgement(story.history()) == ("incomplete", "missing_mapping")


def test_events_read_twice_count_once(story):
    story.says("one", "two")
    story.retract(1)
    story.says("three")

    assert history_of(story.records() + story.records()[:3], "chat") == story.history()


def test_a_session_that_comes_back_is_the_same_however_the_topics_interleave():
    old, new = Story(epoch="old"), Story(epoch="new")
    old.says("fresh")
    old.close()
    new.add(user("fresh", id="msg_1"))
    new.says("start")

    for turns in set(itertools.permutations(["items"] * 4 + ["identities"] * 4)):
        topics = {"items": iter(old.items + new.items), "identities": iter(old.identities + new.identities)}
        with open_database() as database:
            apply(Store(database), [(topic, next(topics[topic])) for topic in turns])
            reader = Histories(database)

            assert reader.history("chat").items == [user("fresh", id="msg_1"), user("start")], turns
            assert reader.history("chat").verdict == "complete"
            assert reader.identity(old.items[0].item_id).session == "chat"
            assert database.execute("SELECT * FROM closing").fetchall() == []


def test_an_epoch_that_begins_while_another_is_open_is_incomplete_until_replaced():
    old, new = Story(epoch="old"), Story(epoch="new")
    old.says("one")
    new.says("two")
    assert judgement(history_of(old.records() + new.records(), "chat")) == ("incomplete", "overlapping_epochs")

    new.retract(0, "replaced")
    assert judgement(history_of(old.records() + new.records(), "chat")) == ("complete",)


def test_an_event_type_or_a_reason_from_a_later_version_is_no_lost_record():
    story = Story()
    story.says("hi")
    stamp = {"v": 1, "session": story.session, "epoch": story.epoch, "time_ms": None}
    later = [("items", stamp | {"type": "not.yet", "seq": 1}), ("identities", stamp | {"type": "not.yet", "seq": 1})]
    unheard_of = stamp | {"type": "timeline.incomplete", "seq": 2, "timeline": "main", "reason": "new", "turn_id": None}

    assert json.loads(history_bytes([*story.records(), *later], "chat"))["verdict"] == "complete"
    assert json.loads(history_bytes([*story.records(), *later, ("items", unheard_of)], "chat"))["reasons"] == ["new"]
