"""An address that a real conversation held, and `itemfold erase`."""

import json

import pytest
from confluent_kafka import TopicPartition

from itemfold.blobs.store import Blobs
from itemfold.cache.http.tokens import sign
from itemfold.kafka.topics import ALL_TOPICS
from tests.analytics.support import files_with, rows
from tests.cache.service import start_cache
from tests.cache.stories import texts, user
from tests.capture.support import look_up_then_answer
from tests.loop.harness import fetch_history, tapped_server
from tests.operator.stage import said
from tests.support.appserver import DEFAULT_MODEL, NEWEST, ScriptedModel, say, tool_output
from tests.support.broker import Broker
from tests.support.deployment import Deployment
from tests.support.waiting import wait_until

ADDRESS = "12 Quince Lane"
KEY, TOKEN = "k" * 32, {"ITEMFOLD_TOKEN": "sesame"}
SOON = {"segment.ms": 100, "retention.ms": 100}
COMPACTED_SOON = {"segment.ms": 100, "max.compaction.lag.ms": 100, "min.cleanable.dirty.ratio": 0}


@pytest.mark.codex
def test_after_an_erasure_and_a_backfill_the_address_is_nowhere(tmp_path):
    settings = {"log.retention.check.interval.ms": 200, "log.initial.task.delay.ms": 0}
    blobs, tables = tmp_path / "blobs", tmp_path / "tables"
    with Broker(tmp_path / "kafka", settings=settings) as broker, Deployment(broker.address, tmp_path) as deployment:
        operator, cache = (
            deployment.create_topics().start_operator(),
            start_cache(deployment, "--blobs", blobs),
        )
        deployment.start("export", "--tables", tables, "--text", "--keep-label", "tenant", "--commit-seconds", 0.1)
        folders = [deployment.state_dir(), deployment.state_dir("cache"), blobs, tables]
        flags = "--blobs", blobs, "--label", "tenant=acme", "--label", "user=ann"

        def in_topics():
            return {r.topic() for r in deployment.read(*ALL_TOPICS) if ADDRESS.encode() in (r.value() or b"")}

        with (
            ScriptedModel(look_up_then_answer, DEFAULT_MODEL) as model,
            tapped_server(deployment, model, NEWEST, "s", *flags, answer=lambda _: tool_output(ADDRESS)) as server,
        ):
            server.turn(thread := server.start_thread(), f"I live at {ADDRESS}")
            fetch_history(cache.ready(), "s", server.turn(thread, f"{ADDRESS} " * 5000))
            server.stop()
        running = {"method": "turn/started", "params": {"threadId": thread, "turn": {"id": "last"}}}
        parked = {
            "id": 1,
            "method": "thread/inject_items",
            "params": {"threadId": thread, "items": [user(ADDRESS * 2000)]},
        }
        deployment.produce([("s", running), ("s", parked), ("s", f"{{{ADDRESS}".encode()), said("another's")])
        wait_until(lambda: all(files_with(ADDRESS, folder) for folder in folders), "the address to be everywhere")
        assert len(in_topics()) == 4
        wait_until(lambda: len(rows(tables, "responses")) == len(model.inputs), "the usage")

        places = "--cache-url", f"http://127.0.0.1:{cache.port}", "--tables", tables, "--blobs", blobs
        done = deployment.itemfold("erase", "--label", "user=ann", *places, "--json", input="y\n")
        assert done.returncode == 0, done.stdout + done.stderr
        receipt = json.loads(done.stdout)
        assert (receipt["sessions"], receipt["threads"], len(receipt["gone"])) == (["s"], [thread], 4)
        assert [topic for topic, date in receipt["topics"].items() if not date] == [deployment.topic("state")]

        assert deployment.itemfold("publish", server.home, "--session", "s", *flags).returncode == 0
        assert files_with(ADDRESS, blobs)
        deployment.drain()
        wait_until(lambda: not files_with(ADDRESS, *folders), lambda: files_with(ADDRESS, *folders))
        assert operator.metric("itemfold_erased_records_total") > 0
        assert deployment.itemfold("dead-letters").stdout == "no dead letters\n"
        kept = [(row["session"], row["labels"], row["total_tokens"]) for row in rows(tables, "responses")]
        assert kept == [(None, {"tenant": "acme"}, 15)] * len(model.inputs)
        assert cache.get("/v1/sessions/chat/history")[0] == 200

        for name in ALL_TOPICS:
            deployment.configure(name, COMPACTED_SOON if name == "state" else SOON)
        wait_until(lambda: deployment.produce([said("time goes on")]) or not in_topics(), in_topics, 90)
        assert ADDRESS not in deployment.recent_output()


def test_it_asks_first_and_fails_on_a_session_that_it_cannot_find(deployment):
    def erased():
        return [event["session"] for event in deployment.events("results")]

    deployment.create_topics(2).produce([said("hi"), ("chat", {"method": "harness/sessionClosed"})])
    unheard = deployment.itemfold("erase", "--session", "unheard", "--force", "--yes", "--wait-seconds", 0.2)
    assert (unheard.returncode, "has not erased" in unheard.stderr) == (2, True)
    deployment.start_operator()
    deployment.drain()

    declined = deployment.itemfold("erase", "--session", "chat", input="n\n")
    misspelt = deployment.itemfold("erase", "--session", "chat", "--session", "caht", "--yes")
    assert (declined.returncode, "chat: in the topics" in declined.stderr) == (1, True)
    assert (misspelt.returncode, "caht" in misspelt.stderr, erased()) == (2, True, ["unheard"])

    for _ in range(2):
        done = deployment.itemfold("erase", "--session", "chat", "--yes")
        assert done.returncode == 0
    assert all(words in done.stdout for words in ("Not checked", "Codex's rollouts", f"{deployment.topic('raw')}: 20"))
    deployment.drain()
    assert erased().count("chat") == 2


