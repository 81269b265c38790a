"""Whether one export keeps up with one operator: the CPU time of each, without start-up, for the same input."""

import os
from unittest.mock import patch

from tests.analytics.support import rows as table_rows
from tests.bench.contenders import Itemfold
from tests.bench.meter import cost_of, verify
from tests.bench.report import at_most, ratio
from tests.bench.sections.scaling import work_off
from tests.bench.stage import Stage
from tests.bench.workload import MIXES_WITH_TARGETS, Shape, Workload
from tests.support.deployment import ITEMFOLD

EVENTS = {"deltas": 300_000, "raw": 120_000, "tools": 120_000}


def run(bench):
    rows, targets = [], []
    for mix in bench.mixes or MIXES_WITH_TARGETS:
        bench.say(f"export, {mix} mix")
        workload, row = Workload(Shape(mix)), {"Mix": mix}
        with Stage(bench.broker) as stage:
            start_up = export(stage, "empty").cpu_seconds
            with Itemfold(stage).running() as operator:
                _, row["run, CPU-s"] = work_off(operator, workload.take(bench.scaled(EVENTS[mix])))
            for name, flags in (("export", ()), ("export --text", ("--text",))):
                costs = [export(stage, f"{len(flags)}-{repeat}", *flags) for repeat in range(bench.repeats)]
                items = table_rows(stage.directory / f"{len(flags)}-0", "items")
                verify("item rows, which leave context out", len(items), workload.counts.history_items)
                row[f"{name}, CPU-s"] = seconds = [cost.cpu_seconds - start_up for cost in costs]
                row[f"{name}, peak RSS, MiB"] = [cost.peak_mib for cost in costs]
                targets.append(
                    at_most(f"CPU time of {name} against run, {mix} mix", ratio(seconds, [row["run, CPU-s"]]), 1)
                )
        rows.append(row | {"Events": workload.counts.records})
    bench.report.table("Export", rows)
    bench.report.targets("export", targets)


def export(stage, folder, *flags):
    command = [ITEMFOLD, "export", "--once", "--tables", stage.directory / folder, "--log-level", "error", *flags]
    with patch.dict(os.environ, stage.env | {"ITEMFOLD_HTTP_PORT": "0"}):
        return cost_of(command)
