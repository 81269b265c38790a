"""The consumer loop: one fetch at a time from each broker, for all the partitions that it leads.

A partition's queue holds one answer, still compressed, and is left out of the fetches until that has been taken. So
memory is bounded, and a partition whose records wait holds up no other.

aiokafka's own loop cannot be shared like that. It drops every buffer when a partition is added, stops fetching from a
broker while one partition has records waiting, and names every partition in every request.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.client import AIOKafkaClient

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.fetch_session import FetchSession
from itemfold.kafka.client.internals.consuming import FetchedBatches

RETRY_SECONDS = 0.1
HELD_SECONDS = 0.05
"""How often the other partitions are fetched while one has records waiting."""

_NO_LEADER = -1


class OffsetsGone(ItemfoldError):
    def __init__(self, tps: list[tuple[str, int]]) -> None:
        super().__init__(f"an offset of {tps[0][0]} is out of range")
        self.tps = tps


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    """Wait for an event, which is set anyway when the time is up. It costs far less than a timeout."""
    if not event.is_set():
        timer = asyncio.get_running_loop().call_later(seconds, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()


class Queue:
    """One partition's position, and the records fetched from there. `on_news` is called after each fetch for it."""

    def __init__(self, tp: TopicPartition, position: int, on_news: Callable[["Queue"], None]) -> None:
        self.tp, self.position, self._on_news = tp, position, on_news
        self.end: int | None = None
        self.answered_at: float | None = None
        self.filled_at = 0.0
        self.waiting: FetchedBatches | Exception | None = None

    def put(self, fetched: FetchedBatches | Exception | None) -> None:
        self.waiting, self.filled_at = fetched, time.monotonic()
        self._on_news(self)


class Fetcher:
    """Keeps queues filled, through any outage.

    A broker may keep a fetch that has nothing to return for `wait_ms`. After an answer that reaches the end, the next
    fetch waits for `linger_ms`, so that the broker gathers light traffic into fewer answers.
    """

    def __init__(self, client: AIOKafkaClient, *, committed: bool, wait_ms: int, linger_ms: int) -> None:
        self._client, self._committed, self._wait_ms, self._linger = client, committed, wait_ms, linger_ms / 1000
        self._leaders: dict[Queue, int] = {}
        self._led_by: defaultdict[int, set[Queue]] = defaultdict(set)
        self._hurry: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        client.cluster.add_listener(self._follow_leaders)

    def add(self, queue: Queue) -> None:
        self._client.add_topic(queue.tp.topic)
        self._route(queue)

    def remove(self, queue: Queue) -> None:
        if queue in self._leaders:
            self._led_by[self._leaders.pop(queue)].remove(queue)

    def take(self, queue: Queue, most: int | None) -> list[Any]:
        """Return a queue's next records, or raise its error. After an error it is fetched again from the same place."""
        fetched, queue.waiting = queue.waiting, None
        if isinstance(fetched, Exception):
            raise fetched
        if fetched is None:
            return []
        records, queue.position = fetched.take(most), fetched.next_offset
        if fetched.has_more:
            queue.waiting = fetched
        elif not self._linger or queue.position < (queue.end or 0):
            self._hurry[self._leaders[queue]].set()
        return records

    async def close(self) -> None:
        self._client.cluster.remove_listener(self._follow_leaders)
        for task in (tasks := list(self._tasks.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _follow_leaders(self, _: object) -> None:
        for queue in list(self._leaders):
            self._route(queue)

    def _route(self, queue: Queue) -> None:
        leader = self._client.cluster.leader_for_partition(queue.tp)
        if self._leaders.get(queue) == (node := _NO_LEADER if leader is None else leader):
            return
        self.remove(queue)
        self._leaders[queue] = node
        self._led_by[node].add(queue)
        self._hurry[node].set()
        if node not in self._tasks or self._tasks[node].done():
            self._tasks[node] = asyncio.create_task(self._keep_fetching(node))

    async def _keep_fetching(self, node: int) -> None:
        queues, hurry, session = self._led_by[node], self._hurry[node], FetchSession(committed=self._committed)
        while queues:
            hurry.clear()
            # Only the first partition of an answer may exceed its share, so each must come first in its turn.
            empty = sorted((queue for queue in queues if queue.waiting is None), key=lambda queue: queue.filled_at)
            is_held = len(empty) < len(queues)
            try:
                # A fetch that waited at the broker would keep a held partition waiting for its next records.
                is_sound = not empty or await self._fetch(node, session, empty, 0 if is_held else self._wait_ms)
            except Exception as error:
                is_sound = False
                for queue in () if isinstance(error, errors.KafkaError | OSError) else empty:
                    queue.put(error)
            if not is_sound:
                self._client.force_metadata_update()
                await asyncio.sleep(RETRY_SECONDS)
            elif is_held or any(queue.waiting for queue in empty):
                await wait_at_most(hurry, self._linger or HELD_SECONDS)

    async def _fetch(self, node: int, session: FetchSession, queues: list[Queue], wait_ms: int) -> bool:
        """Fetch into these queues, and return false if any of them has to wait for another leader."""
        if node == _NO_LEADER:
            for queue in queues:
                if queue.tp.topic in self._client.cluster.unauthorized_topics:
                    queue.put(errors.TopicAuthorizationFailedError(queue.tp.topic))
            return False
        asked = {queue.tp: queue for queue in queues}
        offsets = {tp: queue.position for tp, queue in asked.items()}
        has_new = any(queue.end is None for queue in queues)  # Only a full answer is sure to tell it its end.
        response = await self._client.send(node, session.request(offsets, 0 if has_new else wait_ms, full=has_new))
        if not session.accept(response):
            return False
        is_sound = True
        for topic, rows in response.topics:
            for number, code, high_watermark, stable_offset, *_, aborted, data in rows:
                tp = TopicPartition(topic, number)
                if tp not in asked:
                    continue
                queue = asked.pop(tp) if code else asked[tp]
                if queue.waiting or queue.position != offsets[tp] or self._leaders.get(queue) != node:
                    continue  # It has gone, or another broker has begun to fill it.
                if not code:
                    is_new, queue.end = queue.end is None, stable_offset if self._committed else high_watermark
                    batches = FetchedBatches.of(tp, data, aborted, queue.position, committed=self._committed)
                    if batches or is_new:
                        queue.put(batches)
                elif code == errors.OffsetOutOfRangeError.errno:
                    queue.put(OffsetsGone([tp]))
                elif code == errors.TopicAuthorizationFailedError.errno:
                    queue.put(errors.TopicAuthorizationFailedError(topic))
                else:
                    is_sound = False
        now = time.monotonic()
        for queue in asked.values():
            queue.answered_at = now
        return is_sound
