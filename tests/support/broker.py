"""One real Apache Kafka node on loopback, from the jars that Maven resolves.

`python -m tests.support.broker --port 9092` runs it in the foreground.
"""

import argparse
import base64
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from tests.support.waiting import free_port, wait_until

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
BROKER_POM = Path(__file__).parent / "kafka" / "pom.xml"
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


class MissingTool(Exception):
    pass


def class_path(pom=BROKER_POM):
    """Fetch a pom's jars, once, and return their class path."""
    if missing := [tool for tool in ("java", "mvn") if not shutil.which(tool)]:
        raise MissingTool(
            f"{' and '.join(missing)} not found. The Kafka broker needs Java 17 or later and Maven: "
            "`apt-get install default-jdk-headless maven` or `brew install openjdk maven`."
        )
    saved = CACHE / f"class-path-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    if not saved.exists() or not all(map(os.path.exists, saved.read_text().split(os.pathsep))):
        CACHE.mkdir(exist_ok=True)
        draft = saved.with_suffix(f".{os.getpid()}")
        goal = ["dependency:build-classpath", f"-Dmdep.outputFile={draft}"]
        subprocess.run(["mvn", "--quiet", "--batch-mode", "--file", pom, *goal], check=True)
        draft.replace(saved)
    return saved.read_text()


class Broker:
    """A KRaft node whose data is in `directory`. It can be killed and started again.

    `listeners` maps the names of further listeners to their protocols; `addresses` then says where they are.
    """

    def __init__(
        self, directory, *, port=None, listeners=None, settings=None, format_args=(), jvm=QUICK_START, plugins=()
    ):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.addresses = {name: f"127.0.0.1:{free_port()}" for name in protocols}
        if port:
            self.addresses["PLAINTEXT"] = f"127.0.0.1:{port}"
        self.address = self.addresses["PLAINTEXT"]
        self.log = self.directory / "broker.log"
        self.process = None
        self._java = ["java", "-Xmx1g", *jvm, "-Djava.net.preferIPv4Stack=true", "-cp"]
        self._java.append(os.pathsep.join([class_path(), *map(str, plugins)]))
        self._properties = self.directory / "server.properties"
        self.settings = self._default_settings(protocols) | (settings or {})
        self._format_args = format_args
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")

    def _default_settings(self, protocols):
        listeners = {name: f"{name}://{address}" for name, address in self.addresses.items()}
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "listeners": ",".join(listeners.values()),
            "advertised.listeners": ",".join(listeners.values()),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, kind in protocols.items()),
            "log.dirs": self.directory / "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 2,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 2,
            # The rest lets tests see rebalances, restarts, compaction and retention within seconds.
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "broker.heartbeat.interval.ms": 300,
            "broker.session.timeout.ms": 3000,
            "log.cleaner.backoff.ms": 200,
            "log.cleaner.dedupe.buffer.size": 32 * 1024 * 1024,
            "log.index.size.max.bytes": 1024 * 1024,
        }

    def start(self):
        self.launch()
        return self.started()

    def launch(self):
        self._properties.write_text("".join(f"{key}={value}\n" for key, value in self.settings.items()))
        if not (self.directory / "data").exists():
            storage = ["kafka.tools.StorageTool", "format", f"--cluster-id={self.cluster_id}", "-c", self._properties]
            subprocess.run([*self._java, *storage, *self._format_args], check=True, capture_output=True)
        with self.log.open("wb") as log:
            self.process = subprocess.Popen([*self._java, "kafka.Kafka", self._properties], stdout=log, stderr=log)

    def started(self):
        try:
            wait_until(self._has_started, f"the broker to start; see {self.log}", 120)
        except BaseException:
            self.kill()
            raise
        return self

    def _has_started(self):
        output = self.log.read_text(errors="replace")
        assert self.process.poll() is None, f"the broker exited:\n{output[-2000:]}"
        return "Kafka Server started" in output

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


def serve(port):
    with tempfile.TemporaryDirectory() as directory, Broker(directory, port=port) as broker:
        print(f"Kafka is listening on {broker.address}. Ctrl-C stops it. Log: {broker.log}", flush=True)
        sys.exit(broker.process.wait())


def main():
    parser = argparse.ArgumentParser(description="Run Apache Kafka on loopback. Its data goes when it stops.")
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument("--fetch-only", action="store_true", help="fetch Kafka's jars, and exit")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        class_path()
        if not options.fetch_only:
            serve(options.port)
    except MissingTool as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