@pytest.mark.codex
def test_codexs_own_deletion_erases_with_the_last_thread(deployment):
    def reasons():
        deployment.drain()
        return [event["reason"] for event in deployment.events("items") if event["type"] == "session.closed"]

    deployment.create_topics().start_operator("--erase-with-last-thread")
    with ScriptedModel(lambda _: [say("ok")], DEFAULT_MODEL) as model:
        with tapped_server(deployment, model, NEWEST, "s") as server:
            threads = [server.start_thread() for _ in range(2)]
            for thread in threads:
                server.turn(thread, "hi")
            server.stop()
        for thread, expected in zip(threads, ([], ["erased"]), strict=True):
            with tapped_server(deployment, model, NEWEST, "s") as server:
                server.request("thread/delete", threadId=thread)
                server.wait_for(lambda message: message.get("method") == "thread/deleted")
                server.stop()
            assert reasons() == expected


@pytest.mark.parametrize(("erased", "has_closed"), [("a", True), ("a", False), ("b", False)])
def test_erasing_by_label_leaves_the_other_owner_of_the_id_whole(deployment, tmp_path, erased, has_closed):
    """A has the id first. B then reuses it or, while A has it open, is diverted."""
    blobs, tables, kept = tmp_path / "blobs", tmp_path / "tables", "b" if erased == "a" else "a"
    deployment.create_topics(2).start_operator()
    cache = start_cache(deployment, "--blobs", blobs, env={"ITEMFOLD_SIGNING_KEY": KEY, **TOKEN})
    deployment.start("export", "--tables", tables, "--text", "--commit-seconds", 0.1)
    folders, shared = (deployment.state_dir("cache"), blobs, tables), "both say this " * 5000

    def send(tenant, *messages):
        options = {"headers": {"labels": json.dumps({"tenant": tenant})}}
        values = [Blobs(blobs).offload("order-1", json.dumps(message).encode()) for message in messages]
        deployment.produce(("order-1", value, options) for value in values)
        deployment.drain()

    def conversation(tenant):
        return [f"secret of {tenant}", f"long secret of {tenant} " * 5000, shared]

    def served(tenant):
        headers = {"Authorization": f"Bearer {sign(KEY, None, {'tenant': tenant}, 600)}"}
        history = json.loads(cache.get("/v1/sessions/order-1/history", headers)[1] or "{}")
        return history.get("error") or (history.get("verdict") == "complete" and texts(history))

    for tenant in "ab":
        started = {"method": "thread/started", "params": {"thread": {"id": f"thread-{tenant}"}}}
        send(tenant, started, *(said(text)[1] for text in conversation(tenant)))
        wait_until(lambda: served(tenant) == conversation(tenant), f"the history of {tenant}")  # noqa: B023
        if has_closed and tenant == "a":
            send("a", {"method": "harness/sessionClosed"})
    wait_until(lambda: files_with("secret of b", tables), "the export")

    places = "--cache-url", f"http://127.0.0.1:{cache.port}", "--tables", tables, "--blobs", blobs
    done = deployment.itemfold("erase", "--label", f"tenant={erased}", *places, "--yes", "--json", env=TOKEN)

    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["threads"] == [f"thread-{erased}"]
    assert (served(erased), files_with(f"secret of {erased}", blobs, tables)) == ("unknown_session", [])
    send(erased, said(f"late secret of {erased} " * 5000)[1])
    send(kept, said("and more")[1])
    wait_until(lambda: not files_with(f"secret of {erased}", *folders), "the later upload to go")
    wait_until(lambda: served(kept) == [*conversation(kept), "and more"], "the other's history")
    assert all(files_with(f"secret of {kept}", folder) for folder in folders)


def test_closed_conversations_that_only_the_cache_has_are_found_and_erased(deployment, tmp_path):
    deployment.create_topics().start_operator()
    cache = start_cache(deployment, "--blobs", blobs := tmp_path / "blobs").ready()
    for session, tenant in (("own", "a"), ("shared", "a"), ("shared", "b"), ("by id", "c")):
        options = {"headers": {"labels": json.dumps({"tenant": tenant})}}
        text = Blobs(blobs).offload(session, json.dumps(said(f"secret of {tenant} " * 9000)[1]).encode())
        deployment.produce([(session, text, options), (session, {"method": "harness/sessionClosed"}, options)])

    def closed():
        summaries = json.loads(cache.get("/v1/sessions")[1]).get("sessions", ())
        return [summary["labels"]["tenant"] for summary in summaries if summary["closed"]]

    wait_until(lambda: len(closed()) == 4, "the closes")
    for trimming in deployment.admin.delete_records([TopicPartition(deployment.topic("items"), 0, -1)]).values():
        trimming.result(30)

    places = "--cache-url", f"http://127.0.0.1:{cache.port}", "--blobs", blobs, "--yes", "--json"
    assert deployment.itemfold("erase", "--session", "by id", *places).returncode == 0
    done = deployment.itemfold("erase", "--label", "tenant=a", *places)
    receipt = json.loads(done.stdout)
    assert (done.returncode, receipt["sessions"], closed()) == (1, ["own", "shared"], ["b"])
    assert [line for line in receipt["not_checked"] if line.startswith("the blobs of shared")]
    wait_until(lambda: not files_with("secret of a", blobs), "the cache to delete the blobs all the same")
    assert (len(files_with("secret of b", blobs)), files_with("secret of c", blobs)) == (1, [])
