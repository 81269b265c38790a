"""Legal records that must not stop a partition."""

import asyncio
import json
import socket
import time

from aiokafka import AIOKafkaProducer
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from itemfold.wire.limits import MAX_ITEMS
from tests.cache.service import eventually, start_cache
from tests.operator.stage import logged, said

DAY_MS = 24 * 3_600_000


def test_a_rule_that_fails_is_a_dead_letter_and_the_partition_goes_on(stage):
    usage = {"inputTokens": 2**53 - 1}
    ends = [{"threadId": "t", "turnId": "turn", "responseId": str(number), "usage": usage} for number in range(1030)]
    stage.with_topics().produce(("heavy", {"method": "rawResponse/completed", "params": end}) for end in ends)
    stage.say("after")
    operator = stage.start_operator().ready()
    stage.drain()

    assert stage.history() == ["after"]
    assert {letter["reason"] for letter in stage.events("dead-letters")} == {"rule_failed"}
    assert operator.metric("itemfold_dead_letters_total", reason="rule_failed") == len(stage.events("dead-letters"))
    assert operator.metric("itemfold_partition_restarts_total") == 0


def test_the_largest_record_is_folded_between_heartbeats_and_a_larger_one_refused(stage):
    def snapshot(count):
        items = [{"type": "x", "id": str(number)} for number in range(count)]
        return "large", {"method": "harness/snapshot", "params": {"items": items}}

    operator = stage.with_topics().start_operator("--session-timeout-ms", 6000).ready()
    stage.produce([snapshot(MAX_ITEMS + 1), snapshot(MAX_ITEMS), said("after")])
    stage.drain()

    assert [letter["reason"] for letter in stage.events("dead-letters")] == ["too_many_items"]
    assert operator.metric("itemfold_items_total") == MAX_ITEMS + 1
    assert len(logged(operator, "assigned")) == 1


def test_a_publisher_whose_clock_is_fast_expires_nobody(stage):
    stage.with_topics().configure("raw", {"message.timestamp.after.max.ms": 100 * DAY_MS})
    stage.say("one", "two", "three", "four")
    ahead = int(time.time() * 1000) + 40 * DAY_MS
    stage.produce(said(str(number), "fast", timestamp=ahead + number) for number in range(10))
    stage.fold("five")

    assert stage.history() == ["one", "two", "three", "four", "five"]


class NotUtf8(str):
    def encode(self, *_):
        return b"\xff\xfe"


async def test_a_header_whose_name_is_not_utf8_is_a_dead_letter(stage):
    await asyncio.to_thread(stage.with_topics)
    async with AIOKafkaProducer(bootstrap_servers=stage.address, compression_type="gzip") as producer:
        batch = BatchBuilder(16_384, 1)
        batch._builder = _DefaultRecordBatchBuilderPy(2, 1, False, -1, -1, 0, 16_384)  # The other one checks names.
        for text, name in (("before", "a"), ("odd", NotUtf8("ab")), ("after", "a")):
            batch.append(timestamp=None, key=b"chat", value=json.dumps(said(text)[1]).encode(), headers=[(name, b"1")])
        await (await producer.send_batch(batch, stage.topic("raw"), partition=0))
    stage.fold()

    assert stage.history() == ["before", "after"]
    assert [letter["reason"] for letter in stage.events("dead-letters")] == ["invalid_utf8"]


def test_a_bootstrap_address_that_says_nothing_keeps_nobody_from_starting(stage):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"ITEMFOLD_BOOTSTRAP_SERVERS": f"127.0.0.1:{silent.getsockname()[1]},{stage.address}"}
        stage.with_topics().fold("hi", env=env)

        assert eventually(start_cache(stage, env=env), "chat", verdict="complete")["items"]
