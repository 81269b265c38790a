"""From a commit to the clients of live feeds: `python -m tests.bench.feed_latency`.

Each feed is of a session of its own. Ten times a second, a transaction has a delta for a fifth of them. Times run from
just before the commit is asked for.
"""

import argparse
import asyncio
import random
import resource
import statistics
import time

import msgspec
import uvloop

from itemfold.wire.events import Activity
from tests.bench.cache_latency import lone_deployment
from tests.bench.meter import peak_mib
from tests.cache.service import Publisher, start_cache
from tests.cache.stories import Story

TARGET_FEEDS, TARGET_MS = 1000, 100


def publish(deployment, stories, rounds, committing_at):
    chance, producer = random.Random(0), deployment.producer(**{"transactional.id": f"{deployment.prefix}.deltas"})
    producer.init_transactions(30)
    for number in range(rounds):
        started = time.monotonic()
        producer.begin_transaction()
        for story in chance.sample(stories, len(stories) // 5):
            params = {"turnId": "turn", "itemId": "message", "delta": f"<{number}>"}
            event = story.emit("activity", Activity(method="item/agentMessage/delta", params=params))
            producer.produce(deployment.topic("activity"), msgspec.json.encode(event), story.session)
        producer.flush(30)
        committing_at.append(time.monotonic())
        producer.commit_transaction(30)
        time.sleep(max(started + 0.1 - time.monotonic(), 0))


async def measure(deployment, feeds, rounds):
    stories, committing_at, delays = [Story(f"s{number}", f"e{number}") for number in range(feeds)], [], []
    for story in stories:
        story.says("hi")
        story.activity = []
    Publisher(deployment).send([record for story in stories for record in story.records()])
    cache = start_cache(deployment).ready()

    async def listen(story):
        reader, writer = await asyncio.open_connection("127.0.0.1", cache.port)
        writer.write(f"GET /v1/sessions/{story.session}/activity HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        while True:
            number = int((await reader.readuntil(b">")).rpartition(b"<")[2][:-1])
            delays.append((time.monotonic() - committing_at[number]) * 1000)

    clients = [asyncio.create_task(listen(story)) for story in stories]
    async with asyncio.timeout(120 + rounds):
        while await asyncio.to_thread(cache.metric, "itemfold_cache_feeds") < feeds:
            await asyncio.sleep(0.1)
        await asyncio.to_thread(publish, deployment, stories, rounds, committing_at)
        while len(delays) < rounds * (feeds // 5):
            await asyncio.sleep(0.1)
    for client in clients:
        client.cancel()
    return delays, peak_mib(cache.process.pid)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--feeds", type=int, default=TARGET_FEEDS)
    parser.add_argument("--seconds", type=int, default=30)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with lone_deployment() as deployment:
        delays, memory = uvloop.run(measure(deployment, options.feeds, 10 * options.seconds))
    p99 = statistics.quantiles(delays, n=100, method="inclusive")[98]
    print(f"{options.feeds} feeds, {len(delays):,} events, {memory:.0f} MiB at most in the cache")
    print(f"median {statistics.median(delays):.0f} ms, p99 {p99:.0f} ms")
    print(f"target p99 under {TARGET_MS} ms: {'met' if p99 < TARGET_MS else 'MISSED'}")


if __name__ == "__main__":
    main()
