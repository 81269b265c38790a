"""Consecutive deltas are published as one."""

import pytest

from itemfold.capture import pipeline
from itemfold.capture.publisher import Publisher
from tests.capture.support import line, notification, published, raw_item, read_lines, thread_started
from tests.support.waiting import wait_until

TEXT, REASONING = "item/agentMessage/delta", "item/reasoning/summaryTextDelta"


def delta(text, thread="t1", item="m1", method=TEXT, **more):
    return notification(method, thread, turnId="turn", itemId=item, delta=text, **more)


@pytest.fixture
def joined(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "JOIN_SECONDS", 3600)

    def publish(*messages, **settings):
        traffic = [thread_started("t1"), thread_started("t2"), *messages]
        return [entry["message"] for entry in published(tmp_path, *(("server", m) for m in traffic), **settings)[2:]]

    return publish


def test_deltas_go_as_one_ahead_of_the_next_message(joined):
    assert joined(delta('a"é'), delta("\\"), delta("c\n"), raw_item("x")) == [delta('a"é\\c\n'), raw_item("x")]


def test_only_deltas_of_the_same_part_are_joined(joined):
    parts = [delta("a"), delta("b", item="m2"), *(delta("c", method=REASONING, summaryIndex=n) for n in (0, 1))]
    assert joined(*parts, delta(7)) == [*parts, delta(7)]


def test_threads_that_stream_at_once_keep_their_own_text(joined):
    assert joined(delta("a"), delta("x", "t2"), delta("b"), delta("y", "t2")) == [delta("ab"), delta("xy", "t2")]


def test_joined_deltas_fit_in_a_record(joined):
    messages = joined(*[delta("0123456789")] * 500, max_record_bytes=1024)
    assert "".join(message["params"]["delta"] for message in messages) == "0123456789" * 500
    assert len(messages) < 10


def test_a_stream_that_pauses_is_published_without_another_message(tmp_path):
    with Publisher(tmp_path / "out.jsonl") as publisher:
        for message in (thread_started("t1"), delta("a")):
            publisher.observe("server", line(message))
        wait_until(lambda: len(read_lines(tmp_path / "out.jsonl")) == 2, "the delta")
