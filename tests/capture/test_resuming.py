"""A resume publishes only what its session lacks."""

import json
import shutil
import time

import pytest

from itemfold.capture.publisher import Connection, Publisher
from itemfold.capture.spooling import sink
from tests.capture.journey import Journey
from tests.capture.support import histories, of_type, raw_item
from tests.support.waiting import wait_until


class Worker(Journey):
    """A journey with a new publisher for each turn."""

    def __init__(self, folder, destination=None, **settings):
        self.destination, self.settings = destination, {"session": "s", "spool_dir": folder / "spool"} | settings
        super().__init__(folder, 0)

    def _restart(self):
        self.stop()
        self._publisher, self._request = Publisher(self.destination or self.tapped, **self.settings), 0

    def stop(self):
        if hasattr(self, "_publisher"):
            self._publisher.close(60)

    def rebuild(self):
        super().rebuild()
        self.thread.is_raw = False

    def say(self, text):
        """Resume the thread in a new process, and run a turn."""
        self._restart()
        self._resume()
        turn = self._begin(is_plain=True)
        self.thread.answer(turn, text)
        self.thread.end_turn(turn)
        self.stop()


@pytest.fixture(params=["recording", pytest.param("kafka", marks=pytest.mark.server)])
def worker(request, tmp_path):
    """Its `times(text)` says how often an item has been published."""
    deployment = request.getfixturevalue("deployment").create_topics(2) if request.param == "kafka" else None
    worker = Worker(tmp_path, deployment and deployment.connection)
    worker.lines = lambda: (
        [record.value() for record in deployment.read("raw")] if deployment else worker.tapped.read_bytes().splitlines()
    )
    worker.times = lambda text: sum(text.encode() in line and b"rollout/chunk" not in line for line in worker.lines())
    return worker


def test_each_turn_is_published_once_and_the_resume_says_what_it_skipped(worker):
    for text in ("first", "second", "third"):
        worker.say(text)

    assert [worker.times(text) for text in ("first", "second", "third")] == [1, 1, 1]
    skips = [json.loads(line) for line in worker.lines() if b"rollout/caughtUp" in line]
    skips = [skip.get("message", skip)["rollout"] for skip in skips]
    assert skips == [{"by": "catch_up", "turn": turn["id"], "run": 0, "index": 1} for turn in worker.thread.turns[:2]]


def test_that_holds_when_long_strings_go_by_reference(worker, tmp_path):
    worker.settings["blobs"] = tmp_path / "blobs"
    for text in ("long " * 20_000, "second", "third"):
        worker.say(text)

    assert [worker.times(text) for text in ("itemfold-blob:", "second")] == [1, 1]


def test_a_past_with_other_content_in_the_same_place_is_published_whole(worker):
    worker.say("first")
    worker.say("second")
    worker.thread.path.write_bytes(worker.thread.path.read_bytes().replace(b"first", b"other"))

    worker.say("third")
    worker.say("fourth")

    assert [worker.times(text) for text in ("other", "second", "third")] == [1, 2, 1]


def test_what_was_done_without_a_tap_is_published_with_its_cuts(worker):
    worker.say("first")
    worker.say("second")
    worker.thread.write("event_msg", type="thread_rolled_back", num_turns=1)
    worker.thread.answer(turn := worker.thread.start_turn(), "untapped")
    worker.thread.end_turn(turn)

    worker.say("third")

    assert [worker.times(text) for text in ("first", "thread/rollback", "untapped")] == [1, 1, 1]


def test_a_session_that_was_closed_gets_the_whole_past(worker):
    worker.say("first")
    with Publisher(worker.destination or worker.tapped, **worker.settings) as publisher:
        publisher.session_closed("s")

    worker.say("second")
    worker.say("third")

    assert [worker.times(text) for text in ("first", "second")] == [2, 1]


def test_a_session_that_the_operator_has_expired_comes_back_whole(deployment, tmp_path):
    deployment.create_topics().start_operator("--idle-retention-days", 1 / 24).ready()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda real=time.time_ns: real() - 2 * 3600 * 10**9)
        worker = Worker(tmp_path, deployment.connection)
        worker.say("first")
        worker.say("second")
    deployment.produce(("other", raw_item(text)) for text in "abcdef")
    (closed,) = wait_until(lambda: of_type("session.closed", deployment.events("items")), "the session to expire")

    worker.say("third")

    deployment.drain()
    events = [e for e in deployment.events("items") if e["session"] == "s" and e["epoch"] != closed["epoch"]]
    assert (closed["session"], closed["reason"]) == ("s", "expired")
    assert (histories(events), of_type("timeline.incomplete", events)) == ([["first", "second", "third"]], [])


def test_a_session_that_could_expire_at_any_moment_gets_the_whole_past(deployment, tmp_path, monkeypatch):
    worker = Worker(tmp_path, deployment.create_topics().connection)
    worker.say("first")
    monkeypatch.setattr(sink, "TRUST_MS", 0)

    worker.say("second")

    assert (
        sum(b"first" in record.value() and b"rollout/chunk" not in record.value() for record in deployment.read("raw"))
        == 2
    )


def test_what_one_owner_was_sent_does_not_count_for_another(worker):
    worker.say("first")
    shutil.rmtree(worker.home / "itemfold")
    shutil.rmtree(next(worker.settings["spool_dir"].glob("*/owners"), worker.home / "none"), ignore_errors=True)
    worker.settings["labels"] = {"tenant": "bob"}

    worker.say("second")

    assert worker.times("first") == 2


def test_an_item_that_was_too_large_is_published_once_there_is_room(worker):
    worker.settings["max_record_bytes"] = 2000
    worker.say("long " * 500)
    worker.say("second")
    del worker.settings["max_record_bytes"]

    worker.say("third")

    assert worker.times("long long") == 1


def test_while_kafka_is_away_the_whole_past_is_published(deployment, gate, tmp_path):
    worker = Worker(tmp_path, Connection(gate.address, deployment.create_topics().prefix))
    worker.stop = lambda: worker._publisher.close(0)
    worker.say("first")
    worker.say("second")
    gate.open()

    deployment.itemfold("tap", "--drain", "--spool-dir", tmp_path / "spool", "--bootstrap-servers", gate.address)

    assert (
        sum(b"first" in record.value() and b"rollout/chunk" not in record.value() for record in deployment.read("raw"))
        == 2
    )
