"""Keeps the index in step with the database.

Triggers on `epochs` queue each conversation that changes, whatever changes it. The queue is in memory only: at a start,
each conversation's version is compared with the index's. A conversation is indexed whole, so one that keeps changing
waits for a while, or for a search. What has been erased leaves the index without waiting for any of that.
"""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import islice
from typing import Any

from itemfold.blobs.store import Blobs
from itemfold.cache.database import Result, file_of, snapshot
from itemfold.cache.lag import wait_for_event
from itemfold.cache.scope import Scope, labels_of
from itemfold.cache.search.finding import Search
from itemfold.cache.search.index import Document, EpochText, SearchIndex
from itemfold.cache.search.passages import read_passages
from itemfold.cache.transcript.heading import first_prompt, thread_name
from itemfold.observe.logs import log
from itemfold.wire.jsontext import encode

DELAY_SECONDS = 30
BLOB_RETRY_SECONDS = 300
_TICK_SECONDS = 0.5
_BATCH = 8
_FLOOD = 5000
_PURGE_REST = 10
_FEW = 32
_WAIT_FOR_FEW_SECONDS, _WAIT_FOR_MANY_SECONDS = 2, 0.05
"""How long a search waits for the conversations that are queued."""

_TRIGGERS = """
CREATE TEMP TRIGGER IF NOT EXISTS search_insert AFTER INSERT ON main.epochs
BEGIN SELECT search_changed(new.conversation, NULL); END;
CREATE TEMP TRIGGER IF NOT EXISTS search_update AFTER UPDATE OF next_items_seq, last_ms, conversation ON main.epochs
BEGIN SELECT search_changed(new.conversation, nullif(old.conversation, new.conversation)); END;
CREATE TEMP TRIGGER IF NOT EXISTS search_delete AFTER DELETE ON main.epochs
BEGIN SELECT search_changed(old.conversation, old.conversation); END;
"""
_VERSIONS = """
SELECT conversation, max(last_ms), json_array(count(*), total(next_items_seq), total(next_seq), total(last_ms))
FROM epochs LEFT JOIN streams ON streams.session = epochs.session AND epoch = name WHERE {} GROUP BY conversation
"""
_EPOCHS = "SELECT session, name FROM epochs WHERE conversation = ? ORDER BY ordinal"

Opener = Callable[[str], AbstractContextManager[sqlite3.Connection]]
"""Opens, in any thread, a database that has all of a session. It may raise OSError."""


