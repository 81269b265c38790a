"""Reads the output topics as typed events, from offsets that the caller keeps."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import UNSET

from itemfold.blobs.store import Blobs
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.reading import OffsetsGone, TopicPartition, open_reader
from itemfold.kafka.connection import Connection
from itemfold.kafka.tailing import Poll, follow
from itemfold.kafka.topics import find_topics
from itemfold.wire.decoding import Unreadable, decode_any
from itemfold.wire.events import CLOSED_METHOD, OUTPUT_TOPICS, BarrierReached, Event, TimelineCompacted, Topic

log = logging.getLogger("itemfold")
_CONTENT = ("item", "params", "reply", "lines")
"""The fields that can refer to blobs."""


@dataclass
class Batch:
    """Events, and the offsets to store in one transaction with their effects.

    - `events`: The events, in order within each partition.
    - `offsets`: Where to go on in every partition. Pass this to `consume` at the next start.
    - `lag`: How many offsets are still to be read.
    - `is_current`: True once all that the topics had at the start has been read.
    - `unreadable`: How many records were logged and skipped, because they were not events.
    - `size`: The events' bytes, without their blobs.
    """

    events: list[Event]
    offsets: dict[str, int]
    lag: int
    is_current: bool
    unreadable: int = 0
    size: int = 0


class EventsLost(ItemfoldError):
    """Retention has removed events that the consumer had not read."""

    def __init__(self, tp: TopicPartition, advice: str = "Pass accept_gap=True once to go on") -> None:
        self.partition = tp
        super().__init__(
            f"events left {tp[0]}/{tp[1]} before they were read, so usage or an erasure may be missing. {advice}"
        )


async def consume(
    connection: Connection,
    offsets: Mapping[str, int] | Callable[[str], int | None] | None = None,
    *,
    topics: Sequence[Topic] = ("items",),
    methods: Collection[str] | None = None,
    blobs: str | Path | None = None,
    share: tuple[int, int] = (0, 1),
    once: bool = False,
    accept_gap: bool = False,
    idle_seconds: float | None = None,
) -> AsyncGenerator[Batch, None]:
    """Yield batches of committed events. Once it has started, it waits out any outage of Kafka.

    It needs Read on the topics, and no consumer group. It leaves out `barrier.reached`. A topic that was deleted and
    made again is read from its start. Raises EventsLost, or ItemfoldError if Kafka refuses or the blob store cannot be
    read.

    - `offsets`: The `offsets` of the last batch that you stored, or a function that returns the offset for a key. By
      default, reading starts at the oldest events.
    - `topics`: Any of the five output topics. Each is read independently of the others.
    - `methods`: The methods of `activity` that you want. By default, all. A session's close always comes.
    - `blobs`: The taps' blob store, from which long strings are put back. `event.blobs` stays true if you give none, or
      if a blob is gone, as after an erasure.
    - `share`: With `(i, n)`, n consumers divide the partitions between them, and this is number i, from 0.
    - `once`: End when all that the topics had at the start has been read.
    - `accept_gap`: Start at the oldest event, and raise no EventsLost, if a stored offset has left the topic.
    - `idle_seconds`: Yield an empty batch after this long without a batch, even during an outage.
    """
    if not topics or not set(topics) <= set(OUTPUT_TOPICS):
        raise ItemfoldError(f"topics is a list of some of {', '.join(OUTPUT_TOPICS)}")
    if not 0 <= share[0] < share[1]:
        raise ItemfoldError("share is (i, n), with i from 0 to n - 1")
    store, is_wanted = Blobs(blobs) if blobs else None, method_filter(methods)
    names = {connection.topic(name): name for name in topics}
    keys = {tp: key for tp, key in (await offset_keys(connection, *topics)).items() if tp[1] % share[1] == share[0]}
    stored = offsets if callable(offsets) else (offsets or {}).get
    starts = await _first_offsets(connection, {tp: stored(key) for tp, key in keys.items()}, accept_gap)
    told, told_at = (starts, False), time.monotonic()
    async with aclosing(follow(connection, starts)) as polls:
        try:
            async for poll in polls:
                is_idle = idle_seconds is not None and time.monotonic() - told_at >= idle_seconds
                if is_idle or told != (poll.offsets, poll.is_current):
                    batch = _decoded(poll, keys, names, is_wanted)
                    if store:
                        await asyncio.to_thread(_resolve, batch.events, store)
                    yield batch
                    told, told_at = (poll.offsets, poll.is_current), time.monotonic()
                if once and poll.is_current:
                    return
        except OffsetsGone as gone:
            raise EventsLost(gone.tps[0]) from None


def decode(topic: Topic, value: bytes, blobs: str | Path | None = None) -> Event:
    """Decode a line that `fold` wrote, or a value from your own `read_committed` client. Raises Unreadable."""
    event = decode_any(topic, value)
    if blobs and _with_references(event):
        _resolve([event], Blobs(blobs))
    return event


def method_filter(methods: Collection[str] | None) -> Callable[[bytes], object]:
    """Return a test of undecoded `activity`, which is mostly fragments. A close passes, as it may be an erasure."""
    if methods is None:
        return lambda _: True
    return re.compile(rf'"method": ?"(?:{"|".join(map(re.escape, [*methods, CLOSED_METHOD]))})"'.encode()).search


async def offset_keys(connection: Connection, *names: str) -> dict[TopicPartition, str]:
    """Return the name under which each partition's offset is kept. A topic that is made again has another."""
    found = await find_topics(connection, *names)
    return {(topic, n): f"{info.id}/{n}" for topic, info in found.items() for n in range(info.partitions)}


