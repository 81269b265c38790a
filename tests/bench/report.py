"""Results, as Markdown for people and as JSON for later comparison."""

import json
import os
import platform
import re
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import psutil

from tests.support.broker import ROOT


@dataclass
class Target:
    name: str
    measured: float
    bound: float
    met: bool
    wanted: str
    unit: str


def at_least(name, measured, bound, unit="x"):
    return Target(name, measured, bound, measured >= bound, "at least", unit)


def at_most(name, measured, bound, unit="x"):
    return Target(name, measured, bound, measured <= bound, "at most", unit)


def ratio(these, those):
    return median(these) / median(those)


def show(cell):
    """A list holds one figure for each repeat, and is shown as its median and range."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list):
        return show(median(cell)) + (f" ({show(min(cell))} to {show(max(cell))})" if len(cell) > 1 else "")
    return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"


def markdown(title, rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(show, row.values()) for row in rows)]
    return f"\n### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    java = subprocess.run(["java", "--version"], capture_output=True, text=True, check=True).stdout
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return {
        "CPU": model[1] if model else platform.machine(),
        "Cores": len(os.sched_getaffinity(0)),
        "Memory, GiB": psutil.virtual_memory().total / 2**30,
        "Load at the start": os.getloadavg()[0],
        "System": f"{platform.system()} {platform.release()}",
        "Python": platform.python_version(),
        "Java": java.splitlines()[0],
        "Commit": commit.stdout.strip(),
    }


class Report:
    """Prints and saves each table as it comes, so that a run which stops early keeps what it measured."""

    def __init__(self, path, options):
        self.path = path
        self._saved = {"v": 1, "options": options, "tables": {}, "targets": []}
        self.table("Machine", [machine()])

    def table(self, title, rows):
        print(markdown(title, rows), flush=True)
        self._saved["tables"][title] = rows
        self._save()

    def targets(self, title, targets):
        if not targets:
            return
        rows = [
            {
                "Target": target.name,
                "Measured": show(target.measured) + target.unit,
                "Wanted": f"{target.wanted} {show(target.bound)}{target.unit}",
                "Result": "met" if target.met else "**missed**",
            }
            for target in targets
        ]
        print(markdown(f"Targets: {title}", rows), flush=True)
        self._saved["targets"] += [{"of": title, **asdict(target)} for target in targets]
        self._save()

    def _save(self):
        self.path.write_text(json.dumps(self._saved, indent=1))
