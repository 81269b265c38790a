"""Erasing one owner of a session id, and what a cache serves before it knows what has been erased."""

import json
import os
import random
import sqlite3
import time
from contextlib import closing

import msgspec
import pytest
from confluent_kafka.admin import NewTopic

from itemfold.blobs.store import Blobs
from itemfold.cache.blob_gc import BlobCollector
from itemfold.cache.database import FILE_NAME, open_database
from itemfold.cache.history import Histories
from itemfold.cache.lag import Backlog
from itemfold.cache.migrations import STEPS
from itemfold.cache.store import Store
from itemfold.erasure.receipt import Receipt
from itemfold.erasure.targets import Erased, Selection
from itemfold.errors import ItemfoldError
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.events import CLOSED_METHOD, Activity, ErasureScope, SessionClosed, TurnCompleted
from itemfold.wire.references import LONG
from itemfold.wire.session_ids import diverted_id
from tests.cache.live import labelled_chat
from tests.cache.service import Publisher, eventually, start_cache
from tests.cache.stories import Story, apply, user
from tests.operator.stage import ON_PARTITION
from tests.support.cluster import Cluster
from tests.support.deployment import Deployment
from tests.support.waiting import wait_until

TOPICS = ("items", "identities", "activity")


def owner(tenant, session="chat"):
    story = Story(session, f"epoch-{tenant}").label(tenant=tenant)
    story.says(f"said by {tenant}")
    story.emit("activity", Activity(method="turn/plan/updated", params={"turnId": "t", "plan": f"said by {tenant}"}))
    return story


def end(story, reason="closed", only=None):
    scope, params = ({"only": only}, {"only": {"labels": only.labels, "epochs": only.epochs}}) if only else ({}, {})
    story.emit("activity", Activity(method=CLOSED_METHOD, params={"reason": reason, **params}))
    for topic in ("items", "identities"):
        story.emit(topic, SessionClosed(reason=reason, time_ms=int(time.time() * 1000), **scope))
    return story


def interleaved(seed, *stories):
    logs = {topic: [event for story in stories for event in getattr(story, topic)] for topic in TOPICS}
    order = [topic for topic, log in logs.items() for _ in log]
    random.Random(seed).shuffle(order)
    return [(topic, logs[topic].pop(0)) for topic in order]


@pytest.mark.parametrize("has_closed", [True, False])
@pytest.mark.parametrize("epochs", [["epoch-a"], []])
def test_in_any_interleaving_one_owner_goes_and_the_other_stays_whole(has_closed, epochs):
    a, b = end(owner("a")) if has_closed else owner("a"), owner("b")
    erasure = end(Story("chat", "erasure"), "erased", ErasureScope({"tenant": "a"}, epochs))
    again = end(Story("chat", "again"), "erased", ErasureScope({}, []))
    for seed in range(40):
        with open_database() as database:
            apply(store := Store(database), interleaved(seed, a, b, erasure, again))
            if not epochs:  # Only `items` can tell whose its activity was.
                database.execute("UPDATE streams SET stored_at = 0")
                store.forget_orphans()
            history = Histories(database).history("chat")
            assert (history.items, history.verdict) == ([user("said by b")], "complete")
            assert database.execute("SELECT name FROM epochs").fetchall() == [("epoch-b",)]
            assert database.execute("SELECT epoch FROM streams").fetchall() == [("epoch-b",)]


async def test_a_feed_outlives_anothers_erasure_and_ends_with_its_own(served):
    def erase(story, tenant):
        served.take(interleaved(0, end(story, "erased", ErasureScope({"tenant": tenant}, [f"epoch-{tenant}"]))))

    served.take(interleaved(0, b := owner("b")))
    feed = await served.follow("epoch-b:-1")
    erase(Story("chat", "erasure"), "a")
    served.take([("activity", b.emit("activity", Activity(method="later", params={})))])
    assert [(await feed.next())["method"] for _ in range(2)] == ["turn/plan/updated", "later"]
    erase(b, "b")
    assert [(await feed.next())["method"], await feed.next()] == [CLOSED_METHOD, "closed"]


def stored(blobs, letter):
    return json.loads(blobs.offload("chat", json.dumps({"text": letter * (LONG + 1)}).encode()))["text"]


