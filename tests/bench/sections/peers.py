"""itemfold against the plain job on Kafka Streams and Quix Streams, and against a bare copy."""

from dataclasses import dataclass
from statistics import median

from tests.bench.contenders import CONTENDERS
from tests.bench.latency import Latency, measure_latency
from tests.bench.report import at_least, at_most, ratio
from tests.bench.stage import Stage
from tests.bench.throughput import Backlog
from tests.bench.workload import MIXES, MIXES_WITH_TARGETS, Shape, Workload

WARM_UP = {"deltas": 600_000, "raw": 250_000, "tools": 250_000}
WINDOW = {"deltas": 200_000, "raw": 80_000, "tools": 80_000}
LATENCY_WINDOW_SECONDS = 3


@dataclass
class Result:
    per_second: list[float]
    per_cpu_second: list[float]
    peak_mib: float
    latency: Latency


def run(bench):
    chosen = {name: kind for name, kind in CONTENDERS.items() if name in bench.contenders}
    for kind in chosen.values():
        kind.build()
    for mix in bench.mixes or MIXES:
        backlog = Backlog(bench.scaled(WARM_UP[mix]), bench.scaled(WINDOW[mix]), bench.repeats)
        workload = Workload(Shape(mix))
        with Stage(bench.broker) as stage:
            bench.say(f"{mix} mix: filling the topic with {backlog.records:,} events")
            stage.fill(workload.take(backlog.records))
            size = workload.counts.bytes // workload.counts.records
            results = {name: measure(bench, kind(stage), workload, backlog) for name, kind in chosen.items()}
        title = f"Peers, {mix} mix: windows of {backlog.window:,} events, {size:,} bytes on average"
        bench.report.table(title, [row(name, result) for name, result in results.items()])
        if mix in MIXES_WITH_TARGETS:
            bench.report.targets(f"peers, {mix} mix", list(targets(results)))


def measure(bench, contender, workload, backlog):
    bench.say(f"{contender.title}: throughput")
    with contender.running():
        per_second, per_cpu_second = backlog.rates(contender.stage.follow(contender))
        peak = contender.peak_mib()
        bench.say(f"{contender.title}: latency")
        seconds = max(1, LATENCY_WINDOW_SECONDS * bench.scale)
        latency = measure_latency(contender, workload, median(per_second) / 2, seconds, bench.repeats)
        contender.verify(workload.counts)
    return Result(per_second, per_cpu_second, peak, latency)


def row(name, result):
    return {
        "Contender": CONTENDERS[name].title,
        "Events/s": result.per_second,
        "Events/CPU-s": result.per_cpu_second,
        "Peak RSS, MiB": result.peak_mib,
        "Half load fed, events/s": result.latency.rate,
        "Cores at half load": result.latency.cores,
        "p50, ms": result.latency.by_window(50),
        "p99, ms": result.latency.by_window(99),
    }


def targets(results):
    if not (ours := results.get("itemfold")):
        return
    if quix := results.get("quix"):
        yield at_least("Events/CPU-s against Quix Streams", ratio(ours.per_cpu_second, quix.per_cpu_second), 0.9)
    if streams := results.get("kafka-streams"):
        yield at_least("Events/CPU-s against Kafka Streams", ratio(ours.per_cpu_second, streams.per_cpu_second), 0.45)
    yield at_most("p99 latency at half load, over all windows", ours.latency.overall(99), 250, " ms")
