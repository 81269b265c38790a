"""Latency at a steady rate: from handing a record to the producer until a read_committed reader has its output."""

import time
from contextlib import closing
from dataclasses import dataclass
from statistics import quantiles

from tests.bench.meter import BenchmarkError

SETTLE_SECONDS = 1
TICK_SECONDS = 0.005
LARGEST_BURST = 2_000
"""A feeder that has fallen behind still stops to read after this many records."""


@dataclass
class Latency:
    rate: float
    """The events a second that were really fed."""
    cores: float
    """The contender's CPU-seconds a second meanwhile."""
    windows: list[list[float]]
    """Milliseconds, for each output whose input was sent in the window."""

    def by_window(self, percent):
        return [percentile(window, percent) for window in self.windows]

    def overall(self, percent):
        return percentile([delay for window in self.windows for delay in window], percent)


def percentile(values, percent):
    return quantiles(values, n=100, method="inclusive")[percent - 1]


def measure_latency(contender, workload, rate, window_seconds, repeats):
    """Measure from input to output. A peer's output has its input's timestamp, and itemfold's its trace header."""
    stage = contender.stage
    # A further second at the end keeps the load on until the last window's outputs are in.
    lines = list(workload.take(int(rate * (SETTLE_SECONDS + window_seconds * repeats + 1))))
    with closing(stage.reader_at_end(contender.watched)) as reader:
        start, cpu_seconds, sent, seen = time.time(), contender.cpu_seconds(), 0, []

        def read():
            records, now = reader.consume(10_000, TICK_SECONDS), time.time()
            seen.append((now, [_sent_ms(record) for record in records if not record.error()]))
            return len(records)

        while sent < len(lines):
            due = min(int((time.time() - start) * rate), sent + LARGEST_BURST, len(lines))
            stage.send(lines[sent:due], traced=True)
            sent = due
            read()
        seconds = time.time() - start
        cores = (contender.cpu_seconds() - cpu_seconds) / seconds
        stage.fill()
        # A contender that fell behind is read to its end, or its worst delays would go uncounted.
        stage.follow(contender, meanwhile=read)
        while read():
            pass
    return Latency(sent / seconds, cores, _windows(seen, start + SETTLE_SECONDS, window_seconds, repeats))


def _sent_ms(record):
    trace = dict(record.headers() or ()).get("tracestate")
    return int(trace.removeprefix(b"sent=")) if trace else record.timestamp()[1]


def _windows(seen, start, seconds, repeats):
    windows = [[] for _ in range(repeats)]
    for now, timestamps in seen:
        for sent_ms in timestamps:
            if 0 <= (window := int((sent_ms / 1000 - start) // seconds)) < repeats:
                windows[window].append(now * 1000 - sent_ms)
    if min(map(len, windows)) < 2:
        raise BenchmarkError("a latency window saw no output: raise --scale")
    return windows
