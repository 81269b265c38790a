"""Feeding the tables, from Kafka or from the output of `fold`."""

import asyncio
import hashlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import cast

from itemfold.analytics import refolding
from itemfold.analytics.batch import ExportOptions
from itemfold.analytics.folded import read_sessions
from itemfold.analytics.warehouse import Warehouse
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import open_admin, retry_transient
from itemfold.kafka.client.reading import OffsetsGone, TopicPartition, open_reader
from itemfold.kafka.connection import Connection
from itemfold.kafka.tailing import follow
from itemfold.kafka.topics import require_topics
from itemfold.observe.logs import log
from itemfold.observe.metrics import ExportMetrics
from itemfold.wire.codex import methods
from itemfold.wire.decoding import CachedTopic, Unreadable, decode_event
from itemfold.wire.events import SessionEvent

BATCH_EVENTS, BATCH_BYTES = 100_000, 64 * 1024 * 1024
_METHODS = "|".join((methods.ITEM_STARTED, methods.ITEM_COMPLETED, methods.SESSION_CLOSED))
_has_wanted_method = re.compile(rf'"method": ?"(?:{_METHODS})"'.encode()).search
"""Most of `activity` is fragments, which are not worth decoding."""
Lines = Iterator[tuple[int, bytes]]


class PendingEvents:
    """Holds the events that have been read since the last commit."""

    def __init__(self, warehouse: Warehouse, options: ExportOptions) -> None:
        self._warehouse, self._options = warehouse, options
        self.events: list[SessionEvent] = []
        self._bytes = 0

    def add(self, value: bytes, *, is_activity: bool) -> None:
        """Decode an event and keep it, if the tables need it. Raises Unreadable."""
        if not is_activity or _has_wanted_method(value):
            self.events.append(decode_event("activity" if is_activity else "items", value))
            self._bytes += len(value)

    @property
    def is_full(self) -> bool:
        return len(self.events) >= BATCH_EVENTS or self._bytes >= BATCH_BYTES

    def commit(self, offsets: dict[str, int]) -> int:
        events, self.events, self._bytes = self.events, [], 0
        self._warehouse.commit(events, offsets, self._options)
        return len(events)


def export_folder(warehouse: Warehouse, options: ExportOptions, folder: Path, read: Callable[[Path], Lines]) -> int:
    """Export the output of `fold`, and return how many events were new."""
    paths = [path for name in ("activity", "items", "identities") if (path := folder / f"{name}.jsonl").exists()]
    stored = [(row["session"], row["epoch"]) for row in warehouse.tables["sessions"].rows()]
    names = {session for session, _ in stored}
    events = (event for path in paths if names for event in _events(path, read(path)) if event.session in names)
    folded = read_sessions(events, options.mask)

    def rewrite(sessions: set[str], change: refolding.Change, order: tuple[str, ...]) -> None:
        warehouse.rewrite(sessions, lambda buffers, session: change(buffers, session, folded[session]), order)

    again = {session for session, epoch in stored if session in folded and epoch in folded[session].ids}
    options = options._replace(
        other_folds={epoch for name, epoch in stored if name in folded and epoch not in folded[name].ids}
    )
    sources = {path: _digest(path) for path in paths if path.stem != "identities"}
    # A file that was exported before is not read again, and so replaces nothing.
    if warehouse.offset(sources[folder / "items.jsonl"]) is None:
        rewrite(again, refolding.set_aside, refolding.SET_ASIDE_ORDER)
    count = sum(_export_file(warehouse, options, path, source, read(path)) for path, source in sources.items())
    epochs = warehouse.tables["sessions"].rows({"session": folded})
    doubled = {row["session"] for row in epochs if row["epoch"] not in folded[row["session"]].ids}
    rewrite(doubled, refolding.merge, refolding.MERGE_ORDER)
    warehouse.tidy()
    return count


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _events(path: Path, lines: Lines) -> Iterator[SessionEvent]:
    for number, line in lines:
        if path.stem != "activity" or _has_wanted_method(line):
            with _naming_line(path, number):
                yield decode_event(cast(CachedTopic, path.stem), line)


