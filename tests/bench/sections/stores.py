"""SQLite, LMDB and RocksDB under the local store's pattern of access."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.contenders import PEERS
from tests.bench.meter import cost_of
from tests.support.broker import CACHE

SESSIONS = 50_000
PACKAGES = ("lmdb==3.0.0", "rocksdict==0.3.29")


def run(bench):
    packages, sessions, rows = CACHE / "-".join(PACKAGES), bench.scaled(SESSIONS), []
    if not packages.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", packages, *PACKAGES], check=True)
    for name in ("SQLite", "LMDB", "RocksDB"):
        bench.say(f"stores: {name}")
        with tempfile.TemporaryDirectory(dir=bench.directory) as directory:
            cost = cost_of(
                ["env", f"PYTHONPATH={packages}", sys.executable, PEERS / "stores.py", name, directory, str(sessions)]
            )
            disk = sum(file.stat().st_blocks for file in Path(directory).iterdir()) * 512 / 2**20
        rows.append({"Store": name, "CPU-s": cost.cpu_seconds, "Peak RSS, MiB": cost.peak_mib, "Disk, MiB": disk})
    bench.report.table(f"Embedded stores: {sessions:,} sessions", rows)
