"""What an event costs as sessions get longer, as there are more of them, and on more partitions."""

from statistics import median

import psutil

from tests.bench.contenders import Itemfold
from tests.bench.folding import cost_of_fold
from tests.bench.meter import Cost
from tests.bench.report import at_least, at_most, ratio
from tests.bench.stage import Stage
from tests.bench.throughput import Backlog
from tests.bench.workload import Counts, Shape, Workload

THREADS = 3
PARTITIONS_WINDOW = {"deltas": 100_000, "raw": 40_000}


def run(bench):
    # Deltas cost the same at any size, so by default they are left out: they would hide growth elsewhere.
    for mix in bench.mixes or ["raw"]:
        compare_sizes(bench, mix)
    for mix in bench.mixes or ["deltas"]:
        compare_partitions(bench, mix)


def pairs(bench, mix):
    """A longer session has as many threads as a short one, or cheap echoes would flatter it."""

    def shape(sessions, turns_a_thread, **options):
        turns = THREADS * turns_a_thread
        return Shape(mix, sessions, sessions, range(turns, turns + 1), turns_a_thread, **options)

    turns, sessions = bench.scaled(30), bench.scaled(150)
    return {
        "10x the length": (shape(20, turns), shape(2, turns * 10)),
        '10x the length, all call_0 and "continue"': (
            shape(20, turns, repetitive=True),
            shape(2, turns * 10, repetitive=True),
        ),
        "10x the sessions": (shape(sessions, 1), shape(sessions * 10, 1)),
    }


def compare_sizes(bench, mix):
    rows, targets = [], []
    for change, shapes in pairs(bench, mix).items():
        for command, costs_of in (("fold", fold_costs), ("run", run_costs)):
            bench.say(f"{command}, {change}")
            small, large = (row(command, shape, *costs_of(bench, shape)) for shape in shapes)
            rows += [small, large]
            growth = ratio(large["CPU µs an event"], small["CPU µs an event"])
            targets.append(at_most(f"{command}: cost per event at {change}", growth, 1.3))
    bench.report.table(f"Scaling, {mix} mix, without start-up", rows)
    bench.report.targets(f"scaling, {mix} mix", targets)


def row(command, shape, counts, costs):
    return {
        "Command": command,
        "Ids": "call_0, none on items" if shape.repetitive else "distinct",
        "Sessions": shape.sessions,
        "Items each": counts.items // shape.sessions,
        "Events": counts.records,
        "CPU µs an event": [cost.cpu_seconds * 1e6 / counts.records for cost in costs],
        "Peak RSS, MiB": [cost.peak_mib for cost in costs],
    }


def fold_costs(bench, shape):
    path = bench.directory / "scaling.jsonl"
    path.write_bytes(b"")
    start_up = median(cost_of_fold(path, Counts()).cpu_seconds for _ in range(bench.repeats))
    counts = Workload(shape).write(path)
    costs = (cost_of_fold(path, counts) for _ in range(bench.repeats))
    return counts, [Cost(cost.cpu_seconds - start_up, cost.peak_mib) for cost in costs]


def run_costs(bench, shape):
    workload = Workload(shape)
    lines = list(workload)
    return workload.counts, [run_cost(bench, lines, workload.counts) for _ in range(bench.repeats)]


def run_cost(bench, lines, counts):
    # One partition, so that 2 sessions and 20 are spread alike.
    with Stage(bench.broker, partitions=1) as stage, Itemfold(stage).running() as operator:
        operator.service.ready()
        # Paused, it meets the whole input as a backlog, with its start-up behind it.
        process = psutil.Process(operator.process.pid)
        process.suspend()
        stage.fill(lines)
        start_up = operator.cpu_seconds()
        process.resume()
        cost = Cost(stage.follow(operator)[-1].cpu_seconds - start_up, operator.peak_mib())
        operator.verify(counts)
    return cost


def compare_partitions(bench, mix):
    window = bench.scaled(PARTITIONS_WINDOW[mix])
    backlog = Backlog(window, window, bench.repeats)
    workload = Workload(Shape(mix, at_once=500))
    lines, rows = list(workload.take(backlog.records)), []
    for partitions in (4, 64):
        bench.say(f"run, {partitions} partitions")
        with Stage(bench.broker, partitions) as stage:
            stage.fill(lines)
            with Itemfold(stage).running() as operator:
                per_second, per_cpu_second = backlog.rates(stage.follow(operator))
                rates = {"Events/s": per_second, "Events/CPU-s": per_cpu_second}
                rows.append({"Partitions": partitions, **rates, "Peak RSS, MiB": operator.peak_mib()})
                operator.verify(workload.counts)
    bench.report.table(f"Partitions on one instance, {mix} mix", rows)
    kept = ratio(rows[1]["Events/s"], rows[0]["Events/s"])
    bench.report.targets(f"partitions, {mix} mix", [at_least("Throughput on 64 partitions against 4", kept, 0.7)])
