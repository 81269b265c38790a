"""The programs that are compared: how each is built and started, and what it must have emitted."""

import hashlib
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import msgspec

from tests.bench.meter import JvmClock, cpu_seconds, peak_mib, verify
from tests.support.broker import CACHE, class_path

PEERS = Path(__file__).parent / "peers"
HEAP_MIB = 192
"""The smallest at which Kafka Streams keeps its speed, by the `heap` section."""
TYPE = msgspec.json.Decoder(msgspec.defstruct("Typed", [("type", str)]))


def event_type(value):
    return TYPE.decode(value).type


def verify_itemfold(types, counts):
    truth = {"item.added": counts.items, "item.revised": 0, "activity": counts.activity, "dead_letter": 0}
    verify("itemfold's events", {name: types[name] for name in truth}, truth)


class Contender:
    """One process on a stage. `watched` is the output on which latency is measured."""

    def __init__(self, stage):
        self.stage = stage

    @classmethod
    def build(cls):
        """Fetch and compile whatever it needs, once."""

    def cpu_seconds(self):
        return cpu_seconds(self.process.pid)

    def peak_mib(self):
        return peak_mib(self.process.pid)


class Itemfold(Contender):
    title = "itemfold run"
    watched = "items"

    @contextmanager
    def running(self):
        self.service = self.stage.start_operator("--commit-interval-ms", 100)  # As the peers have.
        self.group, self.process, self.log = self.stage.topic("operator"), self.service.process, self.service.log
        yield self
        verify("itemfold's exit status", self.service.stop(), 0)

    def verify(self, counts):
        types = self.stage.count("items", event_type) + self.stage.count("dead-letters", event_type)
        types["activity"] = self.stage.count("activity").total()
        verify_itemfold(types, counts)


class Peer(Contender):
    outputs = ("items", "identities", "activity")

    @contextmanager
    def running(self):
        stage = self.stage
        self.group, self.log = stage.topic(self.name), stage.directory / f"{self.name}.log"
        self.watched = f"{self.name}.{self.outputs[0]}"
        stage.add_topics(f"{self.name}.{output}" for output in self.outputs)
        with self.log.open("wb") as log:
            command = self.command(stage.address, stage.topic("raw"), self.group, stage.state_dir(self.name))
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            yield self
        finally:
            self.process.kill()
            self.process.wait()
            stage.delete_topics(self.group)

    def truth(self, counts):
        ids = counts.history_items + counts.context_copies
        return {"items": ids, "identities": ids, "activity": counts.item_messages}

    def verify(self, counts):
        found = {output: self.stage.count(f"{self.name}.{output}").total() for output in self.outputs}
        verify(f"the output of {self.title}", found, self.truth(counts))


def built_from(source):
    """A directory in the cache that belongs to this version of a file."""
    return CACHE / f"{source.parent.name}-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"


class KafkaStreams(Peer):
    name, title = "kafka-streams", "Kafka Streams"
    pom, source = PEERS / "kafka_streams" / "pom.xml", PEERS / "kafka_streams" / "Deduplicator.java"

    def __init__(self, stage, heap_mib=HEAP_MIB):
        super().__init__(stage)
        self.heap_mib, self._clock = heap_mib, JvmClock()

    def cpu_seconds(self):
        return self._clock.cpu_seconds(self.process.pid)

    @classmethod
    def build(cls):
        if not (built_from(cls.source) / "Deduplicator.class").exists():
            subprocess.run(["javac", "-cp", class_path(cls.pom), "-d", built_from(cls.source), cls.source], check=True)

    def command(self, *arguments):
        classes = f"{built_from(self.source)}{os.pathsep}{class_path(self.pom)}"
        # RocksDB unpacks its library into the temporary directory, and a killed JVM leaves it there.
        options = [f"-Xmx{self.heap_mib}m", "-XX:+ExitOnOutOfMemoryError", f"-Djava.io.tmpdir={self.stage.directory}"]
        return ["java", *options, "-cp", classes, "Deduplicator", *arguments]


class Quix(Peer):
    name, title = "quix", "Quix Streams"
    requirements = PEERS / "quix" / "requirements.txt"

    @classmethod
    def build(cls):
        venv = built_from(cls.requirements)
        if not (venv / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            subprocess.run([venv / "bin" / "pip", "install", "--quiet", "-r", cls.requirements], check=True)
            (venv / "installed").touch()

    def command(self, *arguments):
        return [built_from(self.requirements) / "bin" / "python", PEERS / "quix" / "deduplicator.py", *arguments]


class BareCopy(Peer):
    name, title = "copy", "Bare aiokafka copy"
    outputs = ("records",)

    def command(self, broker, raw, group, _):
        return [sys.executable, PEERS / "bare_copy.py", broker, raw, group]

    def truth(self, counts):
        return {"records": counts.records}


CONTENDERS = {"quix": Quix, "itemfold": Itemfold, "kafka-streams": KafkaStreams, "copy": BareCopy}
"""Slowest first, because each also has to read what was fed to measure the latency of those before it."""
