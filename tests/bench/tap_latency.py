"""What the tap adds to a message: `python -m tests.bench.tap_latency`.

The server answers each injection with a raw item, so a round trip is two messages, and both are published.
Trips with and without the tap alternate within one run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

from tests.support.broker import Broker
from tests.support.deployment import ITEMFOLD, Deployment

TARGET_MS = 1.0
WARM_UP = 50
PAUSE_SECONDS = 0.002
"""Between trips, so that the tap sends to Kafka while it is being timed, as it does under a streaming model."""

ECHO = """
import sys
for line in sys.stdin.buffer:
    reply = line.replace(b'"id":1,"method":"thread/inject_items"', b'"method":"rawResponseItem/completed"')
    sys.stdout.buffer.write(reply)
    sys.stdout.buffer.flush()
"""
SERVER = [sys.executable, "-c", ECHO]


def round_trip_ms(process, line):
    start = time.perf_counter()
    process.stdin.write(line)
    process.stdin.flush()
    process.stdout.readline()
    return (time.perf_counter() - start) * 1000


def measure(deployment, trips, size):
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "x" * size}]}
    request = {"id": 1, "method": "thread/inject_items", "params": {"threadId": "t", "items": [item]}}
    line = json.dumps(request, separators=(",", ":")).encode() + b"\n"
    tap = [ITEMFOLD, "tap", "--session", "s", "--spool-dir", deployment.directory, "--flush-seconds", "60", "--"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | deployment.env}
    with subprocess.Popen(SERVER, **pipes) as direct, subprocess.Popen([*tap, *SERVER], **pipes) as tapped:
        pairs = []
        for _ in range(WARM_UP + trips):
            pairs.append((round_trip_ms(direct, line), round_trip_ms(tapped, line)))
            time.sleep(PAUSE_SECONDS)
    assert len(deployment.read("raw")) == 2 * (WARM_UP + trips), "the tap did not publish every message once"
    return zip(*pairs[WARM_UP:], strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trips", type=int, default=5000)
    parser.add_argument("--text-bytes", type=int, default=500)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        address = os.environ.get("ITEMFOLD_TEST_BROKER") or stack.enter_context(Broker(f"{directory}/kafka")).address
        direct, tapped = measure(Deployment(address, directory).create_topics(), arguments.trips, arguments.text_bytes)
    direct, tapped = (statistics.quantiles(times, n=100) for times in (direct, tapped))
    for name, cut in (("median", 49), ("p99", 98)):
        added = (tapped[cut] - direct[cut]) / 2
        print(f"{name}: round trip {direct[cut]:.3f} ms direct, {tapped[cut]:.3f} ms tapped; {added:.3f} ms a message")
    if (tapped[49] - direct[49]) / 2 >= TARGET_MS:
        sys.exit(f"the median is not under {TARGET_MS} ms a message")


if __name__ == "__main__":
    main()
