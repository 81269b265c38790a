"""A chat whose events reach a cache's routes, with no broker between them."""

import json
from contextlib import asynccontextmanager
from urllib.parse import quote

from aiohttp.test_utils import TestClient, TestServer

from itemfold.cache.activity_buffer import ActivityBuffer
from itemfold.cache.database import open_database
from itemfold.cache.http.access import Access
from itemfold.cache.http.api import Api
from itemfold.cache.lag import LagTracker
from itemfold.cache.store import Store
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.decoding import WITH_ACTIVITY
from tests.cache.stories import apply
from tests.core.chat import Chat


class Replica:
    def __init__(self, database, access, blobs=None):
        self.database, self.buffer, self.lag = database, ActivityBuffer(), LagTracker()
        self.lag.caught_up()
        api = Api(database, self.lag, CacheMetrics(), access, blobs, buffer=self.buffer)
        self.client, self._taken = TestClient(TestServer(api.application())), {}

    def read(self, chat):
        """Take in what the chat has emitted since the last call."""
        events = [pair for pair in chat.emitted[self._taken.get(chat, 0) :] if pair[0] in WITH_ACTIVITY]
        self._taken[chat] = len(chat.emitted)
        self.take(events)

    def take(self, events):
        with self.database:
            apply(Store(self.database), events)
        for topic, event in events:
            if topic == "activity":
                self.buffer.add(event)
        self.lag.announce({event.session for _, event in events})

    async def get(self, path, **query):
        return await (await self.client.get(path, params=query)).json()

    async def transcript(self, chat):
        self.read(chat)
        return await self.get(f"/v1/sessions/{quote(chat.session, safe='')}/transcript")

    async def follow(self, cursor=None, session="chat", **headers):
        headers |= {"Last-Event-ID": cursor} if cursor else {}
        return Feed(await self.client.get(f"/v1/sessions/{session}/activity", headers=headers))


class Feed:
    def __init__(self, response):
        self.response, self.cursor = response, None

    async def next(self):
        """An event, or the name of what ended the feed."""
        while True:
            lines = (await self.response.content.readuntil(b"\n\n")).decode().strip().split("\n")
            fields = dict(line.split(": ", 1) for line in lines)
            self.cursor = fields.get("id", self.cursor)
            if "data" in fields:
                return fields.get("event") or json.loads(fields["data"])


@asynccontextmanager
async def replica(folder=None, access=None, blobs=None):
    with open_database(folder) as database:
        running = Replica(database, access or Access(), blobs)
        async with running.client:
            yield running


def say_in_pieces(chat, item_id, *pieces):
    for piece in pieces:
        chat.activity("item/agentMessage/delta", itemId=item_id, delta=piece)


def exchange(chat, prompt, answer="ok"):
    """A turn as a client with no raw events sees it."""
    turn = chat.start_turn()
    chat.show("userMessage", f"u-{turn}", content=[{"type": "text", "text": prompt}])
    chat.show("agentMessage", f"a-{turn}", text=answer)
    chat.end_turn()
    return turn


def labelled_chat(session, **labels):
    chat = Chat(session=session, restoring=False)
    chat.harness("labels", labels=labels)
    return chat
