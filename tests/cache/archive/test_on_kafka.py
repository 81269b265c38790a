"""The real command, on a real broker, with a folder or a real S3 server as its archive."""

import json
import random
import shutil
import signal
import time

import pytest
from confluent_kafka import TopicPartition

from itemfold.blobs.store import Blobs
from itemfold.cache.archive.objects import zstd
from itemfold.wire.references import LONG
from tests.cache.archive.replicas import unpacked
from tests.cache.archive.test_cold_sessions import said
from tests.cache.service import Publisher, eventually, fetch
from tests.cache.stories import texts, user
from tests.support.deployment import RECORDINGS
from tests.support.disk import files_with
from tests.support.release import latest_release
from tests.support.s3 import BUCKET, s3_process
from tests.support.waiting import wait_until

QUICK = "--archive-interval-seconds", 0.1
AT_ONCE_COLD = "--cold-after-seconds", 0


def start(deployment, name, archive, *arguments):
    return deployment.start(
        "cache", "--state-dir", deployment.state_dir(name), "--archive", archive, *QUICK, *arguments
    )


def answer(cache, path):
    status, body, _ = cache.get(path)
    return json.loads(body) if status else None


def archived(cache):
    def is_settled():
        status = answer(cache, "/v1/archive")
        return status and not (status["lag_seconds"] or status["is_erasing"])

    wait_until(is_settled, lambda: f"the archive:\n{cache.output()[-2000:]}")
    return cache


def trim(deployment):
    names = map(deployment.topic, ("items", "identities", "activity"))
    ends = [TopicPartition(name, number, -1) for name in names for number in range(deployment.partitions)]
    for done in deployment.admin.delete_records(ends).values():
        done.result(30)


def stop_at_the_end(cache):
    wait_until(lambda: cache.metric("itemfold_cache_lag_records") == 0, "the last markers")
    assert cache.stop() == 0


class Writer:
    """Publishes what stories have gained."""

    def __init__(self, deployment):
        self._publisher, self._sent = Publisher(deployment), []

    def send(self, *stories):
        records = [pair for story in stories for pair in story.records() if pair not in self._sent]
        self._publisher.send(records)
        self._sent += records


def test_what_the_latest_release_stored_reaches_the_archive_and_outlives_the_disk_and_the_topics(deployment, tmp_path):
    deployment.create_topics(2).start_operator()
    recording = sorted(RECORDINGS.glob("*.jsonl"))[0]
    for session in ("first", "second"):
        done = deployment.itemfold("publish", recording, "--session", session, "--label", f"tenant={session}")
        assert done.returncode == 0, done.stderr
    deployment.drain()
    state = deployment.state_dir("cache")
    old = deployment.start(
        "cache", "--state-dir", state, "--activity", program=latest_release(tmp_path / "old")
    ).ready()
    histories = [fetch(old, session) for session in ("first", "second")]
    stop_at_the_end(old)
    public_id = deployment.events("identities")[-1]["public_id"]
    trim(deployment)
    paths = [
        "/v1/sessions",
        "/v1/sessions?label=tenant=first",
        f"/v1/identities/{public_id}",
        "/v1/sessions/first/transcript",
        f"/v1/sessions?search={histories[0]['items'][-1]['content'][0]['text'].split()[0]}",
    ]

    upgraded = archived(deployment.start("cache", "--state-dir", state).ready())
    answers = [answer(upgraded, path) for path in paths]
    upgraded.kill()
    shutil.move(state / "archive", tmp_path / "archive")
    shutil.rmtree(state)
    new = start(deployment, "new", tmp_path / "archive").ready()

    assert new.metric("itemfold_cache_cold_sessions") == 2
    assert [answer(new, path) for path in paths] == answers
    assert [fetch(new, session) for session in ("first", "second")] == histories
    assert histories[0]["items"]
    assert [bool(summary["hits"]) for summary in answers[-1]["sessions"]] == [True, True]
    assert new.get("/v1/sessions/never/history")[0] == 404
    without = start(deployment, "without", tmp_path / "empty").ready()
    assert (without.get("/v1/sessions/first/history")[0], fetch(without, "first")["error"]) == (410, "events_lost")
    assert without.metric("itemfold_cache_archive_gaps") > 0


def survive_kills(deployment, archive):
    writer, rng = Writer(deployment.create_topics()), random.Random(1)
    stories = [said(f"s{number}") for number in range(8)]
    caches = {name: start(deployment, name, archive, *AT_ONCE_COLD) for name in "ab"}
    for turn in range(4):
        for cache in caches.values():
            cache.ready()
        for step in range(rng.randint(10, 20)):
            (story := rng.choice(stories)).says(f"{turn}.{step}")
            writer.send(story)
        caches[name := "ab"[turn % 2]].kill()
        if turn >= 2:
            shutil.rmtree(deployment.state_dir(name))
        caches[name] = start(deployment, name, archive, *AT_ONCE_COLD)

    def has_all(cache):
        for story in stories:
            eventually(cache, story.session, **story.history())

    for cache in caches.values():
        has_all(cache)
        stop_at_the_end(archived(cache))
    trim(deployment)
    has_all(new := start(deployment, "new", archive).ready())
    assert answer(new, "/v1/archive")["missed"] == []


