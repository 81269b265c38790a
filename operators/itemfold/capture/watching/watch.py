"""Sending what a home's rollouts have gained.

The records are those of a backfill, with its sequences, so whatever is sent twice after a crash is dropped. A family
that is in use stays in memory, and only its new lines are read. One that has gone quiet is finished by a backfill.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, closing, suppress
from itertools import islice
from pathlib import Path

from itemfold.capture.files import LINE_HEADROOM, file_lines, open_binary, plain_size, read_records
from itemfold.capture.homes import home_around, thread_named_by
from itemfold.capture.owners import OwnerError
from itemfold.capture.rollouts.entries import Header, read_header
from itemfold.capture.rollouts.families import Report
from itemfold.capture.rollouts.owners import OwnerOptions
from itemfold.capture.rollouts.translation import AnotherRollout
from itemfold.capture.watching.changes import changes
from itemfold.capture.watching.family import GrowingFamily
from itemfold.capture.watching.ledger import Ledger
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.failures import KafkaError, is_fatal
from itemfold.kafka.connection import Unreachable
from itemfold.kafka.raw_topic import RawTopic
from itemfold.wire.records import NO_PREVIOUS, Record

log = logging.getLogger("itemfold")

QUIET_SECONDS = 600
MOST_IN_MEMORY = 256
FAMILIES_AT_ONCE = 100
RETRY_SECONDS = 2

Send = Callable[[RawTopic, Iterable[Record]], Awaitable[None]]


class Watch:
    def __init__(self, home: Path, state: Path, options: OwnerOptions, limit: int) -> None:
        self._home, self._options, self._limit = home.resolve(), options, limit
        self._ledger = Ledger(state, self._home)
        self._growing: dict[str, GrowingFamily] = {}

    async def run(
        self, open_topic: Callable[[], AbstractAsyncContextManager[RawTopic]], send: Send, stop: asyncio.Event
    ) -> None:
        """Until stopped. It waits out a Kafka or a blob store that is away: the files lose nothing meanwhile."""
        with closing(self._ledger):
            while not stop.is_set():
                try:
                    async with open_topic() as topic, aclosing(changes(self._home, stop)) as ticks:
                        log.info("following %s", self._home)
                        async for paths in ticks:
                            await self._publish(topic, send, paths, stop)
                except (Unreachable, KafkaError, OSError) as error:
                    if is_fatal(error):
                        raise ItemfoldError(f"Kafka refused: {error}") from None
                    log.warning("starting again: %s", error)
                    self._growing.clear()
                    await asyncio.sleep(RETRY_SECONDS)

    async def _publish(self, topic: RawTopic, send: Send, paths: list[Path], stop: asyncio.Event) -> None:
        with self._ledger.database:
            threads = [thread for path in paths if (thread := self._thread_with_news(path))]
        # Not every system reports a write to a file that stays open, so those in use are looked at each time.
        roots = iter(dict.fromkeys([*self._growing, *map(self._ledger.root_of, threads)]))
        while not stop.is_set() and (some := list(islice(roots, FAMILIES_AT_ONCE))):
            with self._ledger.database:
                await send(topic, (record for root in some for record in self._unsent(self._read(root))))

    def _thread_with_news(self, path: Path) -> str | None:
        with suppress(FileNotFoundError):
            size, known = path.stat().st_size, self._ledger.known(path)
            if known is None:
                header = self._header(path)
                if header is None and self._is_recent([path]):  # Its first line may be half written.
                    return None
                thread = header.id if header else thread_named_by(path.name) or path.name
                self._ledger.add(path, thread, header.parent if header else None)
                return thread
            was_at, thread, published = known
            if path.suffix == ".zst" and was_at.suffix != ".zst":
                if was_at.exists():  # Codex appends only to the plain copy.
                    return None
                published = size if plain_size(path) == published else None
            if was_at != path:
                self._ledger.update(path, published)
            return None if published == size else thread
        return None

    def _header(self, path: Path) -> Header | None:
        first = next(file_lines(path, open_binary, self._limit + LINE_HEADROOM), None)
        return read_header(first[1]) if first else None

    @staticmethod
    def _is_recent(paths: Iterable[Path]) -> bool:
        return any(path.suffix != ".zst" and time.time() - path.stat().st_mtime < QUIET_SECONDS for path in paths)

    def _read(self, root: str) -> Iterator[Record]:
        files = {now: thread for path, thread in self._ledger.family(root).items() if (now := self._find(path))}
        family, home = self._growing.pop(root, None), next(map(home_around, files), None)
        try:
            owner = self._options.owner_of(dict.fromkeys([root, *files.values()]), self._ledger.parent_of(root), home)
        except OwnerError as error:
            log.error("%s", error)
            return
        try:
            sizes = {path: path.stat().st_size for path in files}
            if self._is_recent(files) and len(self._growing) < MOST_IN_MEMORY:
                if not (family and family.owner == owner and all(map(family.can_follow, files))):
                    family = GrowingFamily(owner, self._limit)
                new = [(self._header(path), path) for path in files if not family.has(path)]
                if all(header for header, _ in new):
                    yield from family.read([(header, path) for header, path in new if header])
                    self._growing[root] = family
                    self._note_published(sizes, is_whole=family.is_between_turns)
                    return
        except (FileNotFoundError, AnotherRollout):  # It is being moved, or needs the backfill's report.
            sizes = {path: path.stat().st_size for path in files if path.exists()}
        if any((known := self._ledger.known(path)) and known[2] != size for path, size in sizes.items()):
            yield from read_records(sizes, owner.session, self._limit, labels=owner.labels, report=(report := Report()))
            for message in report.bad_files:
                log.error("%s", message)
            self._note_published(sizes, is_whole=True)

    def _find(self, path: Path) -> Path | None:
        """It may have been compressed since the last look."""
        return next((each for each in (path, path.with_name(f"{path.name}.zst")) if each.exists()), None)

    def _note_published(self, sizes: dict[Path, int], *, is_whole: bool) -> None:
        for path, size in sizes.items():
            if (known := self._ledger.known(path)) and known[2] != (published := size if is_whole else None):
                self._ledger.update(path, published)

    def _unsent(self, records: Iterator[Record]) -> Iterator[Record]:
        """A record with no sequence goes if the one before it does, or was the last that went."""
        unsent: dict[str, int] = {}
        reached: dict[str, int] = {}
        for record in records:
            connection = f"{record.connection} {record.session}"  # A family that gains an owner is sent whole.
            if connection not in unsent:
                unsent[connection] = self._ledger.next_to_send(connection)
            if record.sequence is not None:
                reached[connection] = record.sequence + 1
                record.previous = str(record.sequence - 1) if record.sequence else NO_PREVIOUS
            if reached.get(connection, unsent[connection]) >= unsent[connection] + (record.sequence is not None):
                yield record
        self._ledger.note_sent({name: n for name, n in reached.items() if n > unsent[name]})
