"""`itemfold usage` and `inspect` on a generated Codex home, against a bare json.loads of each line."""

import json
import subprocess
import sys
import time
from urllib.request import urlopen

from tests.bench.home import write_home
from tests.bench.meter import cost_of, verify
from tests.bench.report import at_most, ratio
from tests.inspector.process import inspecting
from tests.support.deployment import ITEMFOLD

ROLLOUTS = 2000
BASELINE = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).rglob("*.jsonl"):
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            json.loads(line)
"""


def seconds_to_first_page(home):
    started = time.monotonic()
    with inspecting(home) as url, urlopen(f"{url}v1/sessions") as response:
        verify("whether the first page has sessions", bool(json.load(response)["sessions"]), True)
        return time.monotonic() - started


def run(bench):
    home, count = bench.directory / "home", bench.scaled(ROLLOUTS)
    bench.say(f"writing {count:,} rollouts")
    wanted, command = write_home(home, count), [ITEMFOLD, "usage", home, "--format", "json"]
    total = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["total"]
    verify("the responses and tokens", (total["responses"], total["total_tokens"]), wanted)
    usage, baseline, first_page = [], [], []
    for _ in range(bench.repeats):
        bench.say("usage and inspect")
        usage.append(cost_of(command))
        baseline.append(cost_of([sys.executable, "-c", BASELINE, home]).cpu_seconds)
        first_page.append(seconds_to_first_page(home))
    ours = [cost.cpu_seconds for cost in usage]
    row = {
        "Rollouts": count,
        "MiB": sum(path.stat().st_size for path in home.rglob("*.jsonl")) / 2**20,
        "usage, CPU-s": ours,
        "loads, CPU-s": baseline,
        "usage, peak RSS, MiB": [cost.peak_mib for cost in usage],
        "inspect, first page, s": first_page,
    }
    bench.report.table("A Codex home", [row])
    targets = [
        at_most("CPU time of usage against loads", ratio(ours, baseline), 3),
        at_most("Time until inspect lists the newest sessions", max(first_page), 3, " s"),
    ]
    bench.report.targets("home", targets)