def test_two_replicas_that_are_killed_and_lose_their_disks_lose_and_repeat_nothing(deployment, tmp_path):
    survive_kills(deployment, tmp_path / "archive")


def test_a_replica_that_was_paused_through_an_erasure_does_not_bring_the_session_back(deployment, tmp_path):
    writer, archive = Writer(deployment.create_topics()), tmp_path / "archive"
    first, paused = start(deployment, "a", archive, *AT_ONCE_COLD), start(deployment, "b", archive)
    writer.send(story := said("chat", "my secret"))
    eventually(paused, "chat", verdict="complete")
    wait_until(lambda: first.metric("itemfold_cache_cold_sessions"), "the session to go cold")
    paused.process.send_signal(signal.SIGSTOP)
    for number in range(3):  # The first answers a fetch that the paused replica has sent.
        writer.send(said(f"later-{number}", "kept"))
        eventually(first, f"later-{number}", verdict="complete")
    story.close("erased")
    writer.send(story)
    eventually(first, "chat", error="unknown_session")
    stop_at_the_end(archived(first))
    trim(deployment)

    paused.process.send_signal(signal.SIGCONT)

    eventually(paused, "chat", error="unknown_session")
    eventually(archived(paused), "later-2", verdict="complete")
    assert not files_with("my secret", archive, read=unpacked)
    wait_until(lambda: not files_with("my secret", *map(deployment.state_dir, "ab")), "the text to leave the disks")


def test_keep_days_takes_an_old_conversation_with_its_blobs(deployment, tmp_path):
    blobs = Blobs(tmp_path / "blobs")
    stories = [said(name, "text") for name in ("old", "recent")]
    for story, days in zip(stories, (3, 1), strict=True):
        story.items[0].time_ms = int((time.time() - days * 86400) * 1000)
        blobs.offload(story.session, json.dumps({"text": "x" * (LONG + 1)}).encode())
    Writer(deployment.create_topics()).send(*stories)

    cache = start(deployment, "a", tmp_path / "archive", "--keep-days", 2, "--blobs", tmp_path / "blobs").ready()

    wait_until(lambda: not blobs.has_any("old"), "its blobs to go")
    assert (fetch(cache, "old")["error"], texts(fetch(cache, "recent")), blobs.has_any("recent")) == (
        "unknown_session",
        ["text"],
        True,
    )


def test_an_archive_that_cannot_be_used_is_named(deployment, tmp_path):
    (tmp_path / "file").touch()
    deployment.create_topics()
    for archive, words in ((tmp_path / "file", "cannot read the archive at"), ("gs://bucket", "goes in a folder")):
        done = deployment.itemfold(
            "cache", "--state-dir", deployment.state_dir(), "--archive", archive, "--http-port", 0
        )
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr


@pytest.fixture
def s3(deployment, tmp_path):
    with s3_process(tmp_path / "s3") as (env, store, server):
        deployment.env |= env
        yield store, server


@pytest.mark.s3
def test_two_replicas_on_s3(deployment, s3):
    survive_kills(deployment, f"s3://{BUCKET}/archive")


@pytest.mark.s3
def test_an_outage_of_s3_holds_up_only_cold_sessions_and_an_erasure_follows_it(deployment, s3):
    (store, server), archive = s3, f"s3://{BUCKET}/archive"
    writer = Writer(deployment.create_topics())
    writer.send(cold := said("cold", "one"), erased := said("erased", "my secret"))
    first = start(deployment, "first", archive)
    for session in ("cold", "erased"):
        eventually(first, session, verdict="complete")
    stop_at_the_end(first)
    cache = archived(start(deployment, "second", archive).ready())
    assert cache.metric("itemfold_cache_cold_sessions") == 2

    server.send_signal(signal.SIGSTOP)
    cold.says("two")
    erased.close("erased")
    writer.send(cold, erased, said("new", "three"))
    eventually(cache, "new", items=[user("three")], verdict="complete")
    assert fetch(cache, "cold")["error"] == "archive_unavailable"
    eventually(cache, "erased", error="unknown_session")
    wait_until(lambda: cache.metric("itemfold_cache_archive_lag_seconds") > 3, "the metric to show it")
    assert cache.metric("itemfold_cache_archive_failures_total") > 0
    cache.kill()
    cache = start(deployment, "second", archive).ready()
    assert (texts(fetch(cache, "new")), answer(cache, "/v1/archive")["is_erasing"]) == (["three"], True)
    server.send_signal(signal.SIGCONT)

    stop_at_the_end(archived(cache))
    trim(deployment)
    new = start(deployment, "third", archive).ready()
    assert [texts(fetch(new, session)) for session in ("cold", "new")] == [["one", "two"], ["three"]]
    paths = [each["path"] for each in store.list("archive").collect() if "/log/" not in each["path"]]
    assert not [path for path in paths if b"my secret" in zstd.decompress(bytes(store.get(path).bytes()))]
    assert "secret" not in cache.output()