async def _first_offsets(
    connection: Connection, stored: dict[TopicPartition, int | None], accept_gap: bool
) -> dict[TopicPartition, int]:
    async with open_reader(connection) as reader:
        oldest = await reader.starts(stored)
    for tp, offset in stored.items():
        if offset is not None and offset < oldest[tp] and not accept_gap:
            raise EventsLost(tp)
    return {tp: max(offset or 0, oldest[tp]) for tp, offset in stored.items()}


def _decoded(
    poll: Poll, keys: dict[TopicPartition, str], names: dict[str, Topic], is_wanted: Callable[[bytes], object]
) -> Batch:
    lag = sum(max(end - poll.offsets[tp], 0) for tp, end in poll.ends.items())
    batch = Batch([], {keys[tp]: offset for tp, offset in poll.offsets.items()}, lag, poll.is_current)
    for (topic, partition), records in poll.batch.items():
        for record in records:
            if names[topic] == "activity" and not is_wanted(record.value or b""):
                continue
            try:
                event = decode_any(names[topic], record.value or b"")
            except Unreadable:
                log.warning("unreadable event at offset %d of %s/%d", record.offset, topic, partition)
                batch.unreadable += 1
                continue
            if not isinstance(event, BarrierReached):  # It is for a tap, and belongs to no session.
                batch.events.append(event)
                batch.size += len(record.value or b"")
    return batch


def _with_references(event: Event) -> list[Any]:
    parts = (event.items or ()) if isinstance(event, TimelineCompacted) else [event]
    return [part for part in parts if getattr(part, "blobs", False)]


def _resolve(events: list[Event], store: Blobs) -> None:
    """Put long strings in place of their references. `blobs` stays true where one is gone, as after an erasure."""
    for event in events:
        session = event.session or ""
        for part in _with_references(event):
            name, missing = next(name for name in _CONTENT if hasattr(part, name)), list[int]()
            try:
                content = store.resolve(session, getattr(part, name), partial(missing.append, 1), strict=True)
            except OSError as error:
                raise ItemfoldError(f"cannot read the blobs: {error}") from None
            setattr(part, name, content)
            part.blobs = True if missing else UNSET
            if missing:
                log.warning("a blob is missing: its session has been erased, or `blobs` is not the taps' store")
