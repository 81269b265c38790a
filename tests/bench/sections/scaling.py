"""What an event costs as sessions get longer, as there are more of them, and on more partitions."""

import time
from itertools import product
from statistics import median

import psutil

from tests.bench.contenders import Itemfold
from tests.bench.folding import cost_of_fold
from tests.bench.meter import Cost
from tests.bench.report import at_least, at_most, ratio
from tests.bench.stage import Stage
from tests.bench.workload import Counts, Shape, Workload

THREADS = 3
PARTITIONS_BACKLOG = {"deltas": 150_000, "raw": 60_000, "tools": 60_000}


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
    rows, targets, empty = [], [], bench.directory / "empty.jsonl"
    empty.touch()
    start_up = median(cost_of_fold(empty, Counts()).cpu_seconds for _ in range(bench.repeats))
    for change, shapes in pairs(bench, mix).items():
        bench.say(change)
        small, large = (Case(bench, shape, name) for shape, name in zip(shapes, ("small", "large"), strict=True))
        # They take turns, so that a slow spell on the machine falls on both.
        for _, case in product(range(bench.repeats), (small, large)):
            case.fold(start_up)
            case.run()
        for command in ("fold", "run"):
            rows += [small.row(command), large.row(command)]
            growth = ratio(large.microseconds(command), small.microseconds(command))
            targets.append(at_most(f"{command}: cost per event at {change}", growth, 1.3))
    bench.report.table(f"Scaling, {mix} mix, without start-up", rows)
    bench.report.targets(f"scaling, {mix} mix", targets)


class Case:
    """One workload, and what each command has cost on it."""

    def __init__(self, bench, shape, name):
        self.bench, self.shape, self.path = bench, shape, bench.directory / f"{name}.jsonl"
        self.counts = Workload(shape).write(self.path)
        self.lines = list(Workload(shape))
        self.costs = {"fold": [], "run": []}

    def fold(self, start_up):
        cost = cost_of_fold(self.path, self.counts)
        self.costs["fold"].append(Cost(cost.cpu_seconds - start_up, cost.peak_mib))

    def run(self):
        # One partition, so that 2 sessions and 20 are spread alike.
        with Stage(self.bench.broker, partitions=1) as stage, Itemfold(stage).running() as operator:
            _, cpu_seconds = work_off(operator, self.lines)
            self.costs["run"].append(Cost(cpu_seconds, operator.peak_mib()))
            operator.verify(self.counts)

    def microseconds(self, command):
        return [cost.cpu_seconds * 1e6 / self.counts.records for cost in self.costs[command]]

    def row(self, command):
        return {
            "Command": command,
            "Ids": "call_0, none on items" if self.shape.repetitive else "distinct",
            "Sessions": self.shape.sessions,
            "Items each": self.counts.items // self.shape.sessions,
            "Events": self.counts.records,
            "CPU µs an event": self.microseconds(command),
            "Peak RSS, MiB": [cost.peak_mib for cost in self.costs[command]],
        }


def work_off(operator, lines):
    """The seconds and CPU-seconds from an idle operator meeting these lines as a backlog to its last commit.

    Windows within a backlog would not do: on many partitions, seconds of work can be done but not yet committed.
    """
    operator.service.ready()
    process = psutil.Process(operator.process.pid)
    process.suspend()
    operator.stage.fill(lines)
    start, cpu_seconds = time.monotonic(), operator.cpu_seconds()
    process.resume()
    last = operator.stage.follow(operator)[-1]
    return last.seconds - start, last.cpu_seconds - cpu_seconds


def compare_partitions(bench, mix):
    events, rows = bench.scaled(PARTITIONS_BACKLOG[mix]), []
    workload = Workload(Shape(mix, at_once=500))
    backlogs = [list(workload.take(events)) for _ in range(bench.repeats)]
    for partitions in (4, 64):
        bench.say(f"{partitions} partitions")
        with Stage(bench.broker, partitions) as stage, Itemfold(stage).running() as operator:
            times = [work_off(operator, backlog) for backlog in backlogs]
            rows.append(
                {
                    "Partitions": partitions,
                    "Events/s": [events / seconds for seconds, _ in times],
                    "Events/CPU-s": [events / cpu_seconds for _, cpu_seconds in times],
                    "Peak RSS, MiB": operator.peak_mib(),
                }
            )
            operator.verify(workload.counts)
    bench.report.table(f"Partitions on one instance, {mix} mix: backlogs of {events:,} events", rows)
    kept = ratio(rows[1]["Events/s"], rows[0]["Events/s"])
    bench.report.targets(f"partitions, {mix} mix", [at_least("Throughput on 64 partitions against 4", kept, 0.7)])
