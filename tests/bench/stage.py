"""The Kafka side of a measurement: topics that are filled, watched, counted and then deleted."""

import shutil
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from itemfold.kafka.topics import topic_settings
from tests.bench.meter import BenchmarkError, verify
from tests.support.deployment import Deployment
from tests.support.waiting import wait_until

PARTITIONS = 4
POLL_SECONDS = 0.025
STALL_SECONDS = 120


@dataclass
class Commit:
    """A moment at which a contender's committed position was seen to move."""

    records: int
    seconds: float
    cpu_seconds: float


def ends(consumer):
    return {p.partition: consumer.get_watermark_offsets(p, STALL_SECONDS)[1] for p in consumer.assignment()}


class Stage(Deployment):
    """A deployment that leaves nothing behind, on the broker or on disk."""

    def __init__(self, address, partitions=PARTITIONS):
        super().__init__(address, tempfile.mkdtemp(prefix="itemfold-bench-"))
        self.create_topics(partitions)
        self.fed = 0
        self._admin = AdminClient(self.client_settings())
        self._failures = []
        settings = {
            "compression.type": "lz4",
            "linger.ms": 5,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: self._failures.append(error),
        }
        self._feeder = self.producer(**settings)

    def __exit__(self, *_):
        super().__exit__()
        self.delete_topics(self.prefix)
        shutil.rmtree(self.directory)

    def add_topics(self, names):
        topics = [NewTopic(self.topic(name), self.partitions, config=topic_settings(name)) for name in names]
        for created in self._admin.create_topics(topics).values():
            created.result()

    def delete_topics(self, containing):
        if topics := [topic for topic in self._admin.list_topics(timeout=30).topics if containing in topic]:
            for deleted in self._admin.delete_topics(topics).values():
                deleted.result()

    def send(self, lines, *, traced=False):
        """Queue lines for the raw topic, with the headers that the tap gives them, and if `traced` with the time."""
        topic, produce = self.topic("raw"), self._feeder.produce
        for line in lines:
            headers = line.connection and [
                ("direction", line.direction),
                ("connection", line.connection),
                ("sequence", str(line.sequence)),
            ]
            if line.previous:
                headers.append(("previous", line.previous))
            if traced:
                headers = [*(headers or ()), ("tracestate", f"sent={time.time() * 1000:.0f}")]
            produce(topic, bytes(line.message), line.session, headers=headers)
            self.fed += 1
            if self.fed % 20_000 == 0:
                wait_until(lambda: self._feeder.flush(0) < 50_000, "the broker to take the input")

    def fill(self, lines=()):
        self.send(lines)
        verify("undelivered input", (self._feeder.flush(STALL_SECONDS), self._failures[:1]), (0, []))

    def follow(self, contender, meanwhile=lambda: time.sleep(POLL_SECONDS)):
        """Wait until a contender has committed all that was fed, and return the commits seen on the way."""
        # A read_committed client would wait for each open transaction before it told the offsets.
        settings = {"group.id": contender.group, "enable.auto.commit": False, "isolation.level": "read_uncommitted"}
        raw = [TopicPartition(self.topic("raw"), partition) for partition in range(self.partitions)]
        commits, position, moved = [], 0, time.monotonic()
        with closing(Consumer(self.client_settings() | settings)) as observer:
            while position < self.fed:
                meanwhile()
                if contender.process.poll() is not None or time.monotonic() > moved + STALL_SECONDS:
                    log = contender.log.read_text()[-3000:]
                    raise BenchmarkError(f"{contender.title} stopped at {position} of {self.fed}:\n{log}")
                try:
                    committed = sum(max(0, partition.offset) for partition in observer.committed(raw, STALL_SECONDS))
                except KafkaException:
                    continue  # A new broker has no coordinator yet.
                if committed > position:
                    position, moved = committed, time.monotonic()
                    commits.append(Commit(position, moved, contender.cpu_seconds()))
        return commits

    def reader_at_end(self, name):
        """A read_committed consumer that has found the end of every partition of an output."""
        reader = self.consumer(name)
        reader.assign([TopicPartition(self.topic(name), partition, end) for partition, end in ends(reader).items()])
        self._read_to_end(reader, lambda _: None)
        return reader

    def count(self, name, kind=lambda _: None):
        """How many committed records an output holds, by what `kind` makes of each value."""
        with (
            closing(self.consumer(name)) as reader,
            closing(self.consumer(name, isolation="read_uncommitted")) as eager,
        ):
            # Offsets can show as committed a moment before the outputs of the same transaction do.
            wait_until(lambda: ends(reader) == ends(eager), f"the last transaction on {name} to end")
            return self._read_to_end(reader, kind)

    def _read_to_end(self, reader, kind):
        kinds, ended, moved = Counter(), set(), time.monotonic()
        while len(ended) < self.partitions:
            if records := reader.consume(10_000, 0.05):
                moved = time.monotonic()
            elif time.monotonic() > moved + STALL_SECONDS:
                raise BenchmarkError("an output could not be read to its end")
            for record in records:
                if not record.error():
                    kinds[kind(record.value())] += 1
                elif record.error().code() == KafkaError._PARTITION_EOF:
                    ended.add(record.partition())
        return kinds
