"""A closed session that goes on, and tells its past again."""

import pytest

from itemfold.wire.events import SessionClosed
from tests.analytics.support import everything, exported, recording
from tests.analytics.test_owners_and_writers import after_each_crash, commit
from tests.cache.stories import assistant, call, output, user
from tests.cache.test_going_on import THREE, TWO, backfill, by_injection, converse
from tests.core.chat import Chat

WITH_A_CALL = [user("1?"), call("c"), output("c"), assistant("1!")]


def closed():
    chat = Chat(restoring=False)
    converse(chat, WITH_A_CALL)
    converse(chat, TWO)
    chat.harness("sessionClosed")
    return chat


def events_of(chat):
    return [event for topic, event in chat.emitted if topic == "items"]


def sizes(tables):
    return [len(tables[name]) for name in ("turns", "responses", "tool_calls", "items")]


def by_backfill(chat):
    backfill(chat, WITH_A_CALL, TWO, THREE)


@pytest.mark.parametrize("go_on", [by_backfill, by_injection(*WITH_A_CALL, *TWO)], ids=["backfill", "injection"])
def test_each_row_is_kept_once_under_its_first_id(tmp_path, go_on):
    chat = closed()
    before = commit(tmp_path, past := events_of(chat))
    go_on(chat)
    after = commit(tmp_path, events_of(chat)[len(past) :])

    assert sizes(after) == [3, 4, 1, 8]
    for name, column in (("turns", "turn_id"), ("tool_calls", "call_id"), ("items", "item_id")):
        assert {row[column] for row in before[name]} <= {row[column] for row in after[name]}
    turns = {row["turn_id"] for row in after["turns"]}
    assert {row["turn_id"] for name in ("responses", "items") for row in after[name]} == turns


def test_a_crash_as_a_repeated_turn_ends_leaves_it_once(tmp_path):
    chat = closed()
    backfill(chat, WITH_A_CALL)
    *before, ending = events_of(chat)
    for tables in after_each_crash(tmp_path, before, [ending]):
        assert sizes(tables) == [2, 3, 1, 6]


def test_a_revert_reaches_a_turn_from_before_the_close(tmp_path):
    chat = closed()
    backfill(chat, WITH_A_CALL, TWO)
    chat.reply(chat.request("thread/revert", beforeTurnId="turn-2"))
    tables = commit(tmp_path, events_of(chat))
    assert (sorted(row["retracted"] for row in tables["turns"]), len(tables["items"])) == ([False, True], 4)


def test_a_turn_with_no_response_is_known_by_its_time(tmp_path):
    chat = Chat(restoring=False)
    for time_ms in (5000, 4990, 9000):
        chat.headers = {"timestamp_ms": time_ms}
        chat.play(user("unanswered"))
        chat.harness("sessionClosed")
    assert sum(isinstance(event, SessionClosed) for event in events_of(chat)) == 3
    assert len(commit(tmp_path, events_of(chat))["turns"]) == 2


def test_a_recording_that_has_grown_is_exported_again(tmp_path):
    chat = closed()
    by_injection(*WITH_A_CALL, *TWO)(chat)
    tables = exported(tmp_path, recording(tmp_path / "tapped.jsonl", chat))
    converse(chat, [user("4?")])
    exported(tmp_path, recording(tmp_path / "tapped.jsonl", chat))
    assert sizes(everything(tables)) == [4, 5, 1, 9]
