"""A deployment, with the few words that the operator's stories are told in."""

import asyncio
import json
import random
from contextlib import contextmanager

from itemfold.kafka.provisioning import create_topics
from tests.support.deployment import Deployment
from tests.support.waiting import wait_until

RECORDS = "itemfold_records_total"
REBUILDS = "itemfold_state_rebuilds_total"
ON_PARTITION = ("chat", "talk")
"""Sessions that hash to partitions 0 and 1 of two."""


def said(text, session="chat", **options):
    """A record that adds one item. Its id comes from its text, so a second copy is an echo."""
    content = [{"type": "input_text", "text": text}]
    item = {"type": "message", "id": f"msg_{text[:20]}", "role": "user", "content": content}
    return session, {"method": "harness/item", "params": {"item": item}}, options


def noise(size, seed=0):
    """Text that compresses only by half."""
    return random.Random(seed).randbytes(size // 2).hex()


def logged(service, event):
    lines = (json.loads(line) for line in service.output().splitlines(keepends=True) if line.endswith("}\n"))
    return [line for line in lines if line["event"] == event]


def refusal(service):
    """The one line with which a service gave up."""
    assert service.process.wait(90) == 2, service.output()
    (line,) = [line for line in service.output().splitlines() if not line.startswith("{")]
    return line


def assignments(operator):
    return [line["partitions"] for line in logged(operator, "assigned")]


def wait_for_share(operator, count):
    wait_until(lambda: [len(last) for last in assignments(operator)[-1:]] == [count], f"{count} partitions")


class Stage(Deployment):
    def with_topics(self, partitions=1, **options):
        asyncio.run(create_topics(self.connection, partitions, **options))
        self.partitions = partitions
        return self

    def say(self, *texts, session="chat"):
        self.produce(said(text, session) for text in texts)

    def fold(self, *texts, options=(), **start):
        """Say these, let a new operator fold all there is, and stop it."""
        self.say(*texts)
        operator = self.start_operator(*options, **start).ready()
        self.drain()
        assert operator.stop() == 0
        return operator

    def history(self, session="chat"):
        """The texts of a session's items. A lost state would show as positions that start again."""
        added = [e for e in self.events("items") if e["type"] == "item.added" and e["session"] == session]
        assert [event["position"] for event in added] == list(range(len(added)))
        return [event["item"]["content"][0]["text"] for event in added]

    def write(self, name, key, value):
        producer = self.producer()
        producer.produce(self.topic(name), value, key, partition=0)
        assert producer.flush(60) == 0

    def transactional_producer(self, name="someone"):
        producer = self.producer(**{"transactional.id": f"{self.prefix}.{name}", "transaction.timeout.ms": 300_000})
        producer.init_transactions(60)
        return producer

    @contextmanager
    def open_transaction_on_state(self):
        """No restore of partition 0 can get past it until it is aborted, as the block ends."""
        producer = self.transactional_producer()
        producer.begin_transaction()
        producer.produce(self.topic("state"), b"never committed", b"checkpoint", partition=0)
        assert producer.flush(60) == 0
        yield
        producer.abort_transaction(60)

    def delete_topic(self, name):
        topic = self.topic(name)
        self.admin.delete_topics([topic])[topic].result(60)
        wait_until(lambda: topic not in self.admin.list_topics(timeout=60).topics, "the topic to go")
