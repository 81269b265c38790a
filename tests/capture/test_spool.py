"""Nothing stalls and nothing is lost while Kafka is away."""

import json
import logging
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from aiokafka.partitioner import murmur2

from itemfold.capture.publisher import Connection, Publisher
from itemfold.capture.spooling.batch_sender import BatchSender
from itemfold.capture.spooling.spool import Spool, spool_folder
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.writing import partition_of
from itemfold.kafka.raw_topic import raw_topic
from tests.capture.support import line, outgoing, raw_item
from tests.support.appserver import say
from tests.support.broker import Broker
from tests.support.deployment import ITEMFOLD, Deployment
from tests.support.release import latest_release
from tests.support.waiting import wait_until

STORED_SPOOL = Path(__file__).parent / "spool-v1.sqlite"


def texts(records):
    return [json.loads(record.value())["params"]["item"]["content"][0]["text"] for record in records]


def start_tap(connection, spool_dir, program=(ITEMFOLD,)):
    """A tap on `cat`, so that each line that the test writes comes back as the server's."""
    options = ["--bootstrap-servers", connection.bootstrap_servers, "--prefix", connection.prefix]
    command = [*program, "tap", "--session", "s", "--spool-dir", spool_dir, *options, "--flush-seconds", "60", "cat"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def exchange(tap, names):
    for name in names:
        tap.stdin.write(line(raw_item(name)))
        assert tap.stdout.readline() == line(raw_item(name))


@pytest.mark.parametrize("is_release", [False, True])
def test_what_a_killed_tap_left_goes_before_what_the_next_one_captures(deployment, gate, tmp_path, is_release):
    deployment.create_topics()
    connection = Connection(gate.address, deployment.prefix)
    old, new = [f"old {number}" for number in range(200)], [f"new {number}" for number in range(200)]

    with start_tap(connection, tmp_path, latest_release(tmp_path / "old") if is_release else [ITEMFOLD]) as killed:
        exchange(killed, old)
        killed.kill()
    with start_tap(connection, tmp_path) as successor:
        exchange(successor, new[:100])
        gate.open()
        exchange(successor, new[100:])

    records = deployment.read("raw")
    assert texts(records) == old + new
    headers = [dict(record.headers()) for record in records]
    assert [int(header["sequence"]) for header in headers] == [*range(200), *range(200)]
    assert len({header["connection"] for header in headers}) == 2
    assert headers[200]["previous"] == b"199@" + headers[0]["connection"]


def test_each_session_is_numbered_on_its_own_and_goes_to_its_partition(deployment, tmp_path):
    deployment.create_topics(4)
    with Publisher(deployment.connection, spool_dir=tmp_path) as publisher:
        for number in range(120):
            publisher.item(f"session {number % 40}", say("hi"))
        assert publisher.flush(60)

    for record in deployment.read("raw"):
        assert record.partition() == (murmur2(record.key()) & 0x7FFFFFFF) % 4
    numbers = [(record.key(), int(dict(record.headers())["sequence"])) for record in deployment.read("raw")]
    assert sorted(numbers) == sorted((f"session {n}".encode(), sequence) for n in range(40) for sequence in range(3))


def test_a_partition_is_read_without_going_through_anothers_backlog(tmp_path):
    def steps_to_read(backlog):
        with closing(Spool(tmp_path / str(backlog))) as spool:
            spool.append([outgoing("stuck") for _ in range(backlog)] + [outgoing("healthy")])
            spool.use_partitions(32)
            queue, _ = spool.head(partition_of("stuck", 32), 1)
            steps = []
            queue._reader.connection.set_progress_handler(lambda: steps.append(1), 1)
            with queue._writer.lock, ThreadPoolExecutor() as pool:
                assert len(pool.submit(spool.waiting_partitions).result(60)) == 2
                assert len(pool.submit(spool.head, partition_of("healthy", 32), 10**6).result(60)[1]) == 1
            return len(steps)

    assert steps_to_read(10_000) == steps_to_read(10)


def test_a_broker_that_dies_under_the_tap_costs_no_event(tmp_path):
    names = [str(number) for number in range(300)]
    with Broker(tmp_path / "kafka") as broker:
        deployment = Deployment(broker.address, tmp_path).create_topics()
        with start_tap(deployment.connection, tmp_path) as tap:
            exchange(tap, names[:100])
            wait_until(lambda: deployment.read("raw"), "the tap to connect")
            broker.kill()
            exchange(tap, names[100:200])
            broker.start()
            exchange(tap, names[200:])

        # After a lost acknowledgement a record may come twice, which its sequence tells the operator.
        assert list(dict.fromkeys(texts(deployment.read("raw")))) == names


def test_publishers_that_share_a_spool_keep_the_order_between_them(deployment, tmp_path):
    deployment.create_topics()
    with ThreadPoolExecutor() as pool:
        publishers = list(pool.map(lambda _: Publisher(deployment.connection, session="s", spool_dir=tmp_path), "abc"))
    names = [str(number) for number in range(600)]

    for number, name in enumerate(names):
        publishers[number % 3].observe("server", line(raw_item(name)))

    for publisher in publishers:
        assert publisher.flush(60)
        publisher.close()
    assert texts(deployment.read("raw")) == names


def test_past_the_bound_the_loss_is_loud_and_marked_and_capture_resumes(deployment, gate, tmp_path, caplog):
    deployment.create_topics()
    connection = Connection(gate.address, deployment.prefix)
    with Publisher(connection, session="s", spool_dir=tmp_path, max_spool_bytes=100_000) as publisher:
        for number in range(50):
            publisher.observe("server", line(raw_item(f"{number} " + "x" * 10_000)))
        with pytest.raises(ItemfoldError, match="the spool is full"):
            publisher.session_closed("s")
        gate.open()
        assert publisher.flush(60)
        publisher.observe("server", line(raw_item("after")))
        assert publisher.flush(60)

    *kept, marker, after = deployment.read("raw")
    assert 5 < len(kept) <= 10
    assert [int(text.split()[0]) for text in texts(kept)] == list(range(len(kept)))
    assert b"lostByPublisher" in marker.value()
    assert texts([after]) == ["after"]
    errors = [text for name, level, text in caplog.record_tuples if (name, level) == ("itemfold", logging.ERROR)]
    assert [text.split(" of ")[0] for text in errors] == [
        "DROPPING EVENTS",
        f"dropped {50 - len(kept)} events that could not be stored",
    ]


async def test_a_close_is_sent_only_once_what_came_before_has_left_the_spool(deployment, gate, tmp_path):
    deployment.create_topics()
    away = Connection(gate.address, deployment.prefix)
    publisher = Publisher(away, session="s", spool_dir=tmp_path)
    publisher.observe("server", line(raw_item("before")))
    publisher.session_closed("s")
    publisher.observe("server", line(raw_item("after")))
    publisher.close(0)

    left = []
    with closing(Spool(spool_folder(away, tmp_path))) as spool:
        async with raw_topic(deployment.connection) as topic:
            batches = BatchSender(spool, deployment.connection, None)
            while await batches.send_batch(topic, 0):
                left.append(spool.count())

    assert left == [3, 2, 0], "the thread that goes on also marks its past as lost"


@pytest.fixture
def stored_spool(deployment, tmp_path):
    folder = spool_folder(deployment.connection, tmp_path)
    folder.mkdir()
    return shutil.copy(STORED_SPOOL, folder / "spool.sqlite")


def test_a_stored_spool_of_the_first_format_is_drained(deployment, stored_spool, tmp_path):
    done = deployment.create_topics().itemfold("tap", "--drain", "--spool-dir", tmp_path)

    assert done.stdout.startswith("sent 2 events")
    records = deployment.read("raw")
    assert texts(records) == ["one", "two"]
    assert records[1].key() == b"s"
    assert records[1].headers() == [("direction", b"server"), ("connection", b"c1"), ("sequence", b"1")]
    assert records[1].timestamp()[1] > 1001, "with the time of its capture, retention would delete it at once"


def test_a_newer_spool_is_refused(deployment, stored_spool, tmp_path):
    with closing(sqlite3.connect(stored_spool)) as database:
        database.execute("PRAGMA user_version = 3")

    with pytest.raises(ItemfoldError, match="has format 3: upgrade itemfold"):
        Publisher(deployment.connection, spool_dir=tmp_path)


def test_delivered_text_leaves_the_spools_files_while_the_tap_lives(deployment, tmp_path):
    deployment.create_topics()
    spool_dir = tmp_path / "spool"
    with start_tap(Connection(deployment.address, deployment.prefix), spool_dir) as tap:
        exchange(tap, [f"confidential {number} " * number for number in range(1, 100)])
        wait_until(lambda: len(deployment.read("raw")) == 99, "the delivery")
        wait_until(
            lambda: not any(b"confidential" in file.read_bytes() for file in spool_dir.glob("*/spool*")),
            "the text to leave the spool",
        )