@contextmanager
def _naming_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise ItemfoldError(f"{path}:{number} is not an event of `{path.stem}`: {error}") from None


def _export_file(warehouse: Warehouse, options: ExportOptions, path: Path, source: str, lines: Lines) -> int:
    """Export a file's new lines, and return how many events they held.

    A file is known by its digest, and its offsets are line numbers.
    """
    pending, count = PendingEvents(warehouse, options), 0
    done = number = warehouse.offset(source) or 0
    for number, line in (each for each in lines if each[0] > done):
        with _naming_line(path, number):
            pending.add(line, is_activity=path.stem == "activity")
        count += pending.commit({source: number}) if pending.is_full else 0
    return count + (pending.commit({source: number}) if number > done else 0)


async def sources_of(connection: Connection, *names: str) -> dict[TopicPartition, str]:
    """Return the name under which each partition's offset is kept. A topic that is made again has another."""
    topics = list(map(connection.topic, names))
    async with open_admin(connection) as admin:
        await retry_transient(lambda: require_topics(admin, topics))
        described = await retry_transient(lambda: admin.describe_existing(topics))
    return {(topic, n): f"{described[topic].id}/{n}" for topic in topics for n in range(described[topic].partitions)}


class Exporter:
    def __init__(
        self, connection: Connection, warehouse: Warehouse, options: ExportOptions, metrics: ExportMetrics
    ) -> None:
        self._connection, self._warehouse, self._metrics = connection, warehouse, metrics
        self._pending = PendingEvents(warehouse, options)
        self.problem: str | None = "catching up with Kafka"

    async def run(self, seconds: float, stop: asyncio.Event, *, once: bool, accept_gap: bool) -> None:
        sources = await sources_of(self._connection, "items", "activity")
        committed, due_at = await self._first_offsets(sources, accept_gap), time.monotonic() + seconds
        async with aclosing(follow(self._connection, committed)) as polls:
            try:
                async for poll in polls:
                    for tp, records in poll.batch.items():
                        for record in records:
                            self._add(tp, record.offset, record.value or b"")
                    is_last = stop.is_set() or (once and poll.is_current)
                    if poll.offsets != committed and (is_last or self._pending.is_full or time.monotonic() >= due_at):
                        due_at, committed = time.monotonic() + seconds, poll.offsets
                        await self._commit({sources[tp]: offset for tp, offset in committed.items()})
                    self._metrics.lag.set(sum(max(end - committed[tp], 0) for tp, end in poll.ends.items()))
                    self.problem = None if poll.is_current else self.problem
                    if is_last:
                        return
            except OffsetsGone as gone:
                raise _gap(gone.tps[0]) from None

    async def _first_offsets(self, sources: dict[TopicPartition, str], accept_gap: bool) -> dict[TopicPartition, int]:
        await asyncio.to_thread(self._warehouse.tidy)
        async with open_reader(self._connection) as reader:
            offsets = await reader.starts(sources)
        for tp, source in sources.items():
            if (stored := self._warehouse.offset(source)) is not None:
                if stored < offsets[tp] and not accept_gap:
                    raise _gap(tp)
                offsets[tp] = max(stored, offsets[tp])
        return offsets

    def _add(self, tp: TopicPartition, offset: int, value: bytes) -> None:
        try:
            self._pending.add(value, is_activity=tp[0].endswith("activity"))
        except Unreadable:
            log.warning("unreadable event", topic=tp[0], partition=tp[1], offset=offset)
            self._metrics.unreadable_events.inc()

    async def _commit(self, offsets: dict[str, int]) -> None:
        with self._metrics.commit_duration.time():
            self._metrics.events.inc(await asyncio.to_thread(self._pending.commit, offsets))


def _gap(tp: TopicPartition) -> ItemfoldError:
    return ItemfoldError(
        f"events left {tp[0]}/{tp[1]} before they were exported, so usage or an erasure may be missing. "
        "Run once with --accept-gap to go on"
    )
