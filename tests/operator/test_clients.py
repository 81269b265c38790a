"""aiokafka's producer, as `connected` hands it to the operator, the tap and `publish`."""

import asyncio
import subprocess
import sys

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition

from itemfold.kafka.client import connecting
from itemfold.kafka.client.connecting import client_options, connected
from itemfold.kafka.connection import Connection
from tests.support.proxy import PRODUCE


@pytest.fixture
def topic(stage):
    stage.with_topics().say("first")
    return stage.topic("raw")


async def test_sequence_numbers_wrap_as_the_broker_expects(stage, topic):
    producer = AIOKafkaProducer(**client_options(stage.connection), enable_idempotence=True)
    async with connected(producer, stage.connection), asyncio.timeout(60):
        # A broker takes any first sequence from a producer that it does not know.
        producer._txn_manager._sequence_numbers[TopicPartition(topic, 0)] = 2**31 - 2
        offsets = [(await producer.send_and_wait(topic, b"{}")).offset for _ in range(4)]

    assert offsets == [1, 2, 3, 4]


async def test_a_producer_that_cannot_finish_leaves_nothing_running(topic, proxy, monkeypatch):
    monkeypatch.setattr(connecting, "CLOSE_SECONDS", 0.1)
    slow = Connection(proxy.address)
    with proxy.holding(PRODUCE) as held:
        async with connected(AIOKafkaProducer(**client_options(slow), enable_idempotence=True), slow) as producer:
            delivery = await producer.send(topic, b"{}")
            while not held:
                await asyncio.sleep(0.01)

        assert delivery.exception()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            assert (await asyncio.wait(others, timeout=10))[1] == set()


def test_a_publisher_leaves_its_processs_own_clients_as_they_were(stage, topic, tmp_path):
    script = f"""
import inspect, pathlib, sys
import aiokafka, aiokafka.admin, aiokafka.codec

def everything():
    modules = [module for name, module in sys.modules.items() if name.startswith("aiokafka")]
    owners = [*modules, *(value for module in modules for value in vars(module).values() if inspect.isclass(value))]
    values = [(owner, name, value) for owner in owners for name, value in vars(owner).items() if callable(value)]
    return {{(owner, name): (value, getattr(value, "__defaults__", None)) for owner, name, value in values}}

before = everything()
from itemfold.capture.publisher import Connection, Publisher
with Publisher(Connection({stage.address!r}, {stage.prefix!r}), spool_dir=pathlib.Path({str(tmp_path)!r})) as publisher:
    publisher.session_closed("s")
    assert publisher.flush(60)
after = everything()
print([name for name in before if after[name] != before[name]])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_fix_whose_target_has_gone_fails_at_start_up():
    script = "from aiokafka.producer.sender import Sender; del Sender._do_txn_commit\n"
    script += "from itemfold.cli.main import main; main()"

    done = subprocess.run([sys.executable, "-c", script, "run"], capture_output=True, text=True, check=False)

    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "has no Sender._do_txn_commit" in done.stderr
