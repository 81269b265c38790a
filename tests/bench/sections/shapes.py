"""What an event of a backlog costs the operator, for each way in which the same conversations can arrive."""

from tests.bench.contenders import Itemfold
from tests.bench.sections.scaling import work_off
from tests.bench.stage import Stage
from tests.bench.workload import SHAPES, Shape, Workload

BACKLOG = {"deltas": 80_000, "raw": 30_000, "tools": 30_000}


def run(bench):
    for mix in bench.mixes or ["deltas"]:
        events = bench.scaled(BACKLOG[mix])
        rows = [{"Shape": name} | measure(bench, name, Shape(mix, **fields), events) for name, fields in SHAPES.items()]
        bench.report.table(f"Shapes, {mix} mix: backlogs of {events:,} events", rows)


def measure(bench, name, shape, events):
    bench.say(f"shapes: {name.lower()}")
    workload = Workload(shape)
    with Stage(bench.broker) as stage, Itemfold(stage).running() as operator:
        times = [work_off(operator, list(workload.take(events))) for _ in range(bench.repeats)]
        operator.verify(workload.counts)
    size = workload.counts.bytes // workload.counts.records
    return {"Bytes an event": size, "CPU µs an event": [cpu_seconds * 1e6 / events for _, cpu_seconds in times]}
