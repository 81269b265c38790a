"""Caches on one archive that take their events from lists, each as far as a test lets it."""

import json
from contextlib import AsyncExitStack
from urllib.parse import quote

import msgspec
from aiohttp.test_utils import TestClient, TestServer

from itemfold.cache.activity_buffer import ActivityBuffer
from itemfold.cache.archive.archive import Archive, ArchiveSettings
from itemfold.cache.archive.objects import LOG, Event, Position, zstd
from itemfold.cache.database import open_database
from itemfold.cache.http.access import Access
from itemfold.cache.http.api import Api
from itemfold.cache.http.tokens import sign
from itemfold.cache.lag import LagTracker
from itemfold.cache.store import Store
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.decoding import WITH_ACTIVITY, decode_event

KEY = "k" * 32


class Topics:
    """One partition of each topic."""

    def __init__(self):
        self.records, self.starts, self._taken = {name: [] for name in WITH_ACTIVITY}, {}, {}

    def publish(self, *stories):
        """Append what these stories or chats have emitted since the last call."""
        for story in stories:
            for name, records in self.records.items():
                is_chat = hasattr(story, "emitted")
                events = [event for topic, event in story.emitted if topic == name] if is_chat else getattr(story, name)
                records += map(msgspec.json.encode, events[self._taken.get((story, name), 0) :])
                self._taken[story, name] = len(events)

    def trim(self):
        self.starts = {name: len(records) for name, records in self.records.items()}


class Cache:
    def __init__(self, topics, state_dir, location):
        self.topics, self.state_dir, self.location = topics, state_dir, location
        self._stack = AsyncExitStack()

    async def start(self, **settings):
        self.database = self._stack.enter_context(open_database(self.state_dir))
        self.store, self.lag, self.metrics = Store(self.database), LagTracker(), CacheMetrics()
        settings = ArchiveSettings(str(self.location), **settings)
        self.archive = Archive(self.database, self.store, settings, self.lag, self.metrics)
        api = Api(self.database, self.lag, self.metrics, Access("all", KEY), None, ActivityBuffer(), self.archive)
        self._stack.callback(api._indexer._reading.shutdown)  # A real kill ends these threads too.
        self.client = await self._stack.enter_async_context(TestClient(TestServer(api.application())))
        await self._connect()
        return self

    async def _connect(self):
        await self.archive.connect(WITH_ACTIVITY, lambda: None)
        with self.database:
            for name in WITH_ACTIVITY:
                self.database.execute("INSERT OR IGNORE INTO offsets VALUES (?, 0, 'id', 0)", (name,))
        self.lag.caught_up()

    async def kill(self):
        await self._stack.aclose()

    async def restart(self, **settings):
        await self.kill()
        return await self.start(**settings)

    def read(self, names=WITH_ACTIVITY, most=10**9):
        with self.database, self.archive.sessions.admitting() as admit:
            for name in names:
                (offset,) = self.database.execute("SELECT next FROM offsets WHERE topic = ?", (name,)).fetchone()
                if offset < (start := self.topics.starts.get(name, 0)):
                    self.archive.local.note_gap(Position(name, 0, "id", offset))
                    offset = start
                for body in self.topics.records[name][offset : offset + most]:
                    if type(body) is str:  # The key of a record that cannot be read.
                        self.archive.local.note_unreadable(body, 0, offset)
                    elif admit(event := decode_event(name, body), Event(name, 0, body), offset):
                        self.store.apply(name, event, 0)
                    offset += 1
                self.database.execute("UPDATE offsets SET next = ? WHERE topic = ?", (offset, name))

    async def round(self):
        is_done = await self.archive.round()
        if self.archive.must_rewind.is_set():
            await self._connect()
        return is_done

    async def catch_up(self):
        """Read all, and go on until the archive has it."""
        for _ in range(10):
            self.read()
            if await self.round() and not ((status := self.archive.status()).lag_seconds or status.is_erasing):
                return self
            await self.load_the_awaited()
        raise AssertionError("the cache does not settle")

    async def load_the_awaited(self):
        await self.archive.load_the_awaited()

    async def evict(self):
        await self.archive.sessions.evict(0)

    async def get(self, path, labels=None, token_for=None, **query):
        """The body as JSON: an answer, or a problem."""
        token = sign(KEY, token_for, labels, 600) if labels or token_for else "all"
        response = await self.client.get(path, params=query, headers={"Authorization": f"Bearer {token}"})
        return json.loads(await response.read())

    async def history(self, session="chat", **options):
        return await self.get(f"/v1/sessions/{quote(session, safe='')}/history", **options)

    async def everything(self, labels=None):
        """The list, and then each session's history and transcript."""
        answers = [page := await self.get("/v1/sessions", labels, limit=500)]
        for session in (quote(summary["session"], safe="") for summary in page["sessions"]):
            answers += [await self.get(f"/v1/sessions/{session}/{what}", labels) for what in ("history", "transcript")]
        return answers

    def count(self, table):
        return self.database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def unpacked(path):
    content = path.read_bytes()
    return content if path.parent.name == LOG else zstd.decompress(content)
