"""`itemfold fold` against a bare json.loads and json.dumps of each line. Both include their start-up."""

import sys

from tests.bench.folding import cost_of_fold
from tests.bench.meter import cost_of
from tests.bench.report import at_most, ratio
from tests.bench.workload import MIXES, MIXES_WITH_TARGETS, Shape, Workload

LINES = {"deltas": 400_000, "raw": 150_000, "tools": 150_000}
BASELINE = """
import json, sys
for line in open(sys.argv[1], encoding="utf-8"):
    json.dumps(json.loads(line))
"""


def run(bench):
    rows, targets, path = [], [], bench.directory / "fold.jsonl"
    for mix in bench.mixes or MIXES:
        bench.say(f"fold, {mix} mix")
        counts = Workload(Shape(mix)).write(path, bench.scaled(LINES[mix]))
        folds, baseline = [], []
        for _ in range(bench.repeats):
            folds.append(cost_of_fold(path, counts))
            baseline.append(cost_of([sys.executable, "-c", BASELINE, path]).cpu_seconds)
        ours = [fold.cpu_seconds for fold in folds]
        rows.append(
            {
                "Mix": mix,
                "Lines": counts.records,
                "MiB": path.stat().st_size / 2**20,
                "fold, CPU-s": ours,
                "loads and dumps, CPU-s": baseline,
                "fold, peak RSS, MiB": [fold.peak_mib for fold in folds],
            }
        )
        if mix in MIXES_WITH_TARGETS:
            targets.append(at_most(f"CPU time against loads and dumps, {mix} mix", ratio(ours, baseline), 1.6))
    bench.report.table("Folding a file", rows)
    bench.report.targets("fold", targets)
