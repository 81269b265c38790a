"""Whether one export keeps up with one operator: the CPU time of each, without start-up, for the same input.

Also whether a commit costs more as the tables grow.
"""

import os
import tempfile
import time
from hashlib import sha256
from statistics import mean
from unittest.mock import patch

from itemfold.analytics.batch import ExportOptions
from itemfold.analytics.columns import FIRST_EXPORTED
from itemfold.analytics.warehouse import Warehouse
from itemfold.wire.events import ResponseCompleted, Usage
from tests.analytics.support import rows as table_rows
from tests.bench.contenders import Itemfold
from tests.bench.meter import cost_of, verify
from tests.bench.report import at_most, ratio
from tests.bench.sections.scaling import work_off
from tests.bench.stage import Stage
from tests.bench.workload import MIXES_WITH_TARGETS, Shape, Workload
from tests.support.deployment import ITEMFOLD

EVENTS = {"deltas": 300_000, "raw": 120_000, "tools": 120_000}
PAST_RESPONSES = (10_000, 100_000, 1_000_000)
RESPONSES_A_SESSION = 50
COMMITS = 40
"""Enough for two compactions."""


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
    bench.report.targets("export", [*targets, commit_growth(bench)])


def commit_growth(bench):
    rows = []
    for past in map(bench.scaled, PAST_RESPONSES):
        bench.say(f"export, after {past:,} responses")
        first, later = zip(*(commit_seconds(past) for _ in range(bench.repeats)), strict=True)
        rows.append({"Past responses": past, "First commit, CPU-s": list(first), "Later ones, CPU-s": list(later)})
    bench.report.table("A commit of 100 responses", rows)
    growth = ratio(rows[-1]["Later ones, CPU-s"], rows[0]["Later ones, CPU-s"])
    return at_most("CPU time of a commit after 100 times the responses", growth, 1.5)


def commit_seconds(past):
    """The CPU time of a process's first commit, and the mean of its later ones."""
    with tempfile.TemporaryDirectory() as folder:
        fill(Warehouse(folder, create=True), past)
        warehouse, seconds = Warehouse(folder), []
        for commit in range(1 + COMMITS):
            events = [response(past + 100 * commit + number, f"live {number % 10}") for number in range(100)]
            start = time.process_time()
            warehouse.commit([*events, response(commit, "a fork")], {"source": commit}, ExportOptions())
            seconds.append(time.process_time() - start)
        stored = warehouse.tables["responses"].rows({"session": ["a fork"]})
        verify("old responses that counted again", len(list(stored)), 0)
    return seconds[0], mean(seconds[1:])


def fill(warehouse, past):
    for start in range(0, past, 250_000):
        rows = [
            {"key": key(n), "turn_id": key(-n), "response_id": key(n + 0.5), FIRST_EXPORTED: n}
            | dict.fromkeys(("session", "epoch"), key(n // RESPONSES_A_SESSION))
            for n in range(start, min(start + 250_000, past))
        ]
        warehouse.tables["responses"].write(rows, [], {})
        warehouse.tables["sessions"].write(rows[::RESPONSES_A_SESSION], [], {})


def key(number):
    return sha256(str(number).encode()).hexdigest()[:32]


def response(number, session):
    ids = {"session": session, "epoch": session, "thread_id": "t", "turn_id": key(-number), "response_id": str(number)}
    return ResponseCompleted(
        **ids, seq=1, timeline="main", status="completed", model="m", usage=Usage(), key=key(number)
    )


def export(stage, folder, *flags):
    command = [ITEMFOLD, "export", "--once", "--tables", stage.directory / folder, "--log-level", "error", *flags]
    with patch.dict(os.environ, stage.env | {"ITEMFOLD_HTTP_PORT": "0"}):
        return cost_of(command)
