"""Sending what a home's rollouts have gained.

A family that is in use keeps its reader, so only its new lines are read. Any other is read from the start, and what its
saved position covers is left out. The operator drops whatever a crash sends twice.
"""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from watchfiles import awatch

from itemfold.capture.files import read_records
from itemfold.capture.lines import FileRewritten
from itemfold.capture.owners import Owner, OwnerError
from itemfold.capture.rollouts.chunking import FamilyChunker
from itemfold.capture.rollouts.copies import distinct_copies
from itemfold.capture.rollouts.families import Family, OwnerOptions, as_record, aside_record, name_records
from itemfold.capture.rollouts.files import (
    FOLDERS,
    Rollout,
    find_rollouts,
    home_of,
    is_rollout_name,
    open_rollout,
    thread_named_by,
)
from itemfold.capture.rollouts.reader import Report, RolloutReader
from itemfold.capture.watching.ledger import Ledger, Progress
from itemfold.kafka.client.failures import is_outage
from itemfold.kafka.client.retrying import Retries
from itemfold.kafka.raw_topic import RawTopic
from itemfold.wire.positions import BACKFILL_CONNECTION
from itemfold.wire.records import Record

log = logging.getLogger("itemfold")

TICK_MS = 500
RESCAN_SECONDS = 600
"""For what the system did not report, as on a network file system."""
QUIET_SECONDS = 600
TRUST_SECONDS = 24 * 3600
"""After this long a family with news is sent whole again, since its session may have expired."""
MOST_IN_MEMORY = 256
FAMILIES_AT_ONCE = 100
RETRY_SECONDS = 2

Send = Callable[[RawTopic, Iterable[Record]], Awaitable[None]]
Files = dict[Path, os.stat_result]


@dataclass
class _OpenFamily:
    owner: Owner
    reader: RolloutReader
    progress: Progress
    files: Files
    connection: str
    """New for each reader, so that a sequence never stands for two different lines."""
    sequence: int = 0
    chunker: FamilyChunker = field(default_factory=FamilyChunker)
    name: bytes | None = None

    def records(self, rollouts: list[Rollout], limit: int, *, finish: bool) -> Iterator[Record]:
        """Yield the next batch. Each record names the one before it, so that the operator sees a missing one."""
        progress = self.progress
        for message in self.reader.read(finish=finish):
            record = as_record(message, self.owner, limit)
            if record.sequence is None:
                record.connection, record.sequence = self.connection, self.sequence
                record.previous = progress.last_record.removesuffix(f"@{self.connection}")
                progress.last_record, progress.sent_at = f"{self.sequence}@{self.connection}", time.time()
                self.sequence += 1
            self.chunker.content.note(message.method, record.value or b"")
            yield record
        for rollout, chunk in self.chunker.chunks(rollouts, progress.logs, finish=finish):
            progress.logs[rollout.header.id] = chunk.last.digest
            yield aside_record(rollout, chunk.value, self.owner)
        for record in name_records(rollouts[0], self.owner):
            if record.value != self.name:
                self.name = record.value
                yield record
        progress.position, progress.is_whole = self.reader.position, finish or self.reader.is_between_turns


