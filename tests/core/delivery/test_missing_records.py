"""Records that never came, seen from the ones that did."""

import random

import pytest

from itemfold.capture.files import read_records
from itemfold.capture.publisher import Publisher
from tests.cache.stories import user
from tests.capture.journey import Journey
from tests.capture.oracle import Folded
from tests.capture.support import label, line, notification, raw_item
from tests.core.simulation import meaning


def tapped(path, *servers):
    """The records of one tap for each list of messages."""
    for messages in servers:
        with Publisher(path, session="s") as publisher:
            for message in messages:
                publisher.observe("server", line(message))
    return list(read_records([path]))


def served(records, restoring=True, **options):
    folded = Folded(restoring=restoring)
    for record in records:
        folded.take(record)
    return folded.served(**options)


def outcome(records):
    history = served(records)
    return "".join(map(label, history["items"])), *history["reasons"]


@pytest.fixture
def letters(tmp_path):
    return tapped(tmp_path / "tapped.jsonl", map(raw_item, "abc"), map(raw_item, "de"))


@pytest.mark.parametrize(
    ("kept", "wanted"),
    [
        ([0, 1, 2, 3, 4], ("abcde",)),
        ([1, 2, 3, 4], ("bcde", "records_missing")),
        ([0, 2, 3, 4], ("acde", "records_missing")),
        ([0, 1, 3, 4], ("abde", "records_missing")),
        ([3, 4], ("de", "records_missing")),
        ([0, 2, 1, 3, 4], ("acbde", "records_missing")),
        ([0, 1, 0, 1, 2], ("abc",)),
    ],
    ids=["whole", "the start", "the middle", "a tap's end", "a whole tap", "out of order", "sent twice"],
)
def test_a_hole_shows_at_the_next_record(letters, kept, wanted):
    assert outcome([letters[number] for number in kept]) == wanted


def test_input_without_the_evidence_keeps_its_verdict(letters):
    for record in letters:
        record.previous = None
    assert outcome(letters[::2]) == ("ace",)


def test_a_late_record_that_is_still_in_order_clears_the_mark(tmp_path):
    usage = notification("thread/tokenUsage/updated", turnId="turn", tokenUsage={"last": {}, "total": {}})
    a, b, counted, c = tapped(tmp_path / "tapped.jsonl", [raw_item("a"), raw_item("b"), usage, raw_item("c")])

    assert outcome([a, counted]) == ("a", "records_missing")
    assert outcome([a, counted, b, c]) == ("abc",)


def test_sessions_that_share_a_connection_are_no_holes_in_each_other(tmp_path):
    with Publisher(tmp_path / "tapped.jsonl") as publisher:
        for session, text in ("sa", "tx", "sb", "ty", "sc"):
            publisher.item(session, user(text))
    records = list(read_records([tmp_path / "tapped.jsonl"]))

    assert outcome([record for record in records if record.session == "s"]) == ("abc",)


def test_a_session_that_was_closed_begins_anew(tmp_path):
    with Publisher(tmp_path / "tapped.jsonl") as publisher:
        publisher.item("s", user("a"))
        publisher.session_closed("s")
        publisher.item("s", user("b"))

    assert outcome(list(read_records([tmp_path / "tapped.jsonl"]))[2:]) == ("b",)


def test_a_replaced_history_is_complete_again(tmp_path):
    tapped(path := tmp_path / "tapped.jsonl", map(raw_item, "abc"))
    with Publisher(path) as publisher:
        publisher.history_replaced("s", [user("x")])
        publisher.item("s", user("y"))

    assert outcome(list(read_records([path]))[1:]) == ("xy",)


@pytest.mark.parametrize("seed", range(40))
def test_without_any_run_of_records_a_history_is_right_or_incomplete(tmp_path, seed):
    journey, chance = Journey(tmp_path, seed).run(steps=6), random.Random(seed)
    records = list(read_records([journey.tapped]))

    for _ in range(6):
        start = chance.randrange(len(records) - 1)
        end = min(start + chance.choice([1, 1, 3, 20, 100]), len(records) - 1)
        late = records[start:end] if chance.random() < 0.5 else []
        overtaken = end + chance.choice([1, 2, 10])
        history = served([*records[:start], *records[end:overtaken], *late, *records[overtaken:]], restoring=False)

        is_right = list(map(meaning, history["items"])) == list(map(meaning, journey.log))
        assert is_right or history["verdict"] == "incomplete", (start, end, overtaken, bool(late))


def test_a_closed_session_is_whole_again_once_a_tap_has_told_its_thread_from_the_start(chat):
    started = {"method": "thread/started", "params": {"thread": {"id": "t"}}, "rollout": {"by": "catch_up"}}
    chat.fold(started, connection="next", sequence=0, previous="17@before-the-close")
    assert (chat.gauges["sessions"], chat.of("timeline.incomplete")) == (1, [])
