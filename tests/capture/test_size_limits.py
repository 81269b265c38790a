"""A blob store that does not answer, and failures that nothing foresees."""

import threading

import pytest

from itemfold.blobs.store import Blobs
from itemfold.capture import size_limits
from itemfold.capture.publisher import Publisher
from itemfold.capture.traffic import Traffic
from tests.capture.support import fold, histories, line, of_type, raw_item


class SilentStore:
    def __init__(self):
        self.uploads, self.wake = 0, threading.Event()

    def offload(self, _session, _value):
        self.uploads += 1
        self.wake.wait()
        return b"by reference"


def test_the_agent_goes_on_with_its_strings_in_place_unless_only_the_store_can_save_them(monkeypatch):
    monkeypatch.setattr(size_limits, "WAIT_SECONDS", 0)
    store, long, too_long = SilentStore(), line(raw_item("x" * 70_000)), line(raw_item("x" * 200_000))
    limiter = size_limits.SizeLimiter(100_000, store)

    assert [limiter.fit("s", None, long) for _ in range(3)] == [[long]] * 3
    store.wake.set()
    assert limiter.fit("s", None, too_long) == [b"by reference"]
    assert store.uploads <= 2


@pytest.mark.parametrize("step", [(threading.Thread, "start"), (Blobs, "offload"), (Traffic, "select")])
def test_an_item_that_is_lost_to_any_failure_leaves_its_history_incomplete(tmp_path, monkeypatch, step):
    def fail(*_):
        raise RuntimeError("can't start new thread")

    with Publisher(tmp_path / "out.jsonl", session="s", blobs=tmp_path / "blobs") as publisher:
        publisher.observe("server", line(raw_item("one")))
        with monkeypatch.context() as patch:
            patch.setattr(*step, fail)
            publisher.observe("server", line(raw_item("x" * 70_000)))
        publisher.observe("server", line(raw_item("three")))

    events = fold(tmp_path / "out.jsonl")
    assert (histories(events), len(of_type("timeline.incomplete", events))) == ([["one", "three"]], 1)