class Indexer:
    def __init__(
        self,
        database: sqlite3.Connection,
        blobs: Blobs | None = None,
        opener: Opener | None = None,
        is_held: Callable[[], bool] = bool,
    ) -> None:
        """Index a database: in threads if it has a file that they can open, and otherwise in the caller's."""
        self._database, self._blobs, self._path = database, blobs, file_of(database)
        self._is_held = is_held
        """Says whether to put indexing off, as while the archive's catalog is being read."""
        self._open = opener or (lambda _: self._snapshot())
        self._index = SearchIndex(self._path and self._path.parent)
        self._reader = SearchIndex(self._path.parent) if self._path else self._index
        """For the one thread that builds lists."""
        self._writing = ThreadPoolExecutor(1, "itemfold-index")
        self._reading = ThreadPoolExecutor(2, "itemfold-passages")
        self._queued: dict[str, float] = {}
        """When each conversation was queued."""
        self._working: dict[str, asyncio.Task[None]] = {}
        self._shrunk: set[str] = set()
        """The conversations that have lost an epoch."""
        self._has_compared, self._has_erased = asyncio.Event(), asyncio.Event()
        self._searched_at = self._quiet_until = 0.0
        database.create_function("search_changed", 2, self._note_change)
        database.executescript(_TRIGGERS)

    def close(self) -> None:
        self._reading.shutdown(wait=False, cancel_futures=True)
        self._writing.shutdown()
        self._reader.close()
        self._index.close()

    def search(self, text: str) -> Search:
        """Prepare a search of the index as it is now."""
        return Search(self._reader, text, {*self._queued, *self._working})

    def count_pending(self) -> int:
        return len(self._queued) + len(self._working)

    def index_everything(self) -> None:
        """Fill a new index in the caller's thread."""
        self._index.put(self._read(self._outline(each)) for each in self._differences()[0])

    async def run_with(self, _application: object) -> AsyncIterator[None]:
        """Work for as long as an application runs. This is one of its cleanup contexts."""
        with closing(self):
            tasks = [asyncio.create_task(self._persist(each)) for each in (self._keep_indexing, self._keep_erasing)]
            try:
                yield
            finally:
                for task in (tasks := [*tasks, *self._working.values()]):
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def catch_up(self, scope: Scope) -> None:
        """Index what has just changed in a scope, for as long as a search can wait."""
        async with asyncio.timeout(DELAY_SECONDS):
            await self._has_compared.wait()
        self._searched_at, (in_scope, values) = time.monotonic(), scope.condition(self._database)
        recent = encode([*self._working, *islice(reversed(self._queued), 1000)]).decode()
        query = f"SELECT DISTINCT value FROM json_each(?) CROSS JOIN epochs ON conversation = value WHERE {in_scope}"
        own = [each for (each,) in self._database.execute(query, (recent, *values))]
        is_worth_it = len(own) <= _FEW or not self._path
        deadline = time.monotonic() + (_WAIT_FOR_FEW_SECONDS if is_worth_it else _WAIT_FOR_MANY_SECONDS)
        for start in range(0, len(own), _BATCH):
            batch = own[start : start + _BATCH]
            for _ in range(2):  # One that is being read may have changed since that began.
                if (left := deadline - time.monotonic()) > 0 and (tasks := self._start(batch)):
                    await asyncio.wait(tasks, timeout=left)

    async def finish_erasing(self) -> bool:
        """Wait a moment for the text of erased sessions to leave the index's files, and return whether it has."""
        await wait_for_event(self._has_erased, _WAIT_FOR_FEW_SECONDS)
        return self._has_erased.is_set()

    def _note_change(self, changed: str, shrunk: str | None = None) -> None:
        if changed not in self._queued:
            self._queued[changed] = time.monotonic()
        if shrunk is not None:
            self._note_change(shrunk)
            self._shrunk.add(shrunk)
            self._has_erased.clear()

    async def _keep_indexing(self) -> None:
        sorted_count = 0
        while True:
            while self._is_held() and self._has_compared.is_set():  # A new cache is ready sooner without this work.
                await asyncio.sleep(_TICK_SECONDS)
            # A flood, as from an archive's catalog, comes in any order, and the newest should be indexed first.
            if not self._has_compared.is_set() or len(self._queued) > 2 * sorted_count + _FLOOD:
                await self._compare()
                sorted_count = len(self._queued)
            began = time.monotonic()
            due_before = max(began - DELAY_SECONDS, self._searched_at)
            due = (each for each, queued_at in reversed(self._queued.items()) if queued_at <= due_before)
            if tasks := self._start(list(islice(due, _BATCH))):
                await asyncio.wait(tasks)
            # It rests for half as long as it has worked, which leaves time for events and requests.
            await asyncio.sleep(min((time.monotonic() - began) / 2, _TICK_SECONDS) if tasks else _TICK_SECONDS)

    async def _compare(self) -> None:
        outdated, known = await self._in(self._writing, self._differences)
        self._queued = dict.fromkeys(outdated, -DELAY_SECONDS) | self._queued
        self._shrunk.update(known)
        self._has_compared.set()

    async def _keep_erasing(self) -> None:
        purge_at, purge_seconds = 0.0, 0.0
        while True:
            if batch := list(islice(self._shrunk, 100)):
                remaining = {each: set(self._database.execute(_EPOCHS, (each,))) for each in batch}
                self._shrunk.difference_update(batch)
                try:
                    await self._in(self._writing, self._index.erase, remaining)
                except Exception:
                    self._shrunk.update(batch)
                    raise
                for conversation in (each for each, epochs in remaining.items() if not epochs):
                    if not self._database.execute(_EPOCHS, (conversation,)).fetchone():
                        self._queued.pop(conversation, None)
            is_purging = False
            if (began := time.monotonic()) > purge_at:
                is_purging = await self._in(self._writing, self._index.purge)
                purge_seconds += time.monotonic() - began
                if not is_purging:  # A large index takes long to rewrite, so erasures share the next rewrite.
                    purge_at, purge_seconds = time.monotonic() + _PURGE_REST * purge_seconds, 0
            is_clean = await self._in(self._writing, self._index.erase_deleted_text)
            if is_clean and self._has_compared.is_set() and not self._shrunk:
                self._has_erased.set()
            await asyncio.sleep(0 if self._shrunk or is_purging else _TICK_SECONDS)

    def _differences(self) -> tuple[list[str], list[str]]:
        """Return the conversations to index, oldest first, and those of which the index has another version."""
        with self._snapshot() as database:
            rows = database.execute(_VERSIONS.format("1") + "ORDER BY 2")
            versions = {conversation: version for conversation, _, version in rows}
        known = []
        for conversation, version in self._index.versions():
            if version and versions.get(conversation) == version:
                del versions[conversation]
            else:
                known.append(conversation)
        return list(versions), known

    def _start(self, conversations: Iterable[str]) -> set[asyncio.Task[None]]:
        """Begin to index those that are queued, and return the tasks that work on any of them."""
        if batch := [each for each in conversations if each in self._queued and each not in self._working]:
            task = asyncio.create_task(self._update(batch))
            for each in batch:
                del self._queued[each]
                self._working[each] = task
        return {self._working[each] for each in conversations if each in self._working}

    async def _update(self, batch: list[str]) -> None:
        try:
            outlines = [self._outline(each) for each in batch]
            outdated = await self._in(self._writing, self._index.lacks, [each for each in outlines if each.epochs])
            reads = [self._in(self._reading, self._read, each) for each in outdated]
            documents = []
            for outline, read in zip(outdated, await asyncio.gather(*reads, return_exceptions=True), strict=True):
                if isinstance(read, BaseException):
                    self._put_off([outline.conversation], read)
                # An erasure that came meanwhile has already passed the index.
                elif self._outline(read.conversation).epochs[: len(outline.epochs)] == outline.epochs:
                    documents.append(read)
                    if self._blobs and not read.version:
                        asyncio.get_running_loop().call_later(BLOB_RETRY_SECONDS, self._note_change, read.conversation)
            await self._in(self._writing, self._index.put, documents)
        except Exception as error:
            self._put_off(batch, error)
        finally:
            for each in batch:
                del self._working[each]

    def _put_off(self, conversations: list[str], error: BaseException) -> None:
        self._report(error)
        for each in conversations:
            self._note_change(each)

    def _outline(self, conversation: str) -> Document:
        """Return a conversation as the database has it now, without its text."""
        epochs = [EpochText(*row) for row in self._database.execute(_EPOCHS, (conversation,))]
        row = self._database.execute(_VERSIONS.format("conversation = ?"), (conversation,)).fetchone()
        _, last_ms, version = row or (None, 0, None)
        return Document(conversation, last_ms, version, epochs)

    def _read(self, outline: Document) -> Document:
        missing: list[None] = []

        def read(database: sqlite3.Connection, session: str, name: str) -> EpochText:
            def resolve(value: Any) -> Any:
                if self._blobs:
                    return self._blobs.resolve(session, value, lambda: missing.append(None))
                missing.append(None)
                return value

            query = "SELECT id FROM epochs WHERE session = ? AND name = ?"
            if not (row := database.execute(query, (session, name)).fetchone()):
                missing.append(None)
                return EpochText(session, name)
            prompt = "\n".join(filter(None, (thread_name(database, row[0]), first_prompt(database, row[0]))))
            return EpochText(
                session, name, labels_of(database, row[0]), prompt, read_passages(database, row[0], resolve)
            )

        with self._open(outline.epochs[-1].session) as database:
            epochs = [read(database, each.session, each.name) for each in outline.epochs]
        return outline._replace(epochs=epochs, version=None if missing else outline.version)

    def _snapshot(self) -> AbstractContextManager[sqlite3.Connection]:
        return snapshot(self._path) if self._path else nullcontext(self._database)

    async def _in(self, threads: ThreadPoolExecutor, work: Callable[..., Result], *arguments: object) -> Result:
        if not self._path:
            return work(*arguments)
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)

    async def _persist(self, work: Callable[[], Awaitable[None]]) -> None:
        """Start again after a failure, such as a full disk. Histories do not depend on the index."""
        while True:
            try:
                await work()
            except Exception as error:
                self._report(error)
                await asyncio.sleep(DELAY_SECONDS)

    def _report(self, error: BaseException) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + DELAY_SECONDS
            is_plain = isinstance(error, OSError | sqlite3.Error)  # Others may quote text.
            log.warning("cannot update the search index", cause=str(error) if is_plain else type(error).__name__)
