"""The real core and the history builder, joined with no broker between them."""

from collections import Counter

import msgspec

from itemfold import Folder, Record
from itemfold.cache.history import Histories
from itemfold.cache.scope import NotFound
from itemfold.cache.store import Store
from itemfold.capture.files import read_records
from itemfold.wire.decoding import CACHED_TOPICS
from itemfold.wire.events import ItemEvent, ItemsRetracted
from tests.cache.stories import apply, user


class Loop:
    """A folder whose events go straight into a cache."""

    def __init__(self, database):
        self._folder, self._store, self._reader = Folder(), Store(database), Histories(database)

    def fold(self, record):
        outcome = self._folder.fold(record)
        assert outcome.verdict != "rejected", outcome.rule
        apply(self._store, [(topic, event) for topic, event in outcome.events if topic in CACHED_TOPICS])
        return [event for _, event in outcome.events]

    def send(self, method, request_id=None, **params):
        message = {"method": method, "params": params} | ({"id": request_id} if request_id else {})
        return self.fold(Record("chat", msgspec.json.encode(message)))

    def raw(self, thread, turn, item):
        return self.send("rawResponseItem/completed", threadId=thread, turnId=turn, item=item)

    def history(self, timeline="main"):
        try:
            return self._reader.history("chat", timeline)
        except NotFound:
            return None

    def play(self, recording):
        """Fold a recording, yielding the events of each record."""
        for record in read_records([recording]):
            yield self.fold(msgspec.structs.replace(record, session="chat"))

    def rebuild(self, thread, *, request=True, echo=dict):
        """Inject the served history into a new thread, hear its echoes, and return the items that this changed."""
        items = self.history().items
        events = self.send("thread/inject_items", 900, threadId=thread, items=items) if request else []
        for item in items:
            events += self.raw(thread, "auto-compact-0", echo(item))
        return [event for event in events if isinstance(event, ItemEvent | ItemsRetracted)]


def assert_acceptable(items):
    """What the Responses API asks of a replay, checked without the product's code."""
    ids = Counter(item["id"] for item in items if item.get("id"))
    assert max(ids.values(), default=1) == 1
    waiting, called = Counter(), set()
    for item, following in zip(items, [*items[1:], user("next")], strict=False):
        call_id = item.get("call_id")
        assert len(call_id or "") <= 64
        if item["type"] == "reasoning":
            assert following.get("role", "assistant") == "assistant" and not following["type"].endswith("_output")
        elif item["type"].endswith("_output"):
            assert call_id in called
            waiting[call_id] = max(0, waiting[call_id] - 1)
        elif call_id is not None:
            called.add(call_id)
            waiting[call_id] += 1
    assert not +waiting
