"""A deployment under test: its own topics on a real broker, and the real `itemfold` command."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import closing
from functools import cached_property
from pathlib import Path

import confluent_kafka
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, OffsetSpec

from itemfold.kafka.connection import Connection
from itemfold.wire.events import OUTPUT_TOPICS
from tests.support.service import Service
from tests.support.waiting import wait_until

ITEMFOLD = str(Path(sys.executable).with_name("itemfold"))
RECORDINGS = Path(__file__).parents[1] / "recordings"
LARGE = 64 * 1024 * 1024


def itemfold(*arguments, env=None, **options):
    """Run a command to its end."""
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run([ITEMFOLD, *map(str, arguments)], env=os.environ | (env or {}), check=False, **options)


class Deployment:
    """Producing and reading use librdkafka, so the checks do not share the product's client."""

    def __init__(self, address, directory, prefix=None):
        self.address = address
        self.directory = Path(directory)
        self.prefix = prefix or f"t{uuid.uuid4().hex[:10]}"
        self.connection = Connection(address, self.prefix)
        self.env = {"ITEMFOLD_BOOTSTRAP_SERVERS": address, "ITEMFOLD_PREFIX": self.prefix}
        self.partitions = 0
        self._services = []

    def topic(self, name):
        return self.connection.topic(name)

    def itemfold(self, *arguments, env=None, **options):
        return itemfold(*arguments, env=self.env | (env or {}), **options)

    def create_topics(self, partitions=1, *arguments):
        done = self.itemfold("topics", "create", "--partitions", partitions, *arguments)
        assert done.returncode == 0, done.stderr
        self.partitions = partitions
        return self

    def start(self, *arguments, env=None, program=(ITEMFOLD,)):
        """Start a long-running command. It is killed when the deployment closes."""
        log = self.directory / f"{self.prefix}-{arguments[0]}-{len(self._services)}.log"
        self._services.append(Service([*program, *arguments], self.env | (env or {}), log))
        return self._services[-1]

    def state_dir(self, name="state"):
        return self.directory / f"{self.prefix}-{name}"

    def start_operator(self, *arguments, name="state", **options):
        return self.start("run", "--state-dir", self.state_dir(name), *arguments, **options)

    def client_settings(self):
        return {"bootstrap.servers": self.address, "message.max.bytes": LARGE, "log_level": 0}

    @cached_property
    def admin(self):
        return AdminClient(self.client_settings() | {"reconnect.backoff.max.ms": 500})

    def settings(self, name):
        (described,) = self.admin.describe_configs([ConfigResource("topic", self.topic(name))]).values()
        return {key: entry.value for key, entry in described.result(60).items()}

    def configure(self, name, settings):
        settings = {key: str(value) for key, value in settings.items()}
        changes = [ConfigEntry(*pair, incremental_operation=AlterConfigOpType.SET) for pair in settings.items()]
        resource = ConfigResource("topic", self.topic(name), incremental_configs=changes)
        self.admin.incremental_alter_configs([resource])[resource].result(60)
        wait_until(lambda: all(self.settings(name)[key] in (v, f"{v}.0") for key, v in settings.items()), "settings")

    def ends(self, *names, isolation="read_uncommitted"):
        """The end offset of every partition of these topics."""
        places = [confluent_kafka.TopicPartition(self.topic(n), p) for n in names for p in range(self.partitions)]
        level = confluent_kafka.IsolationLevel[isolation.upper()]
        deadline = time.monotonic() + 10
        while True:
            found = self.admin.list_offsets(dict.fromkeys(places, OffsetSpec.latest()), isolation_level=level)
            try:
                return [found[place].result(60).offset for place in places]
            except confluent_kafka.KafkaException as error:
                del self.admin  # After a broker's restart it would keep its old leader epochs.
                # A new topic's partition can be listed a moment before its leader takes requests.
                is_early = error.args[0].code() == confluent_kafka.KafkaError.NOT_LEADER_FOR_PARTITION
                if not is_early or time.monotonic() > deadline:
                    raise

    def producer(self, **settings):
        defaults = {"partitioner": "murmur2_random", "enable.idempotence": True, "reconnect.backoff.max.ms": 500}
        producer = confluent_kafka.Producer(self.client_settings() | defaults | settings)
        producer.list_topics(self.topic("raw"), 60)  # Unconnected, it would wait half a second to ask for its id.
        return producer

    def produce(self, records, producer=None, **settings):
        """Send `(session, message)` or `(session, message, options)` tuples to the raw topic, in order."""
        producer, failures = self.producer(**settings) if producer is None else producer, []
        for session, message, *options in records:
            value = json.dumps(message).encode() if isinstance(message, dict) else message
            extra = {"on_delivery": lambda error, _: error and failures.append(error), **dict(*options)}
            producer.produce(self.topic("raw"), value, session, **extra)
            while len(producer) > 50_000:
                producer.poll(0.01)
        assert producer.flush(60) == 0
        assert not failures, failures[0]

    def consumer(self, *names, isolation="read_committed"):
        """A consumer at the start of every partition of these topics."""
        settings = {
            "group.id": f"{self.prefix}-reader",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": isolation,
            "fetch.wait.max.ms": 20,
            "fetch.queue.backoff.ms": 10,
            "reconnect.backoff.max.ms": 500,
        }
        consumer = confluent_kafka.Consumer(self.client_settings() | settings)
        for name in names:  # With no leader known yet, it would wait half a second before asking for the start.
            consumer.list_topics(self.topic(name), 60)
        start = confluent_kafka.OFFSET_BEGINNING
        partitions = range(self.partitions)
        consumer.assign([confluent_kafka.TopicPartition(self.topic(n), p, start) for n in names for p in partitions])
        return consumer

    def read(self, *names, isolation="read_committed"):
        """Every record that these topics hold now."""
        consumer, records, ended = self.consumer(*names, isolation=isolation), [], set()

        def at_end():
            for record in consumer.consume(100_000, 0.05):
                if not record.error():
                    records.append(record)
                elif record.error().code() == confluent_kafka.KafkaError._PARTITION_EOF:
                    ended.add((record.topic(), record.partition()))
            return len(ended) == len(names) * self.partitions

        try:
            wait_until(at_end, f"the end of {names}")
        finally:
            consumer.close()
        return records

    def events(self, name):
        return [json.loads(record.value()) for record in self.read(name)]

    def drain(self, seconds=120):
        """Wait until the operator's group has committed the whole raw topic, and readers can see the outputs."""
        settings = {"group.id": f"{self.prefix}.operator", "enable.auto.commit": False}
        group = confluent_kafka.Consumer(self.client_settings() | settings)
        raw = [confluent_kafka.TopicPartition(self.topic("raw"), p) for p in range(self.partitions)]

        def caught_up():
            try:
                done = group.committed(raw, 5)
                if any(max(p.offset, 0) < end for p, end in zip(done, self.ends("raw"), strict=True)):
                    return False
                # A commit's markers reach its partitions one by one, and the group's may be the first.
                written = (*OUTPUT_TOPICS, "state")
                return self.ends(*written, isolation="read_committed") == self.ends(*written)
            except confluent_kafka.KafkaException:
                return False

        try:
            wait_until(caught_up, lambda: f"the operator to catch up:\n{self.recent_output()}", seconds)
        finally:
            group.close()

    def committed(self, without=None):
        """The operator's offsets, asked of any broker but that one. Empty if there is no answer."""
        servers = ",".join(server for server in self.address.split(",") if server != without)
        settings = {"bootstrap.servers": servers, "group.id": f"{self.prefix}.operator"}
        raw = [confluent_kafka.TopicPartition(self.topic("raw"), p) for p in range(self.partitions)]
        with closing(confluent_kafka.Consumer(self.client_settings() | settings)) as group:
            try:
                return [partition.offset for partition in group.committed(raw, 2)]
            except confluent_kafka.KafkaException:
                return []

    def recent_output(self):
        return "\n".join(f"-- {service.log.name}\n{service.output()[-1500:]}" for service in self._services[-4:])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for service in self._services:
            service.kill()
