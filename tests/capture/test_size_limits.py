"""A blob store that does not answer."""

import threading

from itemfold.capture import size_limits
from tests.capture.support import line, raw_item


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
