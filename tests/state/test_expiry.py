"""Idle sessions expire by the records' own time."""

from contextlib import closing

import pytest

from itemfold import Record, StoredFolder, encode
from tests.capture.support import raw_item
from tests.core.chat import merge

DAY = 24 * 3_600_000
START = 20_000
WILD = 90_000
ENOUGH = 6
"""Time moves only when several records agree."""


class Partition:
    """A stored folder that is restarted after every record, or never."""

    def __init__(self, restarts):
        self.folder, self.saved, self.restarts = StoredFolder(), {}, restarts

    def hears(self, session, *days):
        """A record on each of these days. Returns the sessions that expired."""
        events = []
        for day in days:
            self.folder.fold(Record(session, encode(raw_item("hi")), timestamp_ms=(START + day) * DAY))
            events += self.folder.advance_time((START + day) * DAY)
            self.saved = merge(self.saved, self.folder.take_changes())
            if self.restarts:
                self.folder.close()
                self.folder = StoredFolder.restored(self.saved)
        closed = [(topic, event) for topic, event in events if getattr(event, "reason", None) == "expired"]
        assert [topic for topic, _ in closed] == ["items", "identities"] * (len(closed) // 2)
        return [event.session for _, event in closed[::2]]


@pytest.fixture(params=[False, True], ids=["running", "restarting"])
def partition(request):
    partition = Partition(request.param)
    yield partition
    partition.folder.close()


def test_a_session_expires_after_thirty_idle_days_and_leaves_only_tombstones(partition):
    partition.hears("idle", 0)

    assert partition.hears("busy", *[30] * ENOUGH) == []
    assert partition.hears("busy", *[31] * ENOUGH) == ["idle"]
    assert not any(b"idle" in key for key in partition.saved)
    assert (partition.folder.gauges.sessions, partition.folder.gauges.open_turns) == (1, 1)


def test_any_record_of_a_session_keeps_it(partition):
    partition.hears("slow", 0, 20)
    assert partition.hears("busy", *[49] * ENOUGH) == []
    assert partition.hears("busy", *[51] * ENOUGH) == ["slow"]


@pytest.mark.parametrize("days", [(WILD, 1, 1, 1), (1, WILD, 1, 1), (1, 1, WILD, 1), (WILD, 0, WILD, 0, WILD, 0)])
def test_a_timestamp_far_in_the_future_expires_nothing(partition, days):
    partition.hears("idle", 0, 0, 0)
    assert partition.hears("busy", *days) == []


def test_nor_does_it_keep_its_own_session_for_ever_once_that_speaks_again(partition):
    partition.hears("wild", 0, 0, 0, WILD, 1)
    assert partition.hears("busy", *[40] * ENOUGH) == ["wild"]


def test_a_timestamp_far_in_the_past_does_not_expire_its_session(partition):
    partition.hears("busy", *[0] * ENOUGH)
    partition.hears("wild", -START + 1)
    assert partition.hears("busy", *[1] * ENOUGH) == []


def test_many_sessions_expire_a_few_at_a_time():
    partition = Partition(restarts=False)
    with closing(partition.folder):
        for number in range(250):
            partition.hears(f"idle-{number}", 0)
        assert [len(partition.hears("busy", 40)) for _ in range(6)] == [0, 0, 100, 100, 50, 0]


def test_a_session_with_no_timestamps_is_idle_from_when_there_is_a_time(partition):
    partition.folder.fold(Record("timeless", encode(raw_item("hi"))))

    assert partition.hears("busy", *[0] * ENOUGH, *[29] * ENOUGH) == []
    assert partition.hears("busy", *[31] * ENOUGH) == ["timeless"]
