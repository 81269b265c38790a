"""Extreme records: none stops the folder, and none is dropped in silence."""

import random

import pytest

from itemfold import Folder, Record, encode
from itemfold.capture.files import read_records
from itemfold.core.folder import applying
from itemfold.core.model.open_work import MAX_OPEN
from itemfold.core.model.session import Session
from itemfold.wire.limits import MAX_ITEMS, MAX_VALUES
from tests.cache.stories import call, user
from tests.capture.journey import Journey
from tests.core.chat import Chat, as_bytes

MOST = 2**53 - 1


def test_a_rule_that_fails_costs_one_record_and_marks_its_session():
    chat = Chat(restoring=False)
    chat.start_turn(user("hi"))
    for number in range(2050):
        chat.end_response(f"resp_{number}", {"inputTokens": MOST, "totalTokens": MOST})
    chat.end_turn()
    chat.play(user("still here"))

    assert set(chat.of("dead_letter", "reason")) == {"rule_failed"}
    assert chat.of("dead_letter", "detail")[0] == "OverflowError in _take_usage"
    assert len(chat.of("dead_letter")) + len(chat.of("response.completed")) == 2050
    assert set(chat.of("timeline.incomplete", "reason")) == {"dead_letter"}
    assert len(chat.history) == 2


@pytest.mark.parametrize("seed", range(25))
def test_a_rule_that_fails_at_its_very_end_leaves_no_trace_but_its_marks(tmp_path, monkeypatch, seed):
    """One folder fails on a record before its rule, and the other after it. They must go on alike."""
    records, chance = list(read_records([Journey(tmp_path, seed).run(steps=8).tapped])), random.Random(seed)
    early, late, route = Folder(), Folder(), applying.route

    def fail(session, incoming):
        if folder is late:
            route(session, incoming)
        raise KeyError

    for record in records:
        fails, outputs = chance.random() < 0.2, []
        for folder in (early, late):
            with monkeypatch.context() as patch:
                if fails:
                    patch.setattr(applying, "route", fail)
                outputs.append((as_bytes(folder.fold(record).events), folder.gauges))
        assert outputs[0] == outputs[1]


def test_lack_of_memory_is_not_the_records_fault(monkeypatch):
    def run_out(*_):
        raise MemoryError

    monkeypatch.setattr(Session, "add", run_out)
    with pytest.raises(MemoryError):
        Chat(restoring=False).harness("item", item=user("hi"))


def test_too_many_open_calls_make_the_history_incomplete():
    chat = Chat(restoring=False)
    chat.start_turn(*(call(f"call_{number}") for number in range(MAX_OPEN)))
    assert chat.of("timeline.incomplete") == []

    chat.raw(call("one more"))
    assert chat.of("timeline.incomplete", "reason") == ["limit_reached"]


@pytest.mark.parametrize(
    "items",
    [[{"type": "x"}] * (MAX_ITEMS + 1), [{"type": "x", "data": [0] * (MAX_VALUES + 2)}]],
    ids=["items", "values"],
)
def test_a_record_past_a_limit_is_refused_whole(items):
    chat = Chat(restoring=False)
    chat.play(user("hi"))
    chat.harness("snapshot", items=items)

    assert chat.of("dead_letter", "reason") == ["too_many_items"]
    assert chat.of("timeline.incomplete", "reason") == ["dead_letter"]


def test_text_that_only_looks_like_structure_is_within_the_limits():
    message = {"method": "harness/item", "params": {"item": user('\\"{[,' * (MAX_VALUES + 1))}}
    assert Folder().fold(Record("s", encode(message))).verdict == "emitted"
