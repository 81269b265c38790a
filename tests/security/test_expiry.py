"""Brokers that end logins and forget idle producers after ten seconds, where others take hours or days."""

import asyncio
import os
import ssl
import subprocess
from contextlib import closing, contextmanager

import confluent_kafka
import pytest
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest

from tests.cache.service import fetch, start_cache
from tests.cache.stories import texts
from tests.capture.support import label, line, raw_item
from tests.security.cluster import PASSWORD, USER
from tests.support.broker import Broker
from tests.support.deployment import ITEMFOLD, Deployment
from tests.support.waiting import wait_until

FORGETFUL = {
    "transactional.id.expiration.ms": 10_000,
    "transaction.remove.expired.transaction.cleanup.interval.ms": 300,
    "producer.id.expiration.ms": 5000,
    "producer.id.expiration.check.interval.ms": 300,
}


class Conversation:
    """Numbered messages that go through a tap on `cat`, an operator and a cache."""

    def __init__(self, deployment, tap, cache):
        self._deployment, self._tap, self._cache, self._said = deployment, tap, cache, []

    def say(self):
        self._said.append(str(len(self._said)))
        self._tap.stdin.write(message := line(raw_item(self._said[-1])))
        self._tap.stdin.flush()
        assert self._tap.stdout.readline() == message

    def assert_goes_on_whole(self):
        """One more message arrives, and every message is in the cache and in the topic once, in order."""

        def is_served():
            history = fetch(self._cache, "s")
            return history.get("verdict") == "complete" and texts(history) == self._said

        self.say()
        wait_until(is_served, self._deployment.recent_output, 120)
        self._deployment.drain()
        assert [label(event["item"]) for event in self._deployment.events("items") if "item" in event] == self._said


@contextmanager
def conversation(deployment, env):
    deployment.start_operator(env=env)
    cache = start_cache(deployment, env=env)
    command = [ITEMFOLD, "tap", "--session=s", "--spool-dir", deployment.directory / "spool", "cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | deployment.env | env, **pipes) as tap:
        talk = Conversation(deployment, tap, cache)
        talk.assert_goes_on_whole()
        yield talk
    assert tap.returncode == 0


async def outlive_a_login(cluster, work):
    """Work until the broker has cut off a connection made now. Every earlier login has then ended too."""
    host, port = cluster.broker.addresses["BRIEF"].split(":")
    link = await create_conn(
        host,
        int(port),
        security_protocol="SASL_SSL",
        ssl_context=ssl.create_default_context(cafile=cluster.files / "ca.pem"),
        sasl_mechanism="SCRAM-SHA-512",
        sasl_plain_username=USER,
        sasl_plain_password=PASSWORD,
    )
    with pytest.raises(KafkaConnectionError):
        async with asyncio.timeout(60):
            while await link.send(MetadataRequest([])):
                work()
                await asyncio.sleep(0.05)


def test_nothing_is_lost_or_doubled_when_the_broker_ends_every_login(cluster, deployment):
    env = cluster.login("SCRAM-SHA-512", bootstrap_servers=cluster.broker.addresses["BRIEF"])
    with conversation(deployment, env) as talk:
        asyncio.run(outlive_a_login(cluster, talk.say))

        talk.assert_goes_on_whole()


def expired_ids(deployment):
    """The transactional ids whose last record in the coordinator's log is a tombstone."""
    settings = {"group.id": "expiry", "enable.auto.commit": False, "enable.partition.eof": True}
    with closing(confluent_kafka.Consumer(deployment.client_settings() | settings)) as consumer:
        start = confluent_kafka.OFFSET_BEGINNING
        consumer.assign([confluent_kafka.TopicPartition("__transaction_state", number, start) for number in (0, 1)])
        last, ends = {}, 0
        while ends < 2:
            if (record := consumer.poll(60)).error():
                ends += 1
            else:
                last[record.key()[4:].decode()] = record.value()  # After the key's version and length.
    return {name for name, value in last.items() if value is None}


def test_nothing_is_lost_or_doubled_when_the_broker_has_forgotten_the_producers(tmp_path):
    with (
        Broker(tmp_path / "kafka", settings=FORGETFUL) as broker,
        Deployment(broker.address, tmp_path) as deployment,
        conversation(deployment.create_topics(1), {}) as talk,
    ):
        wait_until(lambda: f"{deployment.prefix}.operator.0" in expired_ids(deployment), "the id to expire")

        talk.assert_goes_on_whole()
