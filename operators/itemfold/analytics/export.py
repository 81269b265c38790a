"""Feeding the tables or the traces from Kafka, and the tables from the output of `fold`."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Protocol, cast

from itemfold.analytics import refolding
from itemfold.analytics.batch import ExportOptions
from itemfold.analytics.folded import read_sessions
from itemfold.analytics.warehouse import Warehouse
from itemfold.consumer.reading import Batch, EventsLost, consume, method_filter
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.observe.metrics import ExportMetrics
from itemfold.wire.codex import methods
from itemfold.wire.decoding import CachedTopic, Unreadable, decode_event
from itemfold.wire.events import SessionEvent

BATCH_EVENTS, BATCH_BYTES = 100_000, 64 * 1024 * 1024
METHODS = (methods.ITEM_STARTED, methods.ITEM_COMPLETED, methods.THREAD_NAMED)
_has_wanted_method = method_filter(METHODS)
Lines = Iterator[tuple[int, bytes]]


class Sink(Protocol):
    """Where an export stores what the events give, together with their offsets."""

    methods: Collection[str]
    """The methods of `activity` that it needs."""

    def offset(self, source: str) -> int | None: ...

    def commit(self, events: list[SessionEvent], offsets: dict[str, int]) -> None: ...


class TableSink:
    methods: Collection[str] = METHODS

    def __init__(self, warehouse: Warehouse, options: ExportOptions) -> None:
        self._warehouse, self._options = warehouse, options
        warehouse.tidy()

    def offset(self, source: str) -> int | None:
        return self._warehouse.offset(source)

    def commit(self, events: list[SessionEvent], offsets: dict[str, int]) -> None:
        self._warehouse.commit(events, offsets, self._options)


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
            try:
                yield decode_event(cast(CachedTopic, path.stem), line)
            except Unreadable as error:
                raise ItemfoldError(
                    f"{path}:{number} is not an event of `{path.stem}`: {error}. Run `itemfold fold` again"
                ) from None


def _export_file(warehouse: Warehouse, options: ExportOptions, path: Path, source: str, lines: Lines) -> int:
    """Export a file's new lines, and return how many events they held.

    A file is known by its digest, and its offsets are line numbers.
    """
    events, size, count = list[SessionEvent](), 0, 0
    done = number = warehouse.offset(source) or 0
    for number, line in (each for each in lines if each[0] > done):
        for event in _events(path, iter([(number, line)])):
            events.append(event)
            size, count = size + len(line), count + 1
        if _is_full(events, size):
            warehouse.commit(events, {source: number}, options)
            events, size = [], 0
    if number > done:
        warehouse.commit(events, {source: number}, options)
    return count


class Exporter:
    """Feeds a sink from Kafka, and commits it on an interval."""

    def __init__(
        self,
        connection: Connection,
        sink: Sink,
        metrics: ExportMetrics,
        deliver: Callable[[int, bool], None] | None = None,
    ) -> None:
        """Once it has caught up, each commit is followed by `deliver(lag, is_last)`, in a thread."""
        self._connection, self._sink, self._metrics, self._deliver = connection, sink, metrics, deliver
        self.problem: str | None = "catching up with Kafka"

    async def run(self, seconds: float, stop: asyncio.Event, *, once: bool, accept_gap: bool) -> None:
        batches = consume(
            self._connection,
            self._sink.offset,
            topics=("items", "activity"),
            methods=self._sink.methods,
            accept_gap=accept_gap,
            idle_seconds=0,
        )
        try:
            async with aclosing(batches):
                await self._feed(batches, seconds, stop, once)
        except EventsLost as lost:
            raise EventsLost(lost.partition, "Run once with --accept-gap to go on") from None

    async def _feed(self, batches: AsyncIterator[Batch], seconds: float, stop: asyncio.Event, once: bool) -> None:
        events, size, due_at = list[SessionEvent](), 0, time.monotonic() + seconds
        committed: dict[str, int] = {}
        async for batch in batches:
            committed = committed or {key: self._sink.offset(key) or 0 for key in batch.offsets}
            events += cast(list[SessionEvent], batch.events)
            size += batch.size
            self._metrics.unreadable_events.inc(batch.unreadable)
            is_last = stop.is_set() or (once and batch.is_current)
            if is_last or _is_full(events, size) or time.monotonic() >= due_at:
                due_at = time.monotonic() + seconds
                if batch.offsets != committed:
                    with self._metrics.commit_duration.time():
                        await asyncio.to_thread(self._sink.commit, events, batch.offsets)
                    self._metrics.events.inc(len(events))
                    events, size, committed = [], 0, batch.offsets
                # A backlog may end with an erasure, and what has been delivered cannot be taken back.
                if self._deliver and batch.is_current and not stop.is_set():
                    await asyncio.to_thread(self._deliver, batch.lag, is_last)
                    due_at = time.monotonic() + seconds
            self._metrics.lag.set(batch.lag + sum(batch.offsets.values()) - sum(committed.values()))
            self.problem = None if batch.is_current else self.problem
            if is_last:
                return


def _is_full(events: list[SessionEvent], size: int) -> bool:
    return len(events) >= BATCH_EVENTS or size >= BATCH_BYTES