class Watch:
    def __init__(self, home: Path, state: Path, options: OwnerOptions, limit: int) -> None:
        self._home, self._options, self._limit = home.resolve(), options, limit
        self._ledger = Ledger(state, self._home)
        self._open: dict[str, _OpenFamily] = {}
        self._report = Report()

    async def run(
        self, open_topic: Callable[[], AbstractAsyncContextManager[RawTopic]], send: Send, stop: asyncio.Event
    ) -> None:
        """Publish until stopped. It waits out a Kafka or a blob store that is away, as the files lose nothing."""
        with closing(self._ledger):
            async for attempt in Retries(self._should_start_again, RETRY_SECONDS):
                if stop.is_set():
                    return
                with attempt:
                    async with open_topic() as topic, aclosing(changes(self._home, stop)) as ticks:
                        log.info("following %s", self._home)
                        async for paths in ticks:
                            await self._publish(topic, send, paths, stop)

    def _should_start_again(self, error: Exception) -> bool:
        if is_expected := is_outage(error):
            log.warning("starting again: %s", error)
            self._open.clear()
        return is_expected

    async def _publish(self, topic: RawTopic, send: Send, paths: list[Path], stop: asyncio.Event) -> None:
        with self._ledger.database:
            threads = [thread for path in paths if (thread := self._thread_with_news(path))]
        # Not every system reports a write to a file that stays open, so those in use are looked at each time.
        roots = iter(dict.fromkeys([*self._open, *map(self._ledger.root_of, threads)]))
        while not stop.is_set() and (some := list(islice(roots, FAMILIES_AT_ONCE))):
            with self._ledger.database:
                await send(topic, (record for root in some for record in self._news(root)))

    def _thread_with_news(self, path: Path) -> str | None:
        with suppress(FileNotFoundError):
            if self._ledger.is_published(path, stat := path.stat()):
                return None
            if rollout := open_rollout(path, self._limit):
                self._ledger.add(path, rollout.header.id, rollout.header.parent)
                return rollout.header.id
            if not _is_in_use({path: stat}):  # Until then, its first line may be half written.
                self._ledger.add(path, thread := thread_named_by(path.name) or path.name, None)
                return thread
        return None

    def _news(self, root: str) -> Iterator[Record]:
        files, known = self._files_of(root), self._open.get(root)
        if known and _is_in_use(files) and _versions(files) == _versions(known.files):
            return
        try:
            yield from self._read(root, files, self._open.pop(root, None))
        except (FileRewritten, FileNotFoundError):
            with suppress(FileRewritten, FileNotFoundError):  # It is still changing, and so is reported again.
                yield from self._read(root, self._files_of(root), None)
        except OwnerError as error:
            log.error("%s", error)
        while self._report.bad_files:
            log.error("%s", self._report.bad_files.pop(0))

    def _files_of(self, root: str) -> Files:
        files = {}
        for path in self._ledger.family(root):
            with suppress(FileNotFoundError):
                files[path] = path.stat()
        return files

    def _read(self, root: str, files: Files, known: _OpenFamily | None) -> Iterator[Record]:
        opened = {path: open_rollout(path, self._limit) for path in files}
        family = Family(sorted(filter(None, opened.values()), key=lambda rollout: rollout.key))
        # The family stays with its first thread's owner, even if that thread's file has gone.
        homes = dict.fromkeys(filter(None, map(home_of, files)))
        owner = self._options.owner_of([root, *family.threads], self._ledger.parent_of(root), homes)
        by_backfill = [path for path in files if not (opened[path] or self._ledger.is_published(path, files[path]))]
        is_whole = True
        if distinct_copies(family.rollouts)[1]:
            by_backfill = list(files)
        elif family.rollouts and (known := self._reader_for(root, family, owner, known)):
            stays_open = _is_in_use(files) and len(self._open) < MOST_IN_MEMORY
            yield from known.records(distinct_copies(family.rollouts)[0], self._limit, finish=not stays_open)
            self._ledger.save(root, owner, known.progress)
            known.files, is_whole = files, known.progress.is_whole
            if stays_open:
                self._open[root] = known
        yield from read_records(
            by_backfill, owner.session, self._limit, labels=owner.labels, report=self._report, chunks=True
        )
        if is_whole:
            self._ledger.note_published(files)

    def _reader_for(self, root: str, family: Family, owner: Owner, known: _OpenFamily | None) -> _OpenFamily | None:
        """Go on with the open reader, or from the saved position. Return None if old files were only moved."""
        has_copies = len({rollout.key for rollout in family.rollouts}) < len(family.rollouts)
        if known and known.owner == owner and not has_copies:
            for rollout in family.rollouts:
                known.reader.add(rollout)
            return known
        progress = self._ledger.progress(root, owner)
        if time.time() - progress.sent_at > TRUST_SECONDS:
            news = RolloutReader(family.rollouts, position=progress.position, report=Report()).read(finish=True)
            if progress.is_whole and all(message.is_provisional for message in news):
                return None
            progress = Progress()
        reader = RolloutReader(family.rollouts, position=progress.position, report=self._report)
        return _OpenFamily(owner, reader, progress, {}, f"{BACKFILL_CONNECTION}{root}/{uuid.uuid4().hex[:12]}")


def _is_in_use(files: Files) -> bool:
    return any(path.suffix != ".zst" and time.time() - stat.st_mtime < QUIET_SECONDS for path, stat in files.items())


def _versions(files: Files) -> dict[Path, tuple[int, int]]:
    return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in files.items()}


def _rollouts(places: Iterable[Path]) -> list[Path]:
    found = (file for place in places for file in (find_rollouts(place) if place.is_dir() else [place]))
    return sorted({file for file in found if is_rollout_name(file.name)})


def _roots(home: Path) -> list[Path]:
    """Name the folders to watch. A home also has logs, databases and whole working trees."""
    return [home / name for name in FOLDERS if (home / name).is_dir()] or [home]


async def changes(home: Path, stop: asyncio.Event) -> AsyncGenerator[list[Path], None]:
    """Yield every rollout, and then those that have changed, at least once a tick."""
    while not stop.is_set():
        roots, rescan_at = _roots(home), 0.0
        options = {"debounce": 200, "step": 20, "rust_timeout": TICK_MS}
        watching = awatch(*roots, watch_filter=None, stop_event=stop, yield_on_timeout=True, **options)  # type: ignore[arg-type]
        async with aclosing(watching):
            async for events in watching:
                if is_due := time.monotonic() >= rescan_at:
                    rescan_at = time.monotonic() + RESCAN_SECONDS
                yield _rollouts(roots if is_due else (Path(name) for _, name in events))
                if _roots(home) != roots:
                    break
