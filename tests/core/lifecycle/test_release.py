"""State goes when what it was for has ended."""

import gc
from contextlib import closing

import pytest

from itemfold import Record, StoredFolder, encode
from itemfold.capture.files import expand, read_records
from itemfold.core.model.session import Session
from tests.cache.stories import assistant, call, output, user
from tests.capture.test_rollouts import ROLLOUTS
from tests.core.chat import IDLE, Chat, merge
from tests.support.deployment import RECORDINGS

BUSY = dict.fromkeys(IDLE, 1)
HEAD, INDEX = 0, 1


def tables(saved):
    """The table of each session record. It is the ninth byte from the key's end."""
    return {key[-9]: value for key, value in saved.items() if key != b"checkpoint"}


@pytest.fixture
def busy(chat):
    chat.start_turn(user("secret"), call("call_0"))
    chat.ask(0)
    assert chat.gauges == BUSY
    return chat


def test_a_waiting_call_outlives_its_response(busy):
    busy.end_response()
    assert busy.gauges == BUSY | {"open_responses": 0}


@pytest.mark.parametrize("status", ["completed", "interrupted", "failed"])
def test_a_turns_end_releases_all_that_it_held(busy, status):
    busy.end_turn(status)
    assert (busy.gauges, set(tables(busy.saved))) == (IDLE, {HEAD, INDEX})


def test_a_rebuild_releases_the_turn_of_a_server_that_was_killed(busy):
    busy.rebuild(user("secret"), call("call_0"))
    assert (busy.gauges, busy.of("response.completed", "status"), busy.of("turn.completed", "status")) == (
        IDLE,
        ["incomplete"],
        ["interrupted"],
    )


def test_a_rebuild_releases_the_turns_of_sub_agents_too(busy):
    busy.thread = "child"
    busy.start_turn(user("task"))
    busy.rebuild(user("secret"))
    assert busy.gauges == IDLE


def test_resuming_a_thread_releases_the_turn_that_died_with_its_server(busy):
    busy.fold({"id": 1, "result": {"thread": {"id": busy.thread, "status": {"type": "idle"}}, "model": "m"}})
    assert busy.gauges == IDLE


def test_a_threads_close_releases_its_replay(busy):
    busy.new_thread()
    busy.inject(user("secret"))
    assert set(tables(busy.saved)) > {HEAD, INDEX}
    busy.notify("thread/closed")
    assert set(tables(busy.saved)) == {HEAD, INDEX}


def test_the_index_holds_no_payload(busy):
    assert not any(b"secret" in value or b"lookup" in value for value in busy.saved.values())


def test_a_close_leaves_nothing_and_is_told_on_two_topics(busy):
    busy.harness("sessionClosed")
    assert (set(busy.gauges.values()), list(busy.saved)) == ({0}, [b"checkpoint"])
    assert (busy.of("session.closed", "reason"), busy.ledger.closed) == (["closed"] * 2, True)


class Unchecked(Chat):
    """For a story too long to check event by event."""

    def fold(self, message):
        self.folder.fold(Record(self.session, encode(message)))


def test_after_ten_thousand_turns_only_the_index_remains_and_after_the_close_nothing():
    with closing(StoredFolder()) as folder:
        chat = Unchecked(folder=folder)
        for _ in range(10_000):
            chat.start_turn(call("call_0"))
            chat.ask(0)
            chat.raw(output("call_0"), assistant("ok"))
            chat.end_turn()
        saved = folder.take_changes()

        assert (chat.gauges, set(tables(saved))) == (IDLE, {HEAD, INDEX})
        assert folder.take_counts()["ids_assigned", "item"] == 30_000
        assert len(tables(saved)[HEAD]) < 150
        chat.harness("sessionClosed")
        assert list(merge(saved, folder.take_changes())) == [b"checkpoint"]


def alive():
    return sum(type(thing) is Session for thing in gc.get_objects())


@pytest.mark.parametrize("cache_rows", [1, 10_000])
def test_a_session_that_closes_or_leaves_the_cache_is_freed_without_the_collector(cache_rows):
    """`run` and `fold` seldom collect, so a cycle would keep it far past the bound on memory."""
    records = list(read_records([*RECORDINGS.glob("*.jsonl"), *expand([ROLLOUTS])]))
    gc.collect()
    gc.disable()
    before = alive()
    try:
        with closing(StoredFolder(cache_rows=cache_rows)) as folder:
            for record in records:
                folder.fold(record)
            assert folder.gauges.sessions > 50
            for name in dict.fromkeys(record.session for record in records):
                folder.fold(Record(name, b'{"method":"harness/sessionClosed","params":{}}'))
            folder.take_changes()
            assert alive() == before
    finally:
        gc.enable()