def say_at_length(story, blobs, letters, turn=None):
    for letter in letters:
        added = story.add(user(stored(blobs, letter)), turn=turn)
        added.blobs, added.time_ms = True, int(time.time() * 1000)


async def swept(database, collector, folder):
    database.execute("UPDATE sweeps SET due = ?", (time.time(),))
    await collector.collect()
    return "".join(sorted(path.read_text()[0] for path in folder.glob("*/*")))


@pytest.mark.parametrize("has_closed", [True, False])
@pytest.mark.parametrize("leaving", ["a", "b"])
async def test_a_session_and_one_diverted_from_it_keep_their_own_blobs(tmp_path, has_closed, leaving):
    blobs, stories = Blobs(tmp_path), {"a": owner("a"), "b": owner("b", diverted_id("chat", {"tenant": "b"}))}
    for tenant, story in stories.items():
        say_at_length(story, blobs, tenant + "s")
    with open_database() as database:
        store = Store(database, collector := BlobCollector(database, blobs, CacheMetrics()))
        apply(store, interleaved(0, *(end(story) if has_closed else story for story in stories.values())))
        assert await swept(database, collector, tmp_path) == "abs"

        apply(store, interleaved(0, end(Story(stories.pop(leaving).session, "erasure"), "erased")))
        store.forget_orphans()
        assert await swept(database, collector, tmp_path) == "abs".replace(leaving, "")

        apply(store, interleaved(0, end(Story(stories.popitem()[1].session, "another"), "erased")))
        assert await swept(database, collector, tmp_path) == ""


@pytest.mark.parametrize(("reads_activity", "left"), [(True, "b"), (False, "bu")])
async def test_a_blob_that_nothing_names_stays_while_it_may_be_the_other_owners(tmp_path, reads_activity, left):
    blobs, b = Blobs(tmp_path), owner("b")
    stored(blobs, "o")
    os.utime(next(tmp_path.glob("*/*")), (1, 1))
    say_at_length(b, blobs, "b", turn="t")
    stored(blobs, "u")
    with open_database() as database:
        store = Store(
            database, collector := BlobCollector(database, blobs, CacheMetrics(), reads_activity=reads_activity)
        )
        apply(store, interleaved(0, b, end(Story("chat", "erasure"), "erased", ErasureScope({}, []))))
        assert await swept(database, collector, tmp_path) == "bu"

        rest = {"timeline": "main", "thread_id": "thread", "status": "completed", "model": None, "usage": None}
        apply(store, [("items", b.emit("items", TurnCompleted(turn_id="t", **rest)))])
        assert await swept(database, collector, tmp_path) == left


def copy_to_format_2(source, target):
    target.mkdir()
    with closing(sqlite3.connect(target / FILE_NAME)) as old, old:
        old.executescript(f"{''.join(STEPS[:2])} PRAGMA user_version = 2; ATTACH '{source / FILE_NAME}' AS today")
        for (table,) in old.execute("SELECT name FROM main.sqlite_schema WHERE type = 'table'").fetchall():
            columns = ", ".join(row[1] for row in old.execute(f"PRAGMA main.table_info({table})"))
            old.execute(f"INSERT INTO main.{table} SELECT {columns} FROM today.{table}")


async def test_the_blobs_of_a_session_in_format_2_survive_anothers_erasure(tmp_path):
    blobs, b = Blobs(folder := tmp_path / "blobs"), owner("b")
    say_at_length(b, blobs, "b")
    b.emit("activity", Activity(method="turn/plan/updated", params={"plan": stored(blobs, "c")}, blobs=True))
    stored(blobs, "a")
    with open_database(tmp_path / "today") as database, database:
        apply(Store(database), interleaved(0, b))
    copy_to_format_2(tmp_path / "today", tmp_path / "cache")

    with open_database(tmp_path / "cache") as database:
        store = Store(database, collector := BlobCollector(database, blobs, CacheMetrics()))
        apply(store, interleaved(0, end(Story("chat", "erasure"), "erased", ErasureScope({"tenant": "a"}, []))))
        assert await swept(database, collector, folder) == "bc"
        assert Histories(database, blobs).history("chat").verdict == "complete"


