"""`consume` and the SQLite example, on a real broker."""

import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import confluent_kafka
import pytest

from itemfold import ItemfoldError
from itemfold.blobs.store import Blobs
from itemfold.consumer import EventsLost, History, consume, encode, events
from itemfold.wire.references import LONG
from tests.cache.live import labelled_chat
from tests.cache.service import Publisher
from tests.cache.stories import Story, user
from tests.consumer.test_history import EXAMPLE, PAGE
from tests.core.chat import USAGE, Chat
from tests.support.disk import files_with
from tests.support.waiting import wait_until


async def read(deployment, offsets=None, **options):
    batches = [batch async for batch in consume(deployment.connection, offsets, once=True, **options)]
    assert batches[-1].is_current and not batches[-1].lag
    found = [event for batch in batches for event in batch.events]
    return found, batches[-1].offsets, sum(batch.unreadable for batch in batches)


async def test_committed_events_come_once_from_the_stored_offsets_and_a_loss_is_an_error(deployment):
    publisher, story = Publisher(deployment.create_topics(2)), Story()
    assert (await read(deployment))[0] == []
    a, b, c = story.says("a", "b", "c")
    barrier, fragment = events.BarrierReached(epoch="tap"), events.Activity(epoch="e", method="delta", params={})
    close = events.Activity(epoch="e", method=events.CLOSED_METHOD, params={"reason": "erased"})
    publisher.send([("items", a), ("items", ("chat", b"no event")), ("items", barrier)])
    publisher.send([("items", c)], commit=False)
    publisher.send([("activity", fragment), ("activity", close)], partition=1)
    wait_until(lambda: deployment.ends("items", "activity", isolation="read_committed") == [6, 0, 0, 3], "commits")
    found, offsets, unreadable = await read(deployment)
    assert (found, unreadable) == ([a], 1)
    assert (await read(deployment, topics=events.OUTPUT_TOPICS, methods=[], share=(1, 2)))[0] == [close]

    publisher.send([("items", b)])
    wait_until(lambda: len(deployment.read("items")) == 4, "the commit")
    assert (await read(deployment, json.loads(json.dumps(offsets))))[0] == [b]

    everything = confluent_kafka.TopicPartition(deployment.topic("items"), 0, -1)
    (trimming,) = deployment.admin.delete_records([everything]).values()
    trimming.result(30)
    with pytest.raises(EventsLost, match="accept_gap"):
        await read(deployment, offsets)
    assert (await read(deployment, offsets, accept_gap=True))[0] == []


async def test_long_strings_come_back_and_one_that_cannot_be_read_is_never_passed_off_as_whole(deployment, tmp_path):
    chat, store, text = Chat(), Blobs(tmp_path / "blobs"), "x" * (LONG + 1)
    chat.fold(store.offload("chat", encode({"method": "harness/item", "params": {"item": user(text)}})))
    Publisher(deployment.create_topics()).send(chat.emitted)
    wait_until(lambda: deployment.read("items"), "the commit")

    async def history(blobs):
        built = History()
        for event in (await read(deployment, blobs=blobs))[0]:
            built.apply(event)
        return built.items()[0].item == user(text), built.gaps()

    assert await history(tmp_path / "blobs") == (True, set())
    assert await history(None) == (False, {"missing_blob"})
    (blob,) = tmp_path.glob("blobs/*/*")
    blob.unlink()
    assert await history(tmp_path / "blobs") == (False, {"missing_blob"})
    blob.mkdir()
    with pytest.raises(ItemfoldError, match="cannot read the blobs"):
        await history(tmp_path / "blobs")


def test_the_example_goes_on_after_a_kill_and_erases_one_tenant_of_two(deployment, tmp_path):
    deployment.create_topics(2).start_operator()
    (folder := tmp_path / "example").mkdir()

    def talk(tenant):
        chat = labelled_chat("order-1", tenant=tenant)
        chat.thread = tenant
        chat.start_turn(user(f"I am {tenant}"))
        chat.end_response(usage=USAGE)
        chat.end_turn()
        chat.reply(chat.request("thread/revert", beforeTurnId=chat.play(user("a mistake"))))
        chat.harness("sessionClosed")
        deployment.produce(("order-1", record.value) for record in chat.records)

    def has(*texts):
        with closing(sqlite3.connect(folder / "db")) as database:
            if database.execute("SELECT 1 FROM sqlite_schema WHERE name = 'items'").fetchone():
                rows = database.execute("SELECT item FROM items ORDER BY item")
                return [json.loads(item) for (item,) in rows] == list(map(user, texts))
        return False

    def erase(**params):
        deployment.produce([("order-1", {"method": "harness/sessionErased", "params": params})])

    @contextmanager
    def running():
        with subprocess.Popen([sys.executable, EXAMPLE, folder / "db", deployment.address, deployment.prefix]) as run:
            try:
                yield
            finally:
                run.kill()

    with running():
        talk("acme")
        wait_until(lambda: has("I am acme"), "the first tenant")
    talk("bolt")
    with running():
        wait_until(lambda: has("I am acme", "I am bolt"), "both tenants")
        erase(labels={"tenant": "acme"})
        wait_until(lambda: has("I am bolt"), "one tenant's erasure")
        assert files_with("bolt", folder) and not files_with("acme", folder)
        erase()
        wait_until(has, "the session's erasure")

    code = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    code = code.replace('"127.0.0.1:9092", "itemfold"', repr((deployment.address, deployment.prefix))[1:-1])
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert [line.split()[::2] for line in printed.splitlines()] == [["order-1", "15"]] * 2
