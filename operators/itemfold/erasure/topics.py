"""Kafka's part in an erasure: finding sessions in the topics, asking the operator, and how long records stay."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from contextlib import aclosing, suppress

from itemfold.erasure.epochs import Scopes
from itemfold.erasure.targets import Epochs, Selection
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import open_admin, retry_transient
from itemfold.kafka.client.reading import TopicPartition, open_reader
from itemfold.kafka.connection import Connection
from itemfold.kafka.raw_topic import raw_topic
from itemfold.kafka.scanning import scan
from itemfold.kafka.tailing import follow
from itemfold.kafka.topics import ALL_TOPICS, RAW, STATE
from itemfold.wire.codex import methods
from itemfold.wire.decoding import CachedTopic, Unreadable, decode_event
from itemfold.wire.events import ErasureScope, ResponseMetered, SessionClosed, SessionEvent
from itemfold.wire.jsontext import encode
from itemfold.wire.records import Record

_FOR_EVER_MS = 1000 * 365 * 24 * 3_600_000
Partitions = dict[str, set[int]]
"""Where each session has been seen. A publisher may have put one where it does not hash to."""


def _event(topic: CachedTopic, value: bytes | None) -> SessionEvent | None:
    with suppress(Unreadable):
        return decode_event(topic, value or b"")
    return None


async def find(connection: Connection, wanted: Selection, known: Collection[str]) -> tuple[Partitions, Epochs]:
    """Find the wanted sessions, and the epochs that have the wanted labels.

    It reads all of `items`. It reads the other topics only for sessions that have not been found elsewhere.
    """
    found: Partitions = defaultdict(set)
    epochs: Epochs = defaultdict(set)
    keys = {session.encode(): session for session in wanted.sessions}
    async for (_, partition), record in scan(connection, "items"):
        if record.key in keys:
            found[keys[record.key]].add(partition)
        elif not keys and b'"labels":{"' in (record.value or b""):
            event = _event("items", record.value)
            if event and wanted.has(event.session, getattr(event, "labels", {})):
                found[event.session].add(partition)
                if not isinstance(event, ResponseMetered):
                    epochs[event.session].add(event.epoch)
    for name in ("results", "dead-letters", "identities", "activity", RAW):
        if missing := {*wanted.sessions} - {*found, *known}:
            async for (_, partition), record in scan(connection, name, missing):
                if record.key in keys:
                    found[keys[record.key]].add(partition)
    return found, epochs


def _request(session: str, partition: int, only: ErasureScope | None) -> Record:
    return Record(session, encode({"method": methods.SESSION_ERASED, "params": only or {}}), partition=partition)


def _answers(close: SessionClosed, asked: ErasureScope | None) -> bool:
    """Return whether a close answers this request.

    Another owner's erasure under the same id can be announced at any time.
    """
    return not isinstance(close.only, ErasureScope) or (asked is not None and close.only.labels == asked.labels)


async def erase(connection: Connection, scopes: Scopes, seen: Partitions, seconds: float) -> dict[TopicPartition, int]:
    """Return once the operator has announced each erasure, with the offsets of `items` that follow."""
    items, announced = connection.topic("items"), {}
    async with raw_topic(connection) as topic:
        awaited = {(s, p) for s in scopes for p in {*seen.get(s, ()), topic.partition_of(Record(s, None))}}
        async with open_reader(connection) as reader:
            ends = await reader.ends({(items, partition) for _, partition in awaited})
        await topic.send(_request(session, partition, scopes[session]) for session, partition in sorted(awaited))
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), aclosing(follow(connection, ends)) as polls:
            async for poll in polls:
                for tp, record in [(at, each) for at, records in poll.batch.items() for each in records]:
                    event = _event("items", record.value) if b'"erased"' in (record.value or b"") else None
                    if not isinstance(event, SessionClosed) or (event.session, tp[1]) not in awaited:
                        continue
                    if _answers(event, scopes[event.session]):
                        awaited.remove((event.session, tp[1]))
                        announced[tp] = record.offset + 1
                if not awaited:
                    return announced
    raise ItemfoldError(
        f"the operator has not erased {len({session for session, _ in awaited}):,} of them within {seconds:g} s. "
        "The requests wait in the raw topic. See `itemfold status`, and ask again"
    )


async def lifetimes_ms(connection: Connection) -> dict[str, int | None]:
    """Return how long a record can stay in each topic: its segment has to close first. None where nothing bounds it."""
    async with open_admin(connection) as admin:
        settings = await retry_transient(lambda: admin.settings(list(map(connection.topic, ALL_TOPICS))))
    lifetimes = {}
    for name in ALL_TOPICS:
        own = settings[connection.topic(name)]
        kept = int(own.get("max.compaction.lag.ms" if name == STATE else "retention.ms") or -1)
        longest = kept + int(own.get("segment.ms") or 0)
        removes = name == STATE or "delete" in own.get("cleanup.policy", "delete")
        lifetimes[connection.topic(name)] = longest if removes and kept >= 0 and longest < _FOR_EVER_MS else None
    return lifetimes