def routes(session, public_id):
    own = [f"/v1/sessions/{session}/{route}" for route in ("history", "transcript", "activity", "ag-ui")]
    return [*own, f"/v1/sessions?session={session}", f"/v1/identities/{public_id}"]


async def test_only_the_partition_with_a_backlog_is_withheld_and_on_every_route(served):
    chats = [labelled_chat(session) for session in ON_PARTITION]
    for chat in chats:
        chat.play(user("hi"))
        served.read(chat)
    feed = await served.follow(session="talk")
    served.lag.backlog = Backlog(frozenset({1}), 2)
    served.lag.announce(["talk"])

    for chat, status in zip(chats, (200, 503), strict=True):
        for route in routes(chat.session, chat.of("item.added", "item_id")[0]):
            async with served.client.get(route) as response:
                assert response.status == status, route
    assert [summary["session"] for summary in (await served.get("/v1/sessions"))["sessions"]] == ["chat"]
    assert "data:" not in await feed.response.text()


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_cache_that_is_catching_up_never_serves_an_erased_session(deployment, is_restarted):
    publisher, story, filler = Publisher(deployment.create_topics()), owner("a"), Story("other", "other")
    publisher.send(story.records())
    if is_restarted:
        eventually(first := start_cache(deployment), "chat", verdict="complete")
        first.kill()
    filler.says(*map(str, range(10_000)))
    publisher.send(filler.records())
    publisher.send([("items", end(story, "erased").items[-1])])
    cache, statuses = start_cache(deployment), set()

    def has_caught_up():
        assert "said by a" not in str(cache.get("/v1/sessions")[1])
        history, transcript, feed, _, _, identity = routes("chat", story.items[1].item_id)
        # Without a cursor, a feed would wait for the session to begin.
        answers = list(map(cache.get, (history, transcript, f"{feed}?after={story.items[0].epoch}:-1", identity)))
        statuses.update(answer[0] for answer in answers)
        return answers[0][0] == 404

    wait_until(has_caught_up, "the erasure")
    assert not statuses & {200, 500}


class Flaky:
    def __init__(self, name, *answers):
        self.name, self._answers = name, list(answers)

    def is_gone(self, _):
        if isinstance(answer := self._answers.pop(0), Exception):
            raise answer
        return answer


@pytest.mark.parametrize(("seconds", "gone"), [(600, ["one", "two"]), (0, [])])
def test_the_receipt_asks_again_until_its_deadline(seconds, gone):
    receipt, places = Receipt(["chat"], None, [], {}), [Flaky("one", ItemfoldError("503"), OSError(), True)]
    receipt.check([*places, Flaky("two", False, True)], Erased(Selection(["chat"], {}), {}, {}), seconds)
    assert (receipt.gone[1:], "one: 503" in receipt.not_checked) == (gone, not gone)
    assert receipt.not_gone == ([] if gone else ["two"])


def test_a_restarted_cache_withholds_a_partition_with_no_leader_and_serves_the_rest(tmp_path):
    with Cluster(tmp_path / "kafka") as cluster, Deployment(cluster.address, tmp_path) as deployment:
        settings = {"replica_assignment": [[1], [2]], "config": {"min.insync.replicas": "1"}}
        topics = [NewTopic(deployment.topic(name), 2, **settings) for name in ("items", "identities", "raw")]
        for created in deployment.admin.create_topics(topics).values():
            created.result(60)
        producer = deployment.producer()
        for session in ON_PARTITION:
            for topic, event in owner(session, session).records():
                producer.produce(deployment.topic(topic), msgspec.json.encode(event), session)
        assert producer.flush(60) == 0
        eventually(first := start_cache(deployment), "talk", verdict="complete")

        cluster.nodes[2].kill()
        eventually(first, "talk", reasons=["cache_behind"])
        first.kill()
        cache = start_cache(deployment).ready()

        eventually(cache, "chat", verdict="complete")
        assert [cache.get(f"/v1/sessions/talk/{route}")[0] for route in ("history", "transcript")] == [503, 503]
        assert [summary["session"] for summary in json.loads(cache.get("/v1/sessions")[1])["sessions"]] == ["chat"]
