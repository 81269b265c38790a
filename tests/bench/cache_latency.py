"""How long the cache takes to serve a history: `python -m tests.bench.cache_latency`.

Times run from the request to the body's last byte, against the real command, which got its events through Kafka.
Each request is followed by one for /healthz on the same connection, which shows what HTTP alone costs here.
"""

import argparse
import http.client
import json
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager

from tests.cache.service import Publisher, history_path, start_cache
from tests.cache.stories import Story, assistant, call, output, reasoning, user
from tests.support.broker import Broker
from tests.support.deployment import Deployment

TARGET_ITEMS, TARGET_MS = 1000, 20
ITEMS_A_TURN = 5


def session(name, turns, rng):
    """Turns with items of the sizes seen in public rollouts: 1 KB of reasoning, and about 200 bytes for the rest."""
    story = Story(name, epoch=name)

    def text(size):
        return rng.randbytes(size // 2).hex()

    for turn in range(turns):
        story.add(user(text(100), id=f"msg_u{turn}"))
        story.add(reasoning(f"rs_{turn}", text(1000)))
        lookup = story.add(call(f"call_{turn}", json.dumps({"q": text(100)}), id=f"fc_{turn}"))
        story.add(output(f"call_{turn}", text(100), id=f"fco_{turn}"), answers=lookup)
        story.add(assistant(text(100), id=f"msg_{turn}"))
        story.end_turn(f"turn-{turn}")
    return story


def timed(connection, path):
    start = time.perf_counter()
    connection.request("GET", path)
    body = connection.getresponse().read()
    return (time.perf_counter() - start) * 1000, body


def measure(deployment, items, sessions, requests):
    rng, turns = random.Random(0), items // ITEMS_A_TURN
    stories = [session(f"session-{number}", turns, rng) for number in range(sessions)]
    # Sessions grow side by side, so that no history lies in one piece in the file.
    records = sorted((record for story in stories for record in story.records()), key=lambda record: record[1].seq)
    publisher = Publisher(deployment)
    for start in range(0, len(records), 20_000):
        publisher.send(records[start : start + 20_000])
    cache = start_cache(deployment).ready()
    histories, probes = [], []
    with closing(http.client.HTTPConnection("127.0.0.1", cache.port)) as connection:
        for _ in range(requests):
            elapsed, body = timed(connection, history_path(rng.choice(stories).session, after_turn=f"turn-{turns - 1}"))
            history = json.loads(body)
            if (history["verdict"], len(history["items"])) != ("complete", turns * ITEMS_A_TURN):
                raise SystemExit(f"wrong answer: {history['verdict']}, with {len(history['items'])} items")
            histories.append(elapsed)
            probes.append(timed(connection, "/healthz")[0])
    return histories, probes, len(body)


@contextmanager
def lone_deployment(partitions=1):
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="itemfold-bench-"))
        address = os.environ.get("ITEMFOLD_TEST_BROKER") or stack.enter_context(Broker(directory)).address
        yield stack.enter_context(Deployment(address, directory)).create_topics(partitions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=TARGET_ITEMS, help="in each history")
    parser.add_argument("--sessions", type=int, default=50)
    parser.add_argument("--requests", type=int, default=500)
    options = parser.parse_args()
    with lone_deployment() as deployment:
        histories, probes, size = measure(deployment, options.items, options.sessions, options.requests)
    median, floor = statistics.median(histories), statistics.median(probes)
    print(f"{options.items} items ({size / 1000:.0f} KB), {options.sessions} sessions, {options.requests} requests")
    print(
        f"history  median {median:.2f} ms, p99 {statistics.quantiles(histories, n=100, method='inclusive')[98]:.2f} ms"
    )
    print(f"/healthz median {floor:.2f} ms, so a history takes {median / floor:.0f} times as long")
    if options.items == TARGET_ITEMS:
        print(f"target   under {TARGET_MS} ms: {'met' if median < TARGET_MS else 'MISSED'}")


if __name__ == "__main__":
    main()
