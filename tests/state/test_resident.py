"""Sessions that do not fit in memory, and what saving them costs."""

from contextlib import closing
from itertools import zip_longest

import pytest

from itemfold import Folder, Record, StoredFolder, encode
from tests.cache.stories import assistant, call, output, user
from tests.capture.support import raw_item
from tests.core.chat import Chat, as_bytes, merge
from tests.core.simulation import Simulation

TURN = [user("continue"), call("call_0"), output("call_0"), assistant("ok")]


def test_eviction_changes_no_byte_of_the_output_or_the_state():
    chats = [Chat(session=name, restoring=False) for name in ("a", "ab", "é", "closes")]
    for seed, chat in enumerate(chats):
        Simulation(chat, seed).run(turns=4)
    chats[-1].harness("sessionClosed")
    interleaved = [record for row in zip_longest(*(chat.records for chat in chats)) for record in row if record]
    in_memory, saved = Folder(), {}

    with closing(StoredFolder(cache_rows=1)) as tiny, closing(StoredFolder()) as roomy:
        for number, record in enumerate(interleaved):
            expected = as_bytes(in_memory.fold(record).events)
            assert as_bytes(tiny.fold(record).events) == as_bytes(roomy.fold(record).events) == expected
            if number % 37 == 0:
                saved = merge(saved, tiny.take_changes())

        assert merge(saved, tiny.take_changes()) == merge({}, roomy.take_changes())
        assert tiny.cache.rows < roomy.cache.rows / 2


def test_the_cache_stays_small_until_sessions_come_back_and_then_grows_to_its_bound():
    with closing(StoredFolder(cache_rows=1000)) as folder:
        sizes = []
        for _ in range(2):
            for number in range(60):
                folder.fold(Record(f"chat-{number}", encode(raw_item("hi"))))
            folder.take_changes()
            sizes.append(folder.cache.rows)
    assert sizes[0] <= 100
    assert 900 < sizes[1] <= 1000


@pytest.fixture
def stored():
    with closing(StoredFolder()) as folder:
        yield Chat(folder=folder, restoring=False)


def written(chat):
    return sum(len(value or b"") for value in chat.folder.take_changes().values())


def test_a_turn_writes_as_little_in_a_long_session_as_in_a_short_one(stored):
    sizes = []
    for _ in range(400):
        stored.play(*TURN)
        sizes.append(written(stored))
    assert max(sizes[-20:]) < 1.1 * max(sizes[10:30])


@pytest.mark.parametrize("with_request", [True, False])
def test_an_echo_writes_no_item_state_however_long_the_replay(stored, with_request):
    for _ in range(200):
        stored.play(*TURN)
    stored.new_thread()
    if with_request:
        stored.inject(*TURN * 200)
    stored.echo(*TURN)
    written(stored)

    for item in TURN * 199:
        stored.echo(item)
        assert (stored.verdicts[-1], written(stored) < 500) == ("echo", True)


def test_an_ignored_record_writes_nothing_for_its_session(stored):
    stored.play(*TURN)
    written(stored)
    stored.notify("thread/status/changed")
    assert list(stored.folder.take_changes()) == [b"checkpoint"]


def test_an_input_gap_marks_every_timeline_of_every_stored_session(stored):
    stored.play(*TURN)
    stored.new_thread(forkedFromId="thread-1")
    for number in range(150):
        stored.session = f"chat-{number}"
        stored.raw(user("hi"))

    marks = [event for events in stored.folder.mark_input_gap() for _, event in events]

    assert {event.reason for event in marks} == {"input_gap"}
    assert len({(event.session, event.timeline) for event in marks}) == len(marks) == 152
