"""Kafka Streams in smaller and smaller heaps, to find the one that `peers` should give it."""

from tests.bench.contenders import KafkaStreams
from tests.bench.meter import BenchmarkError
from tests.bench.sections.peers import WARM_UP, WINDOW
from tests.bench.stage import Stage
from tests.bench.throughput import Backlog
from tests.bench.workload import Shape, Workload

HEAPS_MIB = (4096, 256, 192, 128, 96)


def run(bench):
    KafkaStreams.build()
    for mix in bench.mixes or ["raw"]:
        backlog, rows = Backlog(bench.scaled(WARM_UP[mix]), bench.scaled(WINDOW[mix]), bench.repeats), []
        with Stage(bench.broker) as stage:
            stage.fill(Workload(Shape(mix)).take(backlog.records))
            for heap_mib in HEAPS_MIB:
                bench.say(f"Kafka Streams in {heap_mib} MiB")
                rows.append({"Heap, MiB": heap_mib} | measure(KafkaStreams(stage, heap_mib), backlog))
        bench.report.table(f"Kafka Streams by its heap, {mix} mix", rows)


def measure(streams, backlog):
    streams.name += f"-{streams.heap_mib}"  # A group and a store of its own.
    with streams.running():
        try:
            _, per_cpu_second = backlog.rates(streams.stage.follow(streams))
        except BenchmarkError:
            if "OutOfMemoryError" not in streams.log.read_text():
                raise
            return {"Events/CPU-s": "out of memory", "Peak RSS, MiB": ""}
        return {"Events/CPU-s": per_cpu_second, "Peak RSS, MiB": streams.peak_mib()}
