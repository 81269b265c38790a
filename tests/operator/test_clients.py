"""aiokafka's producer, as `connected` hands it to the operator, the tap and `publish`."""

import asyncio

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition

from itemfold.kafka import connection
from itemfold.kafka.connection import Connection, connected
from tests.support.proxy import PRODUCE


@pytest.fixture
def topic(stage):
    stage.with_topics().say("first")
    return stage.topic("raw")


async def test_sequence_numbers_wrap_as_the_broker_expects(stage, topic):
    producer = AIOKafkaProducer(**stage.connection.client_options(), enable_idempotence=True)
    async with connected(producer, stage.connection), asyncio.timeout(60):
        # A broker takes any first sequence from a producer that it does not know.
        producer._txn_manager._sequence_numbers[TopicPartition(topic, 0)] = 2**31 - 2
        offsets = [(await producer.send_and_wait(topic, b"{}")).offset for _ in range(4)]

    assert offsets == [1, 2, 3, 4]


async def test_a_producer_that_cannot_finish_leaves_nothing_running(topic, proxy, monkeypatch):
    monkeypatch.setattr(connection, "CLOSE_SECONDS", 0.1)
    slow = Connection(proxy.address)
    with proxy.holding(PRODUCE) as held:
        async with connected(AIOKafkaProducer(**slow.client_options(), enable_idempotence=True), slow) as producer:
            delivery = await producer.send(topic, b"{}")
            while not held:
                await asyncio.sleep(0.01)

        assert delivery.exception()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            assert (await asyncio.wait(others, timeout=10))[1] == set()
