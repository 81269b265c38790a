"""No tap, record or disk holds up another."""

import json
import resource
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from confluent_kafka.admin import NewTopic

from itemfold.capture.publisher import Connection, Publisher
from itemfold.capture.spooling.spool import Spool, spool_folder
from itemfold.kafka.client.writing import partition_of
from itemfold.wire.limits import MAX_ITEMS
from tests.cache.stories import user
from tests.capture.support import fold, line, of_type, outgoing, published, raw_item, request
from tests.capture.test_spool import exchange, texts
from tests.operator.stage import noise
from tests.support.broker import Broker
from tests.support.deployment import ITEMFOLD, Deployment
from tests.support.waiting import wait_until


def test_taps_go_on_past_one_that_is_suspended_with_every_lock(deployment, gate, tmp_path):
    deployment.create_topics()
    away = Connection(gate.address, deployment.prefix)
    first = Publisher(away, session="s", spool_dir=tmp_path)
    first.observe("server", line(raw_item("before")))
    first.close(0)
    folder = spool_folder(away, tmp_path)

    with closing(Spool(folder)) as held, held.sending(0), closing(sqlite3.connect(folder / "spool.sqlite")) as database:
        database.execute("BEGIN IMMEDIATE")
        gate.open()
        with Publisher(away, session="s", spool_dir=tmp_path) as publisher:
            for name in "abc":
                publisher.observe("server", line(raw_item(name)))
            assert publisher.flush(60)

    records = deployment.read("raw")
    assert texts(records) == ["before", "a", "b", "c"]
    assert dict(records[1].headers())["previous"] == b"0@" + dict(records[0].headers())["connection"]


@pytest.mark.server
def test_a_session_goes_on_beside_the_backlog_of_a_partition_with_no_leader(tmp_path):
    with Broker(tmp_path / "1") as first:
        second, sessions = Broker(tmp_path / "2"), {partition_of(name, 2): name for name in "abcdef"}
        listener = f"PLAINTEXT://{second.address}"
        second.settings |= {"process.roles": "broker", "node.id": 2, "listeners": listener}
        second.settings |= {"advertised.listeners": listener}
        second.settings["controller.quorum.voters"] = first.settings["controller.quorum.voters"]
        second.cluster_id, deployment = first.cluster_id, Deployment(first.address, tmp_path)
        admin, raw = deployment.admin, deployment.topic("raw")
        with second:
            admin.create_topics([NewTopic(raw, 2, replica_assignment=[[1], [2]])])[raw].result(60)
        wait_until(lambda: admin.list_topics(raw, 60).topics[raw].partitions[1].leader == -1, "the leader to go")

        with closing(Spool(spool_folder(deployment.connection, tmp_path))) as spool:
            spool.append([outgoing(sessions[1], sequence=number) for number in range(20_000)])
            with Publisher(deployment.connection, spool_dir=tmp_path) as publisher:
                for number in range(20):
                    publisher.item(sessions[0], user(str(number)))
                    assert publisher.flush(60)

            assert spool.count() == 20_000, "Kafka has taken all of the one partition, and the other has lost nothing"


def test_a_record_that_kafka_refuses_is_marked_and_the_rest_go_on(deployment, tmp_path):
    deployment.create_topics().configure("raw", {"max.message.bytes": 100_000})
    with Publisher(deployment.connection, spool_dir=tmp_path) as publisher:
        for session, text in (("s", "before"), ("s", noise(500_000)), ("other", "beside"), ("s", "after")):
            publisher.item(session, user(text))
        assert publisher.flush(60)

    before, marker, *rest = deployment.read("raw")
    assert texts([before, *rest]) == ["before", "beside", "after"]
    assert (marker.key(), b"too large" in marker.value()) == (b"s", True)


def tap_on_a_full_disk(room, *options):
    """Its files cannot grow past `room` bytes."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    command = [ITEMFOLD, "tap", "--session", "s", *options, "cat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, bufsize=0, preexec_fn=limit, **pipes)


def test_a_full_disk_keeps_no_agent_from_starting(deployment, tmp_path):
    where = "--bootstrap-servers", deployment.address, "--prefix", deployment.create_topics().prefix
    with tap_on_a_full_disk(0, "--spool-dir", tmp_path, "--flush-seconds", "60", *where) as tap:
        exchange(tap, "abc")
        assert b"events wait in memory" in tap.communicate()[1]

    assert texts(deployment.read("raw")) == ["a", "b", "c"]


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_loss_outlives_a_tap_that_exits_on_a_full_disk(deployment, gate, tmp_path, room):
    where = "--bootstrap-servers", gate.address, "--prefix", deployment.create_topics().prefix, "--spool-dir", tmp_path
    with tap_on_a_full_disk(room, "--flush-seconds", "0", *where) as tap:
        exchange(tap, [f"{number} {'x' * 3000}" for number in range(40)])
        tap.communicate()
    gate.open()

    assert deployment.itemfold("tap", "--drain", *where).returncode == 0
    assert any(record.key() == b"s" and b"lostByPublisher" in record.value() for record in deployment.read("raw"))


def test_drain_names_the_events_that_wait_under_other_settings(deployment, gate, tmp_path):
    elsewhere = Publisher(Connection(gate.address, "other"), spool_dir=tmp_path)
    elsewhere.item("s", user("hi"))
    elsewhere.close(0)

    done = deployment.create_topics().itemfold("tap", "--drain", "--spool-dir", tmp_path)

    assert (done.returncode, "1 events wait in" in done.stderr) == (1, True)


def test_a_line_that_cannot_be_read_is_a_loss_wherever_its_method_is(tmp_path):
    broken = (
        b'{"params":{"threadId":"t1","item":{"text":"' + b"\xff" * 100 + b'"}},"method":"rawResponseItem/completed"}'
    )
    with Publisher(tmp_path / "out.jsonl", session="s") as publisher:
        publisher.observe("server", line(raw_item("hi")))
        publisher.observe("server", broken[:-1])

    assert [event["reason"] for event in of_type("timeline.incomplete", fold(tmp_path / "out.jsonl"))] == [
        "dead_letter"
    ]


def test_an_injection_of_too_many_items_is_split(deployment, tmp_path):
    items = [{"type": "x", "id": str(number)} for number in range(MAX_ITEMS + 1)]
    injection = request(1, "thread/inject_items", threadId="t1", items=items)
    tapped = [entry["message"] for entry in published(tmp_path, ("client", injection), session="s")]
    assert (
        deployment.create_topics().itemfold("publish", "--session=s", "-", input=json.dumps(injection)).returncode == 0
    )

    for parts in (tapped, deployment.events("raw")):
        assert len(parts) > 1
        assert [item for part in parts for item in part["params"]["items"]] == items
