"""`python -m tests.bench [SECTION...]` measures itemfold against its targets. Run it on a quiet Linux machine.

Tables go to standard output and progress to standard error. A figure is a median, with its range in brackets.
A missed target is a result, and the exit status is still 0. Wrong output stops the run.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from tests.bench.contenders import CONTENDERS
from tests.bench.meter import BenchmarkError
from tests.bench.report import Report
from tests.bench.sections import (
    archive,
    export,
    extremes,
    fold,
    heap,
    home,
    live,
    peers,
    plain_job,
    replay,
    restore,
    scaling,
    shapes,
    state,
    stores,
    tap,
)
from tests.bench.workload import MIXES
from tests.support.broker import CACHE, Broker, MissingTool

SECTIONS = {
    section.__name__.rpartition(".")[2]: section
    for section in (
        live,
        peers,
        heap,
        plain_job,
        fold,
        shapes,
        scaling,
        replay,
        state,
        stores,
        export,
        extremes,
        tap,
        home,
        restore,
        archive,
    )
}


class Bench(ExitStack):
    """What the sections of one run share."""

    def __init__(self, options):
        super().__init__()
        self.scale, self.repeats = options.scale, options.repeats
        self.contenders, self.mixes = options.contender or list(CONTENDERS), options.mix
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="itemfold-bench-")))
        CACHE.mkdir(exist_ok=True)
        self.report = Report(CACHE / time.strftime("bench-%Y%m%d-%H%M%S.json"), vars(options))
        self.broker_pid = None
        """Known once `broker` has started one."""
        self._start = time.monotonic()

    @cached_property
    def broker(self):
        if address := os.environ.get("ITEMFOLD_TEST_BROKER"):
            return address
        self.say("starting Kafka")
        # Deleted topics free their disk at once, and not a minute later in the middle of another measurement.
        settings = {"log.segment.delete.delay.ms": 100}
        broker = self.enter_context(Broker(self.directory / "kafka", settings=settings, jvm=[]))
        self.broker_pid = broker.process.pid
        return broker.address

    def scaled(self, size):
        return max(1, round(size * self.scale))

    def say(self, step):
        print(f"[{time.monotonic() - self._start:4.0f} s] {step}", file=sys.stderr, flush=True)


def parse_options():
    sections = "\n".join(f"  {name:9} {section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        "python -m tests.bench",
        description=__doc__,
        epilog=f"sections:\n{sections}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size (default: 1)")
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    parser.add_argument("--contender", action="extend", nargs="+", choices=CONTENDERS, help="for peers (default: all)")
    parser.add_argument("--mix", action="extend", nargs="+", choices=MIXES, help="default: each section's own")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))} (choose from {', '.join(SECTIONS)})")
    if not (options.scale > 0 and options.repeats > 0):
        parser.error("--scale and --repeats must be above 0")
    return options


def main():
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Bench(options) as bench:
            for name in options.sections or SECTIONS:
                SECTIONS[name].run(bench)
            bench.say(f"saved as {bench.report.path}")
    except (BenchmarkError, MissingTool) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
