"""What a process costs. Linux only: peak memory comes from /proc."""

import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


class BenchmarkError(Exception):
    """A run whose figures would mean nothing."""


def verify(what, found, expected):
    if found != expected:
        raise BenchmarkError(f"{what}: expected {expected}, found {found}")


@dataclass
class Cost:
    cpu_seconds: float
    peak_mib: float


def peak_mib(pid):
    """The most memory that has been resident, or 0 once the process has exited."""
    peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) / 1024 if peak else 0


def cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


class JvmClock:
    """A JVM's CPU time without its compiler's threads, whose work is warm-up and trails on long after it is fast."""

    def __init__(self):
        self._compiling = {}

    def cpu_seconds(self, pid):
        for thread in psutil.Process(pid).threads():
            with suppress(FileNotFoundError, ProcessLookupError):
                if "CompilerThre" in Path(f"/proc/{pid}/task/{thread.id}/comm").read_text():
                    self._compiling[thread.id] = thread.user_time + thread.system_time
        return cpu_seconds(pid) - sum(self._compiling.values())


def cost_of(command):
    """Run a command to its end."""
    process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL), 0
    # wait4's own peak is no use: a child inherits it from this process, which holds a workload.
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        peak = max(peak, peak_mib(process.pid))
        time.sleep(0.02)
    _, status, usage = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    verify(f"the exit status of {Path(command[0]).name}", process.returncode, 0)
    return Cost(usage.ru_utime + usage.ru_stime, peak)
